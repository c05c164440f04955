import gc
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing import assert_close

import actop
from tests.needs import INDUCTOR
from tests.support import script
from tests.tools.subjects import assert_trains_alike, guarded, images, straight_through


def values_and_gradients(function, *inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.square().sum(), inputs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_fullgraph(backend, device):
    unused = actop.activation(lambda x, bias, *, gain=1.0: gain * np.tanh(x + bias))

    def ours(x, bias):
        return actop.relu(actop.gelu(unused(x.T, bias, gain=2.0), approximate="tanh"))

    def theirs(x, bias):
        return F.gelu(2 * torch.tanh(x.T + bias), approximate="tanh").relu()

    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for columns in (5, 7, 9):  # the second compiles again, with a symbolic shape
        inputs = [torch.randn(s, device=device, requires_grad=True) for s in ((4, columns), (4,))]
        assert_close(values_and_gradients(compiled, *inputs), values_and_gradients(theirs, *inputs))


def test_out_numbers_and_changing_parameters():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x, out, alpha):
        actop.elu(x, alpha=alpha, out=out, accumulate=True)
        return actop.prelu(x, 0.5), actop.tanh.backward(x, x)

    x = torch.randn(8)
    for alpha in (0.5, 2.0, 3.0):
        out = torch.ones(8)
        assert_close(function(x, out, alpha), (F.leaky_relu(x, 0.5), x / x.cosh() ** 2))
        assert_close(out, 1 + F.elu(x, alpha))


def test_imports_while_dynamo_traces(subject, monkeypatch):
    """Another thread, or a finalizer, may import at any time. Here each collection does."""
    x = images()
    compiled = torch.compile(subject, fullgraph=True, backend="eager")
    compiled(x)  # torch's own first imports
    torch.compiler.reset()

    def importing(phase, info):
        monkeypatch.setitem(sys.modules, f"late_{len(sys.modules)}", None)

    gc.callbacks.append(importing)
    try:
        y = compiled(x)
    finally:
        gc.callbacks.remove(importing)
    assert_close(y, subject(x))


def test_two_operators_do_not_share_a_graph():
    apply = torch.compile(lambda operator, x: operator(x), fullgraph=True, backend="aot_eager")
    for slope in (2, 3):
        operator, x = actop.activation(lambda x: x + 1), torch.ones(3, requires_grad=True)
        operator.derivative(lambda x, slope=slope: slope)
        apply(operator, x).sum().backward()
        assert x.grad.tolist() == [slope] * 3


def test_modules(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4),
        torch.nn.SiLU(inplace=True),
        torch.nn.PReLU(4),
        actop.nn.Activation("snake", alpha=torch.nn.Parameter(torch.ones(4))),
        actop.nn.SymmetricQuantizer(),
    ).to(device)
    actop.nn.patch(model)
    x = torch.randn(3, 4, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(values_and_gradients(compiled, x), values_and_gradients(model, x))


def test_as_the_first_use_of_actop():
    script("""
        import torch, actop
        x = torch.randn(5)
        y = torch.compile(lambda x: actop.tanh(x) + 1, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(y, x.tanh() + 1)
    """)


@pytest.mark.gpu
def test_cuda_graph_mode():
    compiled = torch.compile(lambda x: actop.silu(x * 2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(1000, device="cuda")
        assert_close(compiled(x), F.silu(x * 2))


def test_an_operator_compiled_on_its_own():
    x = torch.randn(5, requires_grad=True)
    compiled = torch.compile(actop.gelu, fullgraph=True, backend="aot_eager")
    assert_close(values_and_gradients(compiled, x), values_and_gradients(F.gelu, x))


def test_every_kind_of_call_is_one_graph(subject, device):
    backend, module = "inductor" if device == "cuda" else "aot_eager", subject.to(device)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for batch in (3, 5)[: 1 + (device == "cpu")]:
        assert_trains_alike(compiled, module, images(batch, device))


def test_a_layer_with_a_plain_function_or_an_fft_ends_the_graph():
    x, w, gain = images(), torch.randn(4, 4, 3, 3), [1.0]

    def function(x):
        y = actop.conv2d(x, w, method="fft")
        return actop.conv2d(y, w, activation=lambda z: np.sin(z * gain[0]))

    compiled = torch.compile(function, backend="aot_eager")
    for gain[0] in (1.0, 0.5):
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
@pytest.mark.parametrize("operator", [actop.mish, actop.relu, straight_through, actop.softmax])
def test_forward_mode(operator, backend, device):
    def dual(x, t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(operator(forward_ad.make_dual(x, t)) + x * 2).tangent

    def jvp(x, t):
        return torch.func.jvp(operator, (x,), (t,))[1]

    def both(x, t):
        return dual(x, t), jvp(x, t)

    x, t = torch.randn(2, 9, device=device).unbind()
    expected = jvp(x, t)
    assert_close(
        torch.compile(both, fullgraph=True, backend=backend)(x.clone(), t.clone()), (expected,) * 2
    )


def test_other_transforms():
    def function(x):
        return torch.func.hessian(lambda x: actop.mish(x).sum())(x), torch.vmap(
            torch.func.grad(actop.gelu)
        )(x)

    x = torch.randn(4)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_changing_float_compiles_once_more(backend, device):
    """The first change makes it symbolic, as it does for torch's own operators."""
    module, counter = (
        actop.nn.Activation("leaky_relu", negative_slope=0.1),
        CompileCounterWithBackend(backend),
    )

    def function(x, value):
        y = actop.softplus(x, beta=value) + actop.prelu(x, value) + module(x)
        return y + actop.linear(x, x, activation=partial(guarded, floor=value))

    compiled = torch.compile(function, fullgraph=True, backend=counter)
    x, counts = torch.randn(5, 5, device=device, requires_grad=True), []
    for value in (0.3, 0.7, 1.1, 2.5, 0.9):
        module.negative_slope = value / 4
        assert_close(
            *(values_and_gradients(partial(f, value=value), x) for f in (compiled, function)),
            rtol=1e-4,
            atol=1e-4,
        )
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]
    with pytest.raises(Exception, match="beta > 0"):
        compiled(x, -1.0)


def test_a_size_that_depends_on_data():
    def function(x):
        return actop.mish(x[x > 0])

    x = torch.randn(9)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.inductor
def test_what_is_fused(device):
    def code_of(function):
        x = torch.randn(64, 64, device=device)
        return "".join(run_and_get_code(torch.compile(function, fullgraph=True), x)[1])

    assert "torch.ops.actop" not in code_of(lambda x: actop.silu(3 * x - 1) * x)
    assert ("torch.ops.actop.softplus" in code_of(lambda x: actop.softplus(3 * x))) == (
        device == "cpu"
    )


@pytest.mark.parametrize(
    ("formula", "point"), [(lambda x: 1 / (1 + np.exp(-x)), -90), (lambda x: (0 * x) ** 0.7, 2)]
)
def test_a_compiled_slope_is_not_nan(formula, point, device):
    compiled = torch.compile(actop.activation(formula), backend="aot_eager", fullgraph=True)
    x = torch.full((3,), float(point), device=device, requires_grad=True)
    assert torch.autograd.grad(compiled(x).sum(), x)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("formula", "point"),
    [(lambda x: np.sqrt(x) ** 2, 0), (lambda x: np.log(1 / (1 + np.exp(-x))), -48)],
)
def test_a_compiled_slope_is_rescued(formula, point, device):
    compiled = torch.compile(actop.activation(formula), backend="aot_eager", fullgraph=True)
    x = torch.full((3,), float(point), device=device, requires_grad=True)
    assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_scale_that_changes_compiles_only_twice(device, dtype):
    counter, h = CompileCounterWithBackend("aot_eager"), torch.full((2, 300), 100.0, device=device)
    scaled = torch.compile(lambda h, s: actop.matmul(h, h.T, scale=s), backend=counter)
    for step in range(1, 6):
        assert scaled(h.to(dtype), step / 1000)[0, 0].item() == pytest.approx(3000 * step, rel=1e-3)
    assert counter.frame_count == 2


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_wider_out_gets_a_layers_unrounded_result(activation):
    h = torch.full((2, 300), 100.0, dtype=torch.float16)
    call = partial(actop.linear, h, h, activation=activation)
    for way in (
        call,
        torch.compile(lambda out: call(out=out), fullgraph=True, backend="aot_eager"),
    ):
        assert (way(out=torch.empty(2, 2)) == 3e6).all()
