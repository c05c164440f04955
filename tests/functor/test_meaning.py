"""A formula means what it means in NumPy, or is refused."""

import functools
import math
import numbers

import numpy as np
import pytest
import torch
from torch.func import grad

import actop

X = np.array([-1, 0, 1.5, 3], np.float32)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, *, p: x * ((x > 1) + (x > 2)),
        lambda x, *, p: x * ((x > 1) * (x > 0) + (x > 2)),
        lambda x, *, p: x * (True + (x > 2)),
        lambda x, *, p: x * ((x > 2) + np.True_),
        lambda x, *, p: x * np.add(x > 1, x > 2),
        lambda x, *, p: x * (np.maximum(x > 1, x < 0) + np.minimum(x > 2, x > 0)),
        lambda x, *, p: x * (abs(x > 1) + np.floor(x > 2)),
        lambda x, *, p: x * (np.where(x > 0, x > 1, True) + (x > 2)),
        lambda x, *, p: x * (np.clip(x > 1, False, True) + (x > 2)),
        lambda x, *, p: x * ~np.where(x > 0, x > 2, False),
        lambda x, *, p: x * ~((x > 1) + (x < 0)),
        # These are integers, and add as such.
        lambda x, *, p: x * sum([x > 1, x > 2]),
        lambda x, *, p: x * ((x > 1) * 1 + (x > 2)),
        lambda x, *, p: x * (np.where(x > 1, 1, 0) + (x > 2)),
        lambda x, *, p: x * (np.square(x > 1) + (x > 2)),
        lambda x, *, p: x * ((np.where(x > 1, 1, 0) & (x > 0)) + (x > 2)),
        # A parameter is a Python float, whose comparisons are Python's booleans.
        lambda x, *, p: x * ((p > 0) + (2 * p > 1)),
        lambda x, *, p: x * ((np.abs(p) > 0) + (p > 1)),
        lambda x, *, p: x * ((p > 0) + (x > 2)),
        lambda x, *, p: x * p if isinstance(p, float) else x,
        lambda x, *, p: x * p if isinstance(p + 1, numbers.Real) and np.isscalar(p) else x,
    ],
)
def test_as_in_numpy(formula):
    np.testing.assert_array_equal(actop.activation(formula)(X, p=2.0), formula(X, p=2.0))


def test_a_difference_of_comparisons_is_a_number():
    assert actop.activation(lambda x: (x > 0) - (x < 0))(X).tolist() == [-1, 0, 1, 1]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, *, p: x if p in {1.0, 2.0} else -x, "in a set"),
        (lambda x, *, p: x if 2 * p in frozenset([4.0]) else -x, "in a set"),
        (lambda x, *, p: x * {2.0: 5}.get(p, 1), "as a key"),
        (lambda x, *, p: x * len({p, 2.0}), "in a set"),
        (lambda x, *, p: x * functools.cache(abs)(p), "as a key"),
        (lambda x, *, p: x if p in (1.0, 2.0) else -x, "np.where"),
        (lambda x, *, p: x * (x in {0.0}), "in a set"),
        (lambda x, *, p: x * ~np.where(x > 0, 1, 0), "not a number"),
    ],
)
def test_refused(formula, message):
    with pytest.raises(TypeError, match=message):
        actop.activation(formula)(X, p=2.0)


power = actop.activation(lambda x, p: x**p)


@pytest.mark.parametrize(
    ("by", "x", "p", "expected"),
    [
        ("xp", 2, 0, 0.5),
        ("px", 2, 0, 0.5),
        ("xxp", 2, 0, -0.25),
        ("xxp", 2, 1, 0.5),
        ("xpp", 2, 0, math.log(2)),
        ("x", 0, 0, 0),
        ("x", 0, 1, 1),
        ("x", math.inf, 0, 0),
        ("xx", 0, 1, 0),
        ("xx", 0, 2, 2),
        ("xx", 1e-200, 0, 0),
        ("p", 0, 2, 0),
        ("p", math.inf, -1, 0),
        ("xp", 0, 2, 0),
    ],
)
def test_derivatives_of_a_power(by, x, p, expected):
    function = power
    for name in by:
        function = grad(function, "xp".index(name))
    assert function(*torch.tensor([x, p], dtype=torch.float64)).item() == pytest.approx(expected)


@pytest.mark.parametrize("p", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 1.5, -3])
def test_constant_powers_at_the_edges(p, device):
    x = np.array([0, -0.0, math.inf, -math.inf, math.nan, -1], np.float32)
    actual = actop.activation(lambda x: x**p)(torch.from_numpy(x).to(device)).cpu().numpy()
    with np.errstate(all="ignore"):
        expected = x**p
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[:4]) & (actual[:4] == 0), np.signbit(expected[:4]) & (expected[:4] == 0)
    )
