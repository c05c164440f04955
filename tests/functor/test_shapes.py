"""Formulas that reduce have NumPy's shapes, step by step."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import actop
from tests.emulator import EmulatedGpu, NumpyOn
from tests.support import assert_as_undecorated

assert_close = torch.testing.assert_close


def batch_norm(x, weight, bias, *, eps=1e-5):
    axes = (0, 2, 3)
    mean, spread = x.mean(axis=axes, keepdims=True), x.var(axis=axes, keepdims=True)
    return (x - mean) / (spread + eps) ** 0.5 * weight + bias


CASES = {
    "a weight for each row": (lambda z, w: w * z.sum(axis=-1, keepdims=True), (2, 3), (2, 1)),
    "the same without the axis": (lambda z, w: w * (z * z).sum(axis=-1), (4, 3), (4,)),
    "a row of one element": (lambda z, w: w.sum(axis=-1) * z.mean(axis=-1), (4, 3), (4, 1)),
    "a weight along both axes": (lambda z, w: (z * w).sum(axis=-1) * w, (3, 3), (3,)),
    "a dropped first axis": (lambda x: ((x - x.mean(axis=0)) ** 2).sum(axis=0), (4, 3)),
    "a dropped last axis of a square": (lambda x: x - x.mean(axis=1), (3, 3)),
    "an outer product with the rows": (lambda z, w: w * z.sum(axis=-1), (3, 4), (3, 1)),
    "all axes": (lambda x, s: (x - x.mean()) / (s * s + (x * x).sum()), (2, 3, 4), ()),
    "two lengths": (lambda x, y: ((y - x.mean()) ** 2).sum() * x.sum(), (4,), (5,)),
    "an axis of each input's own": (
        lambda x, w: (x * w[:, None]).sum(axis=0) / (w * w).sum(axis=0),
        *((4, 3), (4,)),
    ),
    "only some of the axes": (lambda x, w: x.sum(axis=(0, 1)) * w.sum(axis=(0, 1)), (4, 3), (4, 1)),
    "outputs of three shapes": (lambda z, w: (z * w, z.sum(axis=0), w * w), (4, 3), (3,)),
    "an input that is not read": (lambda z, w: z.sum(axis=0), (4, 3), (7,)),
    "axes apart": (lambda x, w: x * w / (x * x).sum(axis=(0, 2), keepdims=True), (3, 2, 4), (2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_as_the_undecorated_function(name, device):
    formula, *shapes = CASES[name]
    assert_as_undecorated(formula, *(torch.randn(s, device=device).double() for s in shapes))


def test_a_smaller_input_is_not_broadcast_first():
    z, w = np.ones((2, 3)), np.ones((2, 1))
    assert actop.activation(CASES["a weight for each row"][0])(z, w).sum() == 6
    assert actop.activation(lambda z, w: w.sum(axis=-1))(z, w).tolist() == [1, 1]
    assert actop.layer_norm(w, np.ones(5), 2.0).tolist() == [[2] * 5] * 2
    dx, dweight = actop.rms_norm.backward(1.0, 2 * w, np.arange(3.0), eps=5.0)
    np.testing.assert_allclose(dx, 3 * 5 / 27)
    np.testing.assert_allclose(dweight, 2 * 2 / 3)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(5, 3, 9, 7), (70, 9, 2, 1), (3, 20, 40, 50)], ids=str)
def test_batch_norm(shape, channels_last, device):
    x, dy = 5 + torch.randn(shape, device=device), torch.randn(shape, device=device)
    x = x.to(memory_format=torch.channels_last) if channels_last else x
    factors, operator = torch.randn(2, shape[1], 1, 1, device=device), actop.activation(batch_norm)
    leaves = [each.double().requires_grad_() for each in (x, *factors)]
    exact = F.batch_norm(leaves[0], None, None, leaves[1].ravel(), leaves[2].ravel(), training=True)
    y = operator(x, *factors)
    assert y.stride() == x.stride()
    expected = exact, *torch.autograd.grad(exact, leaves, dy.double())
    for found, own in zip((y, *operator.backward(dy, x, *factors)), expected, strict=True):
        assert_close(found.double(), own, rtol=0, atol=1e-5 * own.abs().max().item())


def test_group_norm(device):
    x, weight = torch.randn(2, 3, 4, 5, 6, device=device), torch.randn(3, 4, 1, 1, device=device)
    expected = F.group_norm(x.flatten(1, 2), 3, weight.ravel())
    assert_close(actop.layer_norm(x, weight, axis=(2, 3, 4)).flatten(1, 2), expected)
    inside = actop.activation(lambda x: F.layer_norm(x, (4, 5, 6)))
    assert_close(inside(x), F.layer_norm(x, (4, 5, 6)))


@pytest.mark.parametrize("axis", [(0, 2), (-1, 1), None, ()], ids=str)
def test_built_ins_over_several_axes(axis, rng):
    x, dy = rng.normal(size=(2, 3, 4, 5))
    p = scipy.special.softmax(x, axis)
    np.testing.assert_allclose(actop.softmax(x, axis=axis), p)
    np.testing.assert_allclose(actop.log_softmax(x, axis=axis), np.log(p), atol=1e-15)
    np.testing.assert_allclose(
        actop.logsumexp(x, axis=axis), scipy.special.logsumexp(x, axis), strict=True
    )
    dx = p * (dy - (dy * p).sum(axis, keepdims=True))
    np.testing.assert_allclose(actop.softmax.backward(dy, x, axis=axis), dx, atol=1e-15)
    np.testing.assert_allclose(actop.softmax.backward_from_output(dy, p, axis=axis), dx, atol=1e-15)
    unit = x / np.sqrt((x * x).mean(axis, keepdims=True))
    np.testing.assert_allclose(actop.rms_norm(x * 1e200, eps=0, axis=axis), unit)


def test_outputs_of_one_shape_share_a_kernel(kernels):
    x = np.ones((8, 100), np.float32)
    actop.activation(lambda x, r: (x + r, actop.rms_norm(x + r)))(x, x)
    assert len(kernels) == 1


def test_an_empty_row_beside_a_value_for_each_row():
    operator = actop.activation(lambda z, w: w.sum(axis=-1) * (1 + z.sum(axis=-1)))
    z, w = np.ones((2, 0)), np.array([[2.0], [3]])
    assert operator(z, w).tolist() == [2, 3]
    assert operator.backward(1.0, z, w, wrt="w").tolist() == [[1], [1]]


class Formulas:
    """Random formulas of x, w and v, which use NumPy alone."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.shape = tuple(rng.choice([2, 3, 3, 5], rng.integers(1, 4)).tolist())
        axes = rng.permutation(rank := len(self.shape))[: rng.integers(1, rank + 1)] - rank
        self.axis = self.pick(*[int(axes[0])] * 2, tuple(axes.tolist()), None)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self):
        shape = [self.pick(n, n, 1) for n in self.shape]
        rows = np.zeros(self.shape).sum(self.axis).shape
        return self.rng.normal(size=self.pick(shape, shape, shape[1:], rows, self.shape[::-1]))

    def leaf(self):
        place, index = self.pick(0, 0, 1, 2), self.pick(*[()] * 9, -1, slice(None, None, -1))
        index = self.pick(*[index] * 9, (..., None), (..., slice(1)))
        return (lambda xs: xs[place]) if index == () else lambda xs: xs[place][index]

    def number(self, depth):
        if depth <= 0:
            return self.leaf()
        a, b = self.number(depth - 1), self.number(int(self.rng.integers(depth)))
        reduce = self.pick(np.sum, np.sum, np.mean, np.max, np.var)
        binary, keepdims = self.pick(np.add, np.multiply, np.hypot), self.pick(True, True, False)
        return self.pick(
            lambda xs: np.sin(a(xs)),
            *[lambda xs: binary(a(xs), b(xs))] * 2,
            *[lambda xs: binary(reduce(a(xs), axis=self.axis, keepdims=keepdims), b(xs))] * 2,
            lambda xs: reduce(a(xs), axis=self.axis, keepdims=keepdims),
        )

    def case(self):
        """A formula that reads all its inputs, and arrays for it."""
        body, reduce = self.number(3), self.pick(np.sum, np.mean)
        last = self.leaf()

        def formula(*xs):
            return body(xs) * reduce(last(xs), axis=self.axis, keepdims=True)

        arrays = self.rng.normal(size=self.shape), self.array(), self.array()
        return (lambda x, w, v: formula(x, w, v)), arrays


def check_random_formula(seed):
    """Returns whether the operator took the call, which it may refuse only for a stated reason."""
    formula, xs = Formulas(seed).case()
    operator, rng = actop.activation(formula), np.random.default_rng(seed)
    try:
        expected = formula(*xs)
    except (ValueError, IndexError):
        with pytest.raises((ValueError, IndexError, TypeError), match="<lambda>"):
            operator(*xs)
        return False
    try:
        y = operator(*xs)
    except TypeError as error:
        assert "share one axis" in str(error)
        return False
    np.testing.assert_allclose(y, expected, 1e-10, 1e-12, strict=True)
    dy, steps = rng.normal(size=y.shape), [1e-6 * rng.normal(size=x.shape) for x in xs]
    low, high = (formula(*(x + k * s for x, s in zip(xs, steps, strict=True))) for k in (-1, 1))
    for weights, gradients in (
        (dy, operator.backward(dy, *xs)),
        (1, operator.value_and_grad(*xs)[1]),
    ):
        assert [np.shape(each) for each in gradients] == [x.shape for x in xs]
        change = sum((each * step).sum() for each, step in zip(gradients, steps, strict=True))
        assert change == pytest.approx(((high - low) * weights).sum() / 2, rel=1e-5, abs=1e-12)
    return True


@pytest.mark.parametrize("first", range(0, 48, 8))
def test_random_formulas_on_random_shapes(first):
    assert sum(map(check_random_formula, range(first, first + 8))) >= 2


@pytest.mark.parametrize("name", ["the same without the axis", "two lengths", "axes apart"])
def test_on_an_emulated_gpu(name, rng):
    formula, *shapes = CASES[name]
    operator, xs = actop.activation(formula), [rng.normal(size=shape) for shape in shapes]
    emulate, dy = NumpyOn(EmulatedGpu()).call, rng.normal(size=np.shape(formula(*xs)))
    np.testing.assert_allclose(emulate(operator, "forward", xs), formula(*xs))
    pairs = emulate(operator, "backward", [dy, *xs]), operator.backward(dy, *xs)
    for found, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


X = np.ones((3, 4))


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda x: x - x.mean(axis=1), ValueError, r"\(3, 4\) and \(3,\).*keepdims=True"),
        (lambda x: x[0].sum(axis=1), ValueError, "axis 1 is out of range for 1 axes"),
        (lambda x: x.sum(axis=(0, -2)), ValueError, "an axis twice"),
        (lambda x: x.sum(axis=-1).sum(), TypeError, "reduces a reduced value"),
        (lambda x: x.sum() + x.sum(axis=0), TypeError, "share one axis"),
        (lambda x: x.squeeze(0), ValueError, "not of length 1"),
    ],
)
def test_mistakes_leave_out_alone(formula, error, message):
    out = X.copy()
    with pytest.raises(error, match=message):
        actop.activation(formula)(X, out=out)
    assert (out == 1).all()
