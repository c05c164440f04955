import math
from typing import Literal

import numba
import numpy as np
import pytest
import scipy.special
import torch
from torch import nn

import actop
from actop.functor.expression import MAX_OPERATIONS
from actop.launch import jit

X = np.linspace(-2, 2, 9, dtype=np.float32)


def test_constants_take_the_elements_type():
    def formula(x):
        return (
            np.float32(2) * x
            + np.float64(0.5)
            - (np.float32(1) < x)
            + ((x > 0) & ~(x > 1.5) | False)
        )

    y = actop.activation(formula)(X)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, 2 * X + 0.5 - (X > 1) + ((X > 0) & (X <= 1.5)))


def test_a_formula_is_evaluated_as_written():
    assert not actop.activation(lambda a, b: a * a - b * b)(X / 3, X / 3).any()


def test_a_constant_formula_fills_the_shape():
    assert actop.activation(lambda x: 3)(X).tolist() == [3] * 9


def test_a_float_parameter_never_recompiles():
    scaled = actop.activation(lambda x, *, by=1.0: x * by)
    scaled(X)
    kernels = len(jit._addresses)
    for by in (2, -0.5, np.float32(3), 0.0, -0.0):
        np.testing.assert_array_equal(np.signbit(scaled(X, by=by)), np.signbit(X * by))
        np.testing.assert_array_equal(scaled(X, by=by), X * by)
    assert len(jit._addresses) == kernels


def test_other_parameters_select_a_variant():
    @actop.activation
    def repeat(x, *, times=1, shift: "float" = 0, flip=False, how: Literal["add", "max"] = "add"):
        for _ in range(times):
            x = x + shift if how == "add" else np.maximum(x, shift)
        return -x if flip else x

    assert repeat(1.0, times=3, shift=0.5, flip=True) == -2.5
    assert repeat(1.0, shift=4, how="max") == 4
    for wrong in ({"times": 3.0}, {"times": True}, {"flip": 1}, {"shift": "1"}, {"how": 1}):
        with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
            repeat(1.0, **wrong)


def test_a_redefinition_never_runs_old_code():
    for factor in (2, 3):
        namespace = {"actop": actop}
        exec(f"@actop.activation\ndef typed_in(x): return x * {factor}", namespace)
        assert namespace["typed_in"](1.0) == factor


def test_closures_are_read_once_at_the_first_call():
    factor = 1
    scaled = actop.activation(lambda x, *, power=1: factor * x**power)
    factor = 2
    assert scaled(3.0) == 6
    factor = 5
    assert (scaled(np.float32(3)), scaled(3.0, power=2), scaled.backward(1.0, 3.0)) == (6, 18, 2)


def test_shared_parts_are_not_expanded():
    def logistic_map(x):
        for _ in range(150):  # 2^150 leaves as a tree
            x = 2.5 * x * (1 - x)
        return x

    operator = actop.activation(logistic_map)
    assert operator(0.3) == logistic_map(0.3)
    assert abs(operator.backward(1.0, 0.3)) < 1e-30


def test_a_deep_formula_needs_no_deep_stack():
    assert actop.activation(lambda x: sum([x] * 1500))(1.0) == 1500


def test_an_oversized_formula_is_refused_as_it_grows():
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(ValueError, match=f"at most {MAX_OPERATIONS} operations"):
        actop.activation(endless)(1.0)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "np.exp"),
        (lambda x: scipy.special.j0(x), "j0: write it with the functions"),
        (lambda x: np.prod(x), "prod"),
        (lambda x: x.cumsum(), "cumsum"),
        (lambda x: x[x > 0], "indexing"),
        (lambda x: np.gcd(x, 2), "for integers"),
        (lambda x: x ^ 2, r"\*\* for a power"),
        (lambda x: np.add.reduce(x), "one element at a time"),
        (lambda x: np.where(x > 0), "where.condition, a, b"),
        (lambda x: x.__setitem__(x < 0, 0), "np.where"),
        (lambda x: x.astype(complex), "complex128"),
        (lambda x: x.round(x), "must be an int"),
        (lambda x: np.fmax(np.ones(3), x), "positional input"),
        (lambda x: np.ones(3) + x, "positional input"),
        (lambda x: np.nan_to_num(x, copy=False), "use what nan_to_num returns"),
        (lambda x: x & 1, "brackets"),
        (lambda x: x * np.ones(3), "positional input"),
        (lambda x: x * 1j, "complex"),
        (lambda x: np.exp(x, dtype=float), "dtype"),
        (lambda x: None, "must return one value"),
        (lambda x: (), "or a tuple of values"),
        (lambda x: [x, x], "or a tuple of values"),
        (lambda x: (x, None), "or a tuple of values"),
        (lambda x: actop.relu(x, out=x), "without out"),
    ],
)
def test_mistakes_are_named(formula, message):
    with pytest.raises(TypeError, match=message):
        actop.activation(formula)(X)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, *, out=1.0: x, "reserved"),
        (lambda dy: dy, "reserved"),
        (lambda *xs: 0, "must name"),
        (lambda: 0, "at least one"),
        (lambda x, how="add": x, r"after a \*"),
        (lambda x, *, table=None: x, "float, int, str or bool"),
        (3, "from a function"),
        (np.tanh, "lambda x: np.tanh"),
    ],
)
def test_bad_declarations(formula, message):
    with pytest.raises(TypeError, match=message):
        actop.activation(formula)


def test_a_derivative_with_too_few_slopes():
    operator = actop.activation(lambda a, b: a * b)
    operator.derivative(lambda a, b: b)
    with pytest.raises(TypeError, match="tuple of 2 slopes"):
        operator.backward(1.0, 1.0, 1.0)


def test_a_formula_that_calls_itself():
    operator = actop.activation(lambda x: operator(x))
    with pytest.raises(TypeError, match="calls itself"):
        operator(1.0)


def test_an_element_captured_from_another_formula():
    outer = actop.activation(lambda x: actop.activation(lambda z: z * x)(x + 1))
    with pytest.raises(TypeError, match="another activation"):
        outer(2.0)


def test_a_tuple_of_one_value_stays_a_tuple():
    lone, x = actop.activation(lambda x: (2 * x,)), np.array([1.0, 3])
    for _ in range(2):
        (y,) = lone(x)
        assert y.tolist() == [2, 6]
    assert lone.backward((x,), x).tolist() == lone.backward(x, x).tolist() == [2, 6]
    assert actop.activation(lambda x: lone(x)[0] + 1)(1.0) == 3
    assert numba.njit(lambda x: lone(x))(1.0) == (2,)
    assert lone(np.ma.array(x))[0].tolist() == [2, 6]
    tensor = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(lone(tensor)[0].sum(), tensor)[0].tolist() == [2, 2]


@pytest.mark.parametrize("module", [nn.GELU(), nn.Sequential(nn.SiLU(), nn.Softmax(0))], ids=str)
def test_a_module_is_a_formula(module):
    x = torch.randn(5)
    torch.testing.assert_close(actop.activation(module)(x), module(x))


def test_a_function_without_a_signature_is_refused():
    with pytest.raises(TypeError, match="write a formula that calls it"):
        actop.activation(torch.tanh)
