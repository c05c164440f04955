"""Autograd, autocast, and torch's tools."""

import math
from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import actop
from tests.attention import reference
from tests.needs import INDUCTOR

BIASED = actop.activation(reference.biased)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _a_fresh_compiler():
    torch.compiler.reset()


def tensors(device, queries=9, keys=9, batch=(2, 4), of_keys=(2, 2), dtype=torch.float32):
    shapes = (*batch, queries, 16), (*of_keys, keys, 16), (*of_keys, keys, 16)
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def trained(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.square().sum(), [x for x in inputs if x.requires_grad])


def ours(q, k, v, mask, bias):
    return actop.attention(q, k, v, mask=mask, causal=True, score=partial(BIASED, bias=bias))


def theirs(q, k, v, mask, bias):
    return reference.attention(q, k, v, mask, causal=True, score=reference.biased, bias=bias)


def with_mask_and_bias(device, queries=9, keys=7, dtype=torch.float32):
    more = (torch.randn(s, device=device, dtype=dtype) for s in ((queries, keys), (4, 1, keys)))
    return [*tensors(device, queries, keys, dtype=dtype), *(x.requires_grad_() for x in more)]


def test_autograd_reaches_a_mask_and_a_further_input(device):
    inputs = with_mask_and_bias(device)
    assert type(ours(*inputs).grad_fn).__name__.startswith("actop::attention")
    assert_close(trained(ours, inputs), trained(theirs, inputs), **CLOSE)
    assert_close(
        trained(partial(checkpoint, ours, use_reentrant=False), inputs), trained(ours, inputs)
    )
    inputs[1:4] = [x.detach() for x in inputs[1:4]]
    assert_close(
        trained(lambda *x: ours(*x).mul_(2), inputs),
        trained(lambda *x: 2 * theirs(*x), inputs),
        **CLOSE,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("batches", [((2, 4), (2, 4)), ((2, 4), (2, 2)), ((3,), (3,)), ((), ())])
def test_plain_calls_train(device, batches, causal, dtype):
    inputs = tensors(device, 70, 70, *batches, dtype)
    wide = [x.detach().float().requires_grad_() for x in inputs]
    close = CLOSE if dtype is torch.float32 else {"rtol": 0.03, "atol": 0.1}
    for scale in (0.3, 0.2):
        found = trained(partial(actop.attention, causal=causal, scale=scale), inputs)
        expected = trained(partial(reference.attention, causal=causal, scale=scale), wide)
        assert found[0].dtype is dtype
        assert_close(found, expected, check_dtype=False, **close)


@pytest.mark.parametrize("is_plain", [False, True])
def test_second_derivatives(device, is_plain):
    pair = [partial(each.attention, causal=True) for each in (actop, reference)]
    inputs = tensors(device, of_keys=(2, 4)) if is_plain else with_mask_and_bias(device)

    def penalty(function, *inputs):
        gradients = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.cat([each.flatten() for each in gradients])

    found, expected = (
        trained(partial(penalty, f), inputs) for f in (pair if is_plain else (ours, theirs))
    )
    assert_close(found, expected, rtol=1e-3, atol=1e-2)


def test_torch_func(device):
    q, *rest = (x.detach() for x in with_mask_and_bias(device))
    for transform in (
        lambda f: torch.func.grad(lambda q: f(q, *rest).square().sum())(q),
        lambda f: torch.func.jvp(lambda q: f(q, *rest), (q,), (q,)),
        lambda f: torch.func.vmap(lambda q: f(q, *rest))(torch.stack([q, -q])),
        lambda f: torch.autograd.functional.jacobian(
            lambda q: f(q, *rest)[0, 0, -1], q, vectorize=True
        ),
    ):
        assert_close(transform(ours), transform(theirs), **CLOSE)


@pytest.mark.parametrize("causal", [False, True])
def test_a_score_without_a_slope_at_hidden_pairs(device, causal):
    """With `causal` the logarithm is of numbers below zero there, and without it is -inf."""
    score, (q, k, v) = actop.activation(lambda s, d: s + torch.log(d)), tensors(device)
    lag = torch.arange(9.0, device=device)[:, None] - torch.arange(9, device=device)
    d = (lag + 1 if causal else (lag + 1).relu()).requires_grad_()

    def loss(q, d):
        return actop.attention(q, k, v, causal=causal, score=partial(score, d=d)).square().sum()

    expected = torch.autograd.grad(loss(q, d), (q, d))
    assert_close(torch.autograd.grad(loss(q, d), (q, d), create_graph=True), expected, **CLOSE)
    assert_close(torch.func.grad(loss, (0, 1))(q, d), expected, **CLOSE)


def test_autocast_around_the_backward_alone_changes_nothing(device):
    inputs = with_mask_and_bias(device)
    y = ours(*inputs)
    expected = torch.autograd.grad(y, inputs, y, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.autograd.grad(y, inputs, y, create_graph=True), expected, **CLOSE)


@pytest.mark.parametrize(("dtype", "dy"), [(torch.float64, 1e-60), (torch.float16, 1e5)])
def test_a_gradient_that_torch_follows_does_not_round_dy(device, dtype, dy):
    q, k, v = tensors(device, 1, 40, batch=(2,), of_keys=(2,), dtype=dtype)
    backward = partial(actop.attention.backward, dy, q * 0, k, v, wrt="v")
    assert_close(backward(), torch.full_like(v, dy / 40), rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_a_window_of_any_size(device):
    q, k, v = tensors(device)
    for window in (2**63, 2**70):
        y = torch.func.vmap(partial(actop.attention, k=k, v=v, window=window))(q[None])
        assert_close(y[0], actop.attention(q, k, v), **CLOSE)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_compiled_call_keeps_the_digits_of_a_wide_mask(device, is_autocast):
    q, k, v = tensors(device, dtype=torch.float32 if is_autocast else torch.float16)
    mask = 300 + torch.randn(9, 9, device=device)
    mask[0], mask[1, 0] = torch.finfo().min, 1e5
    call = partial(actop.attention, q, k, v, mask=mask)
    with torch.autocast(device, torch.float16, enabled=is_autocast):
        found = torch.compile(call, backend="aot_eager", fullgraph=True)()
        assert_close(found, call(), rtol=0, atol=0.005)


def test_a_compiled_call_takes_uninitialised_padding(device):
    inputs, is_real = tensors(device), torch.arange(9, device=device) < 7
    call = partial(actop.attention, mask=is_real[:, None] & is_real)
    expected = trained(call, inputs)
    for x in inputs:
        x.data[..., 7:, :] = math.nan
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_close(trained(compiled, inputs), expected, **CLOSE)


def test_the_plain_form_keeps_a_hidden_nan_out(device):
    q, k, v, mask, bias = (x.detach() for x in with_mask_and_bias(device))
    mask[:, 3] = -math.inf
    expected = torch.func.grad(lambda q: theirs(q, k, v, mask, bias).sum())(q)
    k[..., 3, :] = v[..., 3, :] = math.nan
    assert_close(torch.func.grad(lambda q: ours(q, k, v, mask, bias).sum())(q), expected, **CLOSE)
    v[..., 6, 0] = math.nan
    y = torch.func.vmap(lambda q: ours(q, k, v, mask, bias))(q[None])[0]
    assert y.isnan().any(-1).nonzero()[:, -1].unique().tolist() == [8]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_plain", [False, True])
def test_autocast(device, is_plain, is_compiled):
    pair = [partial(each.attention, causal=True) for each in (actop, reference)]
    own, exact = pair if is_plain else (ours, theirs)
    inputs = tensors(device) if is_plain else with_mask_and_bias(device)
    own = torch.compile(own, backend="aot_eager", fullgraph=True) if is_compiled else own
    assert own(*inputs).dtype is torch.float32
    with torch.autocast(device, torch.bfloat16):
        y = own(*inputs)
        assert actop.attention(*[x.double() for x in inputs[:3]]).dtype is torch.float64
    assert y.dtype is torch.bfloat16
    found = y.float(), torch.autograd.grad(y.float().square().sum(), inputs)
    assert_close(found, trained(exact, inputs), rtol=0.05, atol=0.2)


def targets(graph):
    return {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_score_compiles_to_actops_kernels(device, backend):
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for lengths in ((9, 7), (11, 13), (5, 20))[: 3 if backend == "aot_eager" else 1]:
        inputs = with_mask_and_bias(device, *lengths)
        assert_close(trained(compiled, inputs), trained(ours, inputs))
    with torch.profiler.profile() as profile:
        trained(compiled, inputs)
    assert {"actop::attention", "actop::attention_backward"} <= {e.name for e in profile.events()}
    with torch.no_grad():
        assert_close(compiled(*inputs), ours(*inputs))


@pytest.mark.parametrize("score", [None, "tanh"])
def test_symbolic_options(score):
    def attend(q, k, v, window, factor):
        scale = factor * q.shape[-1] ** -0.5
        return actop.attention(q, k, v, window=window, scale=scale, score=score)

    compiled, inputs = (
        torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True),
        tensors("cpu"),
    )
    for options in ((3, 0.5), (4, 2.0)):
        assert_close(compiled(*inputs, *options), attend(*inputs, *options))


class Attending(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v, mask=None):
        return actop.attention(q, k, v, mask=mask, **self.options)


@pytest.mark.parametrize(
    ("options", "batches", "mask"),
    [
        ({"causal": True}, ((2, 4), (2, 2)), None),
        ({"window": 3, "scale": 0.5}, ((2, 4), (2, 4)), torch.bool),
        ({"causal": True, "window": 3}, ((4,), (3, 2)), torch.float32),
        ({}, ((), ()), None),
        ({"causal": True, "score": actop.tanh}, ((2, 4), (2, 2)), torch.float32),
    ],
)
def test_export_for_any_lengths(device, options, batches, mask):
    def inputs(queries, keys):
        masks = [(torch.rand(queries, keys, device=device) - 0.2).relu().to(mask)] if mask else []
        return *tensors(device, queries, keys, *batches), *masks

    module, (rows, columns) = Attending(**options), (Dim.DYNAMIC, Dim.DYNAMIC)
    axes = [
        {len(batch): n}
        for batch, n in zip((*batches, batches[1]), (rows, columns, columns), strict=True)
    ]
    axes += [{0: rows, 1: columns}] * bool(mask)
    program = torch.export.export(module, inputs(7, 9), dynamic_shapes=axes)
    assert not any("actop" in name for name in targets(program))
    assert ("aten.scaled_dot_product_attention.default" in targets(program)) != ("score" in options)
    for lengths in ((6, 6), (12, 5), (3, 10)):
        own = inputs(*lengths)
        assert_close(trained(program.module(), own), trained(module, own), **CLOSE)


def test_a_square_causal_call_compiles_to_torchs_without_a_mask(device):
    graphs, inputs = [], tensors(device)

    def keep(graph, _):
        graphs.append(graph)
        return graph

    backend = aot_autograd(fw_compiler=keep)
    compiled = torch.compile(Attending(causal=True), backend=backend, fullgraph=True)
    assert_close(trained(compiled, inputs), trained(Attending(causal=True), inputs), **CLOSE)
    assert not any("actop" in name or "arange" in name for name in targets(graphs[0]))


@pytest.mark.parametrize(("score", "dynamo"), [(None, True), (actop.tanh, True), (None, False)])
def test_onnx(score, dynamo):
    from tests.tools.test_onnx import in_onnx

    module, inputs = Attending(causal=True, score=score), [x.detach() for x in tensors("cpu", 9, 7)]
    _, run = in_onnx(module, *inputs, dynamo=dynamo)
    assert_close(run(*inputs), module(*inputs), **CLOSE)


def test_tracers_and_meta_tensors():
    module, inputs = Attending(causal=True, score="tanh"), tensors("cpu")
    assert_close(
        torch.fx.symbolic_trace(lambda q, k, v: module.forward(q, k, v))(*inputs), module(*inputs)
    )
    longer = tensors("cpu", 5, 12)
    assert_close(torch.jit.trace(module, inputs)(*longer), module(*longer))
    for each in (module, Attending()):
        y, gradients = trained(each, tensors("meta"))
        assert (y.shape, y.is_meta, gradients[1].shape) == ((2, 4, 9, 16), True, (2, 2, 9, 16))


@pytest.mark.parametrize("tool", ["compile", INDUCTOR, "export"])
@pytest.mark.parametrize("hiding", ["causal", "window", "bool", "float"])
def test_torchs_own_kernel_keeps_a_hidden_nan_out(device, tool, hiding):
    if tool == "inductor" and hiding != "causal":
        pytest.skip("each takes seconds")
    q, k, v = (torch.randn(2, heads, 9, 8, device=device) for heads in (4, 2, 2))
    k[0, 1, 7, 2] = v[1, 0, 5, 0] = math.nan
    is_shown = torch.rand(2, 1, 9, 9, device=device) < 0.5
    options = {
        "causal": {"causal": True},
        "window": {"window": 2},
        "bool": {"mask": is_shown},
        "float": {"mask": is_shown.float().log()[0, 0, 0]},
    }[hiding]

    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return actop.attention(q, k, v, **options)

    if tool == "export":
        traced = torch.export.export(Module(), (q, k, v)).module()
    else:
        backend = "aot_eager" if tool == "compile" else tool
        traced = torch.compile(Module(), backend=backend, fullgraph=True)
    found, expected = (each(q.requires_grad_(), k, v) for each in (traced, Module()))
    is_clean = ~expected.isnan().any(-1)
    assert is_clean.any()
    assert torch.equal(~found.isnan().any(-1), is_clean)
    assert_close(found[is_clean], expected[is_clean], **CLOSE)
    dqs = (torch.autograd.grad(y, q, torch.ones_like(y))[0][is_clean] for y in (found, expected))
    assert_close(*dqs, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["plain", "checkpoint", "batched"])
@pytest.mark.parametrize("of_keys", [(2, 4), (2, 2)])
def test_a_hidden_nan_stays_out_of_a_causal_dq(device, of_keys, way, dtype):
    q, k, v = tensors(device, 300, 300, of_keys=of_keys, dtype=dtype)
    dy, wide = torch.randn_like(q), [x.detach().float().requires_grad_() for x in (q, k, v)]
    reference.attention(*wide, causal=True).backward(dy.float())
    k.data[0, :, 101, 3] = v.data[1, :, 290, 0] = math.nan
    wide[0].grad[0, :, 101:] = wide[0].grad[1, :, 290:] = math.nan
    call = partial(actop.attention, q, k, v, causal=True)
    y = checkpoint(lambda _: call(), q, use_reentrant=False) if way == "checkpoint" else call()
    is_batched = way == "batched"
    (dq,) = torch.autograd.grad(y, q, dy[None] if is_batched else dy, is_grads_batched=is_batched)
    close = CLOSE if dtype is torch.float32 else {"rtol": 0.03, "atol": 0.05}
    assert_close(dq.view_as(q).float(), wide[0].grad, equal_nan=True, **close)
