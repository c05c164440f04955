"""An operator agrees with its undecorated function, in shape and in value."""

import numpy as np
import pytest

import actop

SHAPE = (3, 4, 5)
UNARY = (np.tanh, np.sin, np.abs, np.negative, np.zeros_like, actop.sigmoid, lambda a: a**0)
BINARY = (np.add, np.subtract, np.multiply, np.maximum, np.hypot, lambda a, b: a / (1 + b * b))
REDUCTIONS = (np.sum, np.mean, np.max, np.min, np.var)


class Formulas:
    """Each method gives a function of `v`, which has the inputs x and w and the parameter flag."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.axis = int(self.rng.integers(-3, 3))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def condition(self, depth):
        constant, a = bool(self.rng.integers(2)), self.number(depth - 1)
        return self.pick(
            lambda v: v["flag"],
            lambda v: not v["flag"],
            lambda v: a(v) > 0.1234,
            lambda v: (a(v) > 0.1234) & constant,
            lambda v: constant | (a(v) < 0.1234),
        )

    def number(self, depth):
        if depth <= 0:
            name = self.pick("x", "w")
            return lambda v: v[name]
        a, b = self.number(depth - 1), self.number(int(self.rng.integers(depth)))
        unary, binary, reduce = (self.pick(*each) for each in (UNARY, BINARY, REDUCTIONS))
        holds, also = self.condition(depth), self.condition(depth - 1)
        return self.pick(
            lambda v: unary(a(v)),
            lambda v: binary(a(v), b(v)),
            *[lambda v: reduce(a(v), axis=self.axis, keepdims=True)] * 3,
            lambda v: np.where(holds(v), a(v), b(v)),
            lambda v: np.where(holds(v), b(v), b(v)),
            lambda v: np.select([holds(v), also(v)], [a(v), b(v)], 0.5),
            lambda v: a(v) * holds(v),
        )

    def formula(self):
        body, keepdims = self.number(4), self.pick(True, False)
        last = self.pick(lambda y, **_: y, np.sum, np.sum, np.mean)

        def formula(x, w, *, flag=True):
            return last(body({"x": x, "w": w, "flag": flag}), axis=self.axis, keepdims=keepdims)

        return formula


@pytest.mark.parametrize("seed", range(60))
def test_a_random_formula(seed, rng):
    formula, (x, w) = Formulas(seed).formula(), rng.normal(size=(2, *SHAPE))
    operator, flag = actop.activation(formula), bool(seed % 2)
    expected = formula(x, w, flag=flag)
    np.testing.assert_allclose(operator(x, w, flag=flag), expected, 1e-11, 1e-12, strict=True)


def pick_first(a, b, *, flag=True):
    return np.where(flag, a, b)


picker = actop.activation(pick_first)


@pytest.mark.parametrize(
    "choose",
    [
        lambda mean, x: np.where(True, mean, x),
        lambda mean, x: np.select([True, x > 0], [mean, 0.0]),
        lambda mean, x: np.where((x > 0) & False, 0.0, mean),
        lambda mean, x: np.where(x > 0, mean, mean),
        lambda mean, x: mean * ((x > 0) | True),
        picker,
    ],
)
def test_a_folded_constant_keeps_the_shape(choose, rng):
    x = rng.normal(size=(3, 5))
    operator = actop.activation(lambda x: choose(x.mean(axis=-1, keepdims=True), x).sum(axis=-1))
    np.testing.assert_allclose(operator(x), x.sum(axis=-1))
    np.testing.assert_allclose(operator.backward(1.0, x), np.ones_like(x))


def test_an_unused_reduction_leaves_a_formula_element_wise():
    operator = actop.activation(lambda x: np.where(False, x.mean(axis=0, keepdims=True), x * x))
    assert operator.grad()(3.0) == 6
