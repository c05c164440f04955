import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import actop
from actop.operator import bind
from perf.accuracy.reference import REFERENCES
from tests.support import ACTIVATIONS, python_frames

bias_gelu = actop.activation(lambda x, bias: actop.gelu(x + bias))


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def leaves(*shapes, device="cpu"):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_first_and_second_derivatives(name):
    reference = REFERENCES[name]
    inputs = leaves(*[(5,)] * reference.inputs)

    def call(*xs):
        return actop.get(name)(*xs, **reference.required)

    assert gradcheck(call, inputs)
    assert gradgradcheck(call, inputs)


@pytest.mark.parametrize(
    "operator", [actop.snake, bias_gelu, actop.tanh], ids=["snake", "user", "tanh"]
)
def test_every_mode_with_a_per_channel_input(operator, device):
    inputs = leaves((2, 3, 4), (3, 1), device=device)[: 1 if operator is actop.tanh else 2]
    batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert gradcheck(operator, inputs, check_forward_ad=True, **batched)
    assert gradgradcheck(operator, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("tanh", torch.tanh),
        ("softplus", lambda x: torch.log(1 + torch.exp(x))),
        ("silu", lambda x: x / (1 + torch.exp(-x))),
        ("gelu", lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2),
        ("mish", lambda x: x * torch.tanh(torch.log(1 + torch.exp(x)))),
    ],
)
def test_fourth_derivatives_at_zero_too(name, theirs):
    x = torch.tensor([-1.5, 0, 0.7], dtype=torch.float64, requires_grad=True)
    ours, theirs = actop.get(name)(x), theirs(x)
    for _ in range(4):
        ours, theirs = (
            torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in (ours, theirs)
        )
        assert_close(ours, theirs)


def test_an_override_feeds_the_second_derivative():
    step = actop.activation(lambda x: np.sign(x))
    step.derivative(lambda x: x**3)
    assert func.grad(func.grad(step))(torch.tensor(2.0)) == 12


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = call()
    return result, [t.data_ptr() for t in saved]


def test_what_is_saved(device):
    x, alpha = leaves((4, 5), (5,), device=device)
    for operator in (actop.relu, actop.sigmoid, actop.tanh):
        y, saved = saved_by(lambda operator=operator: operator(x))
        assert saved == [y.data_ptr()]
    assert saved_by(lambda: actop.snake(x, alpha))[1] == [x.data_ptr(), alpha.data_ptr()]


def test_gradients_that_nobody_needs_are_not_computed():
    product, (x,) = actop.activation(lambda a, b: a * b), leaves((4, 5))
    product(x, torch.ones(5)).sum().backward()
    routine = bind(product, "forward", {}).routine
    assert [bool(routine.backward(wanted).plans) for wanted in ((0,), (0, 1))] == [True, False]


TRANSFORMS = {
    "grad": lambda f, x, a: func.grad(lambda *v: f(*v).sum(), (0, 1))(x, a),
    "jvp": lambda f, x, a: func.jvp(f, (x, a), (x.cos(), a.sin())),
    "vmap": lambda f, x, a: func.vmap(f, (1, 0))(x, a),
    "vmap of one": lambda f, x, a: func.vmap(f, (None, 0))(x, a),
    "per-sample grad": lambda f, x, a: func.vmap(func.grad(lambda *v: f(*v).sum(), 1), (0, None))(
        x, a
    ),
    "vjp": lambda f, x, a: func.vjp(f, x, a)[1](x),
    "jacrev": lambda f, x, a: func.jacrev(f, (0, 1))(x, a),
    "hessian": lambda f, x, a: func.hessian(lambda a: f(x, a).sum())(a),
    "jacfwd twice": lambda f, x, a: func.jacfwd(func.jacfwd(lambda a: f(x, a).sum()))(a),
    "jacrev of jacfwd": lambda f, x, a: func.jacrev(func.jacfwd(lambda a: f(x, a).sum()))(a),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(transform, device):
    x, alpha = (t.detach() for t in leaves((4, 3), (3,), device=device))
    pairs = [(actop.snake, snake), (lambda x, a: actop.tanh(x * a), lambda x, a: torch.tanh(x * a))]
    for ours, theirs in pairs:
        ours(x, alpha)  # leaves a shortcut, which a transform must not take
        assert_close(TRANSFORMS[transform](ours, x, alpha), TRANSFORMS[transform](theirs, x, alpha))


def test_a_repeated_call_is_recorded_only_when_it_should_be(device):
    x, alpha = leaves((4, 3), (3,), device=device)
    for _ in range(3):
        for inputs in ((x, alpha), (x.detach(), alpha), (x, alpha.detach())):
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            ours, theirs = (f(*inputs).sum() for f in (actop.snake, snake))
            assert_close(torch.autograd.grad(ours, wanted), torch.autograd.grad(theirs, wanted))
        assert not actop.snake(x.detach(), alpha.detach()).requires_grad
        with torch.no_grad():
            assert not actop.snake(x, alpha).requires_grad


def test_dual_tensors():
    x = torch.randn(5)
    actop.sigmoid(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(5))
        assert_close(
            *(forward_ad.unpack_dual(f(dual)).tangent for f in (actop.sigmoid, torch.sigmoid))
        )
        with pytest.raises(ValueError, match="out cannot"):
            actop.sigmoid(dual, out=torch.empty(5))


def test_writing_through_out_bumps_the_version(device):
    double = actop.activation(lambda x: x + x)
    for is_first in (True, False):
        (x,) = leaves(5, device=device)
        y = x.exp()
        frames = python_frames(lambda x=x, y=y: double(x.detach(), out=y.detach()))
        assert bool(frames) == is_first
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()


def test_out_is_refused_where_a_gradient_is_wanted():
    (x,), out = leaves(5), torch.zeros(5, dtype=torch.float64)
    with torch.no_grad():
        assert_close(actop.tanh(x, out=out.clone()), x.tanh())
    for a, b in ((x, out), (out, x)):
        with pytest.raises(ValueError, match="requires grad"):
            actop.tanh(a, out=b)
    assert not out.any()


def test_unusual_tensors(device):
    x = torch.randn(6, device=device)
    negated = torch.complex(x, x).conj().imag
    actop.elu(torch.complex(x, x).imag)
    assert_close(actop.elu(negated), F.elu(-x))
    assert_close(actop.elu(x, out=negated), F.elu(x))
    parameter = torch.nn.Parameter(x)
    actop.gelu(parameter).sum().backward()  # the gradient of a sum has stride 0
    assert_close(parameter.grad, func.grad(lambda x: F.gelu(x).sum())(x))
    with torch.inference_mode():
        y = actop.relu(parameter)
        assert type(y) is torch.Tensor
        assert_close(actop.relu(y, out=y), x.relu())


def test_promotion_is_torchs(device):
    half = torch.ones(3, dtype=torch.float16, device=device)
    others = [2.0, np.float64(2), half[0].double(), half.float(), half.bfloat16(), half.long()]
    for other in others:
        assert actop.reglu(half, other).dtype == (half * other).dtype
    assert actop.reglu(half[0], 2.0).dtype == torch.float16
    assert actop.tanh(half.long()).dtype == torch.get_default_dtype()


def test_meta_tensors():
    x = torch.empty(2, 3, 4, 5, device="meta", memory_format=torch.channels_last).requires_grad_()
    alpha = torch.empty(3, 1, 1, device="meta", requires_grad=True)
    y = actop.snake(x, alpha)
    y.sum().backward()
    assert (y.is_meta, y.stride(), alpha.grad.shape) == (True, x.stride(), alpha.shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse().requires_grad_(),
        lambda: torch.ones(3, dtype=torch.complex64),
        lambda: torch.ones(3).to(torch.float8_e5m2),
    ],
)
def test_unsupported_tensors(make):
    for operator in (actop.gelu, actop.activation(lambda x: x + 1)):
        with pytest.raises(TypeError, match="x must"):
            operator(make())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    x, alpha = leaves((4, 3), (3,), device=device)
    checkpoint(actop.snake, x, alpha, use_reentrant=reentrant).sum().backward()
    assert_close((x.grad, alpha.grad), torch.autograd.grad(snake(x, alpha).sum(), (x, alpha)))


def test_autocast(device):
    layer, x = torch.nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = actop.silu(layer(x)), F.silu(layer(x))
    assert_close(ours, theirs)
    gradients = (torch.autograd.grad(y.sum(), layer.weight)[0] for y in (ours, theirs))
    assert_close(*gradients, rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
def test_graphed_training():
    x, alpha = leaves((64, 300), (300,), device="cuda")
    graphed = torch.cuda.make_graphed_callables(lambda x, a: actop.snake(x, a), (x, alpha))
    inputs = leaves((64, 300), (300,), device="cuda")
    assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (graphed, snake)))
