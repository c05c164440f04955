"""Formulas in torch's words give what actop's kernels give."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.special
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import actop
from actop.interop.torch import tools
from actop.operator import functor_of
from perf.accuracy.functions import FUNCTIONS
from tests.support import ALONG, DTYPES, OPERATORS
from tests.tools import subjects


class Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.fixture(params=["recorded", "spelled"])
def in_torch(request, monkeypatch):
    """Runs a call as a tool would see it, or as the compiler would fuse it."""

    def run(function, *inputs):
        with (
            monkeypatch.context() as patch,
            Watching() if request.param == "recorded" else nullcontext(),
        ):
            if request.param == "spelled":
                patch.setattr(tools, "setting_of", lambda _: tools.Setting.FOREIGN)
                patch.setattr("actop.interop.torch.portable.has_name", lambda *_: False)
            patch.setattr("actop.interop.torch.ops.execute", None)
            with Watching():  # which closes the short path
                return _with_gradients(function, *inputs)

    return run


def _with_gradients(function, *inputs):
    leaves = [
        x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in inputs
    ]
    ys = y if isinstance(y := function(*leaves), tuple) else (y,)
    total = sum((each * torch.linspace(1, 2, each.numel()).view(each.shape)).sum() for each in ys)
    wanted = [x for x in leaves if getattr(x, "requires_grad", False)]
    if not total.requires_grad:
        return ys, tuple(map(torch.zeros_like, wanted))
    return ys, torch.autograd.grad(total, wanted, materialize_grads=True)


@pytest.mark.parametrize("name", [*OPERATORS, *ALONG, "gelu_new"])
def test_built_ins(in_torch, name):
    operator, options = (
        actop.get(name),
        {"threshold": 0.5, "value": -2.0} if name == "threshold" else {},
    )
    inputs = [torch.randn(5, 7).double() * 3, torch.rand(7).double() + 0.5, torch.rand(7).double()]
    inputs = inputs[: len(functor_of(operator).signature.inputs)]

    def call(*xs):
        return operator(*xs, **options)

    assert_close(in_torch(call, *inputs), _with_gradients(call, *inputs))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=str)
def test_the_vocabulary(in_torch, function):
    inputs = torch.randn(function.inputs, 40).double() * 2
    both = in_torch(function.operator, *inputs), _with_gradients(function.operator, *inputs)
    assert_close(both[0][0], both[1][0], equal_nan=True)
    is_defined = both[1][0][0].isfinite()
    assert_close(*([dx[is_defined] for dx in each[1]] for each in both))


FORMULAS = [
    lambda x, w: np.ones_like(x) * 3,
    lambda x, w: x,
    lambda x, w: (w, w),
    lambda x, w, *, k=0.0: np.where(k > 0, x, w) + np.where(x > 0, 1 / k, 2.0).clip(max=4),
    lambda x, w: np.where((x > 0) & (w < 1), x.astype(np.float16), np.nextafter(w, 9)),
    lambda x, w: np.frexp(x)[0] + np.modf(w)[0] + np.nan_to_num(1 / np.floor(x)).clip(-2, w),
    lambda x, w: w.sum(),
    lambda x, w: w * x.sum(axis=-1, keepdims=True),
    lambda x, w: (x.var(axis=0, ddof=1, keepdims=True), x - (x * w).mean(axis=0, keepdims=True)),
    subjects.guarded,
    subjects.rounded_weights,
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_shapes_numbers_and_unused_inputs(in_torch, formula):
    operator = formula if isinstance(formula, actop.Operator) else actop.activation(formula)
    x, w = torch.randn(3, 5), torch.randn(3, 1)
    for inputs in [(x, w), (w, x), (x, 0.5), (x.int(), w), (x, torch.tensor(0.5).double())]:
        found = in_torch(operator, *inputs)
        assert_close(found, _with_gradients(operator, *inputs), atol=1e-4, rtol=1e-4)
        assert len({y.data_ptr() for y in (*found[0], x, w)}) == len(found[0]) + 2
        assert not any(0 in y.stride() for y in found[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_spelled_formula_keeps_its_tails_and_its_limits(dtype, monkeypatch):
    x = torch.tensor([-math.inf, -80, -12, -1e-20, 0, 1e-4, 30, math.inf, math.nan], dtype=dtype)
    for name in (
        "silu",
        "gelu",
        "gelu_new",
        "mish",
        "softplus",
        "log_sigmoid",
        "elu",
        "tanhshrink",
    ):
        operator = actop.get(name)
        expected = operator(x), operator.backward(1.0, x)
        with monkeypatch.context() as patch, Watching():
            patch.setattr(tools, "setting_of", lambda _: tools.Setting.FOREIGN)
            patch.setattr("actop.interop.torch.portable.has_name", lambda *_: False)
            found = operator(x), operator.backward(1.0, x)
        assert_close(
            found, expected, rtol=max(torch.finfo(dtype).eps, 3e-5), atol=1e-35, equal_nan=True
        )


def test_where_torchs_own_functions_fail(in_torch):
    operator = actop.activation(
        lambda x, n: (np.sign(x), np.ldexp(x, n), *np.frexp(x), scipy.special.exprel(x))
    )
    x = np.array([math.nan, math.inf, 0, 1e-30, 92, 2**20 - 1 / 16, 3e38], np.float32)
    n = np.array([0, -300, 1000, 200, 0, 0, -200], np.int32)
    expected = np.sign(x), np.ldexp(x, n), *np.frexp(x), scipy.special.exprel(x)
    found = in_torch(operator, torch.tensor(x), torch.tensor(n))[0]
    assert_close(
        found, [torch.tensor(y).float() for y in expected], rtol=1e-6, atol=0, equal_nan=True
    )


def test_out_and_errors():
    x, out = torch.randn(4), torch.ones(4).half()
    with Watching():
        assert subjects.guarded(x, out=out, accumulate=True) is out
        with pytest.raises(ValueError, match=r"out must have shape \(4,\)"):
            actop.relu(x, out=torch.ones(2, 4))
        with pytest.raises(TypeError, match="x must hold real numbers"):
            subjects.guarded(x.cfloat())
    assert_close(out, (1 + subjects.guarded(x)).half())
