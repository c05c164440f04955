"""A formula in PyTorch's spelling gives PyTorch's values and gradients, on any array."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.functor.records import TORCH
from tests.support import ALONG, script

HALF = torch.tensor(0.5)
UNUSUAL = (  # their arguments are in FORMULAS, or in the tests of reductions
    *ALONG,
    *("cross_entropy", "gather", "take_along_dim", "squeeze", "unsqueeze"),
    *("where", "masked_fill", "lerp", "addcmul", "addcdiv", "polygamma", "threshold", "clamp"),
    *("clip", "full_like", "to", "type", "real", "bitwise_not", "bitwise_and"),
    *(
        "bitwise_or",
        "bitwise_xor",
        "frexp",
        "log_sigmoid",
        "max",
        "min",
        "sum",
        "mean",
        "var",
        "std",
        "amax",
        "amin",
        "half",
        "bfloat16",
    ),
)


def changed_in_place(x):
    y = x.clone()
    same = y
    y.mul_(2).clamp_(max=1)
    F.leaky_relu(y, 0.3, inplace=True)
    return same + x


FORMULAS = [
    lambda x: x * torch.erf(F.softplus(x)),
    lambda x: x.clamp(min=0).pow(2),
    lambda x: x + (torch.round(x) - x).detach() + x.data,
    lambda x: F.softplus(x, 2.0, 1.5) + F.softplus(x, beta=3) + F.logsigmoid(x),
    lambda x: F.elu(x, 0.5) + F.celu(x, alpha=2) + F.hardtanh(x, -2, 0.5) + x.hardshrink(0.3),
    lambda x: F.gelu(x, approximate="tanh") + F.threshold(x, 0.5, -1) + F.softshrink(x, 0.2),
    lambda x: torch.nn.Mish()(x) + torch.nn.LeakyReLU(0.2)(x) + F.sigmoid(x) + F.tanh(x),
    lambda x: torch.where(x > 0, x, 0.1 * x) + x.where(x < 1, -x) + x.masked_fill(x < 0, 3),
    lambda x: torch.max(x, HALF) + x.min(-x) + torch.clamp(x, -1, 1) + torch.clip(x, max=x / 2),
    lambda x: (HALF - x) * (HALF**x) + HALF / x + (x > HALF) + HALF % x + HALF.lt(x).float(),
    lambda x: torch.add(x, x, alpha=2) + x.sub(1, alpha=3) + torch.pow(2, x) + x.pow(exponent=3),
    lambda x: (
        x.div(0.3, rounding_mode="floor") + torch.div(input=x, other=2, rounding_mode="trunc")
    ),
    lambda x: torch.lerp(x, x * x, 0.7) + x.addcmul(x, x, value=2) + x.addcdiv(x, x.exp()),
    lambda x: torch.polygamma(1, x.abs()) + x.abs().polygamma(2) + torch.logit(x, eps=0.1),
    lambda x: torch.round(x, decimals=1) * x + torch.full_like(x, 2) + torch.frexp(x)[1],
    lambda x: torch.nan_to_num(x.log().detach(), 4.0) + x.real,
    lambda x: (x > 0).to(x.dtype) + (x > 1).type_as(x) * x.to(x.device) + (x < 0).type(x.dtype),
    lambda x: x * torch.tensor(math.pi, dtype=x.dtype, device=x.device) / torch.finfo(x.dtype).eps,
    lambda x: x * (((x > 1) + (x > 0)) & ~(x > 2)).to(torch.float64) + x.detach().half(),
    lambda x: np.pi * actop.relu(x).sqrt().add(1).clamp_min(1.1),
    changed_in_place,
]


def assert_as_in_torch(formula, *xs):
    operator = actop.activation(formula)
    expected = formula(*xs).double()
    torch.testing.assert_close(operator(*xs), expected, equal_nan=True)
    arrays = [x.detach().numpy() for x in xs]
    np.testing.assert_allclose(operator(*arrays), expected.detach(), rtol=1e-7, atol=1e-7)
    try:
        gradients = torch.autograd.grad(expected.sum(), xs, materialize_grads=True)
    except RuntimeError:  # PyTorch has none
        return
    actual = torch.autograd.grad(operator(*xs).sum(), xs)
    for ours, theirs in zip(actual, gradients, strict=True):
        exists = ~(theirs.isnan() | expected.isnan())
        torch.testing.assert_close(ours[exists], theirs[exists], rtol=1e-6, atol=1e-7)


def leaves(count):
    return (torch.randn(count, 60, dtype=torch.float64) * 2).requires_grad_().unbind()


@pytest.mark.parametrize("formula", FORMULAS)
def test_formulas(formula):
    assert_as_in_torch(formula, *leaves(1))


@pytest.mark.parametrize("name", sorted(TORCH.keys() - set(UNUSUAL)))
def test_every_function_and_method(name):
    owners = [
        each
        for each in (torch, torch.special, F, torch.Tensor)
        if callable(getattr(each, name, None))
    ]
    assert owners
    for owner in owners:

        def call(x, *rest, owner=owner):
            is_method = owner is torch.Tensor
            return getattr(x, name)(*rest) if is_method else getattr(owner, name)(x, *rest)

        try:
            call(torch.ones(1))
        except TypeError:
            assert_as_in_torch(lambda a, b: call(a, b), *leaves(2))
        else:
            assert_as_in_torch(lambda x: call(x), *leaves(1))


def test_float_parameters():
    def formula(x, *, p=0.3):
        return F.leaky_relu(x, p) + x.clamp(min=p) + torch.pow(x.abs(), p) + F.elu(x, alpha=p)

    assert_as_in_torch(formula, *leaves(1))


class _Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, dy: dy)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: torch.cumsum(x, 0), "one element at a time"),
        (lambda x: x.sum(0.5), "must be an int"),
        (lambda x: x.exp().unsqueeze(0), "index the input"),
        (lambda x: x.chunk(2), "one element at a time"),
        (lambda x: F.prelu(x, HALF), "actop.prelu"),
        (lambda x: F.dropout(x), "dropout"),
        (lambda x: torch.ones(3) * x, "positional input"),
        (lambda x: x * torch.nn.Parameter(HALF), "positional input"),
        (lambda x: torch.exp(x, out=x), "out="),
        (lambda x: x.exp(2), "exp cannot take these"),
        (lambda x: x.relu(2), "relu takes"),
        (lambda x: x.new_zeros(3), "new_zeros"),
        (lambda x: x.detach().mul_(2) + x, "shares its memory"),
        (lambda x: _Straight.apply(x), "@derivative"),
        (torch.no_grad()(lambda x: x.round()), "detach"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_refused(formula, message, mode):
    with mode(), pytest.raises(TypeError, match=message):
        actop.activation(formula)(torch.ones(3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_call_without_gradients_keeps_them_for_later(mode):
    operator = actop.activation(lambda x: x.sin() * torch.tensor(2.0))
    with mode():
        operator(torch.ones(3))
    assert operator.backward(1.0, 0.0) == 2


def test_a_first_call_under_torch_compile():
    def formula(x):
        return F.softplus(x).clamp(max=2) * torch.sqrt(torch.tensor(2 / math.pi))

    operator, x = actop.activation(formula), torch.randn(9)
    compiled = torch.compile(lambda x: operator(x) + 1, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), formula(x) + 1)


def test_methods_need_no_torch():
    script("""
        import sys, actop
        assert actop.activation(lambda x: x.clamp(min=0).pow(2) + x.relu().detach())(3.0) == 12
        assert "torch" not in sys.modules
    """)


def test_bfloat16_needs_no_other_library():
    script("""
        import actop, torch
        x = torch.tensor([1.234567])
        assert actop.activation(lambda x: x.bfloat16())(x) == x.bfloat16()
    """)
