"""dtypes, scalars, out and errors, on NumPy arrays."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import actop
from tests.support import assert_same_bits, python_frames

bfloat16 = ml_dtypes.bfloat16
X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("method", ["forward", "backward", "backward_from_output"])
def test_write_overwrite_and_accumulate(method):
    call = getattr(actop.sigmoid, method)
    for _ in range(2):  # the second round takes the shortcuts that the first left
        arrays = [X.copy()] if method == "forward" else [X[::-1].copy(), X.copy()]
        expected, out = call(*arrays), np.full_like(X, np.nan)
        assert_same_bits(arrays[-1], X)
        assert call(*arrays, out=out) is out
        assert_same_bits(out, expected)
        assert_same_bits(call(*arrays, out=out, accumulate=True), expected + expected)
        assert_same_bits(call(*arrays, out=arrays[0]), expected)
    for keywords in ({}, {"out": out}, {"out": out, "accumulate": True}, {"out": arrays[0]}):
        assert "execute" not in python_frames(lambda k=keywords: call(*arrays, **k))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (X, 2.0, np.float32),
        (X.astype(np.float16), 2, np.float16),
        (X.astype(bfloat16), 2.0, bfloat16),
        (X.astype(bfloat16), X.astype(np.float16), np.float32),
        (X, np.float64(2), np.float64),
        (X, X.astype(np.int8), np.float32),
        (X, X.astype(np.int64), np.float64),
        (X.astype(np.int8), X > 0, np.float64),
        (X.tolist(), 2, np.float64),
    ],
)
def test_promotion(a, b, expected):
    y = actop.reglu(a, b)
    assert y.dtype == expected
    exact = np.maximum(np.asarray(a, float), 0) * np.asarray(b, float)
    np.testing.assert_allclose(y.astype(float), exact, rtol=float(ml_dtypes.finfo(expected).eps))


def test_each_gradient_has_its_inputs_dtype():
    dx, dweight = actop.prelu.backward(np.ones((4, 6), int), X.astype(np.float16), X[0])
    assert (dx.dtype, dweight.dtype, dweight.shape) == (np.float16, np.float32, (6,))
    assert actop.tanh.backward(X.astype(float), X).dtype == np.float32


def test_a_scalar_gives_a_scalar():
    for x, kind in (
        (1, np.float64),
        (True, np.float64),
        (np.float32(1), np.float32),
        (np.array(1.0), np.float64),
    ):
        for _ in range(2):
            assert type(actop.tanh(x)) is kind
            assert actop.tanh(x) == pytest.approx(np.tanh(1.0))
    out = np.zeros(())
    assert actop.relu(2.0, out=out) is out
    assert out == 2


def test_inputs_may_be_keywords():
    assert_same_bits(actop.prelu(X, weight=X[0]), actop.prelu(X, X[0]))
    assert_same_bits(actop.tanh.backward(dy=X, x=X), actop.tanh.backward(X, X))


def test_empty_arrays():
    assert actop.tanh(np.empty((0, 3), np.float32)).shape == (0, 3)
    empty, weight = np.empty((0, 3)), np.ones(3)
    assert actop.prelu.backward(empty, empty, weight)[1].tolist() == [0, 0, 0]
    actop.prelu.backward(
        empty, empty, weight, out=(empty.copy(), out := np.ones(3)), accumulate=True
    )
    assert out.tolist() == [1, 1, 1]


def test_a_shortcut_serves_every_nearby_size(rng):
    relu, planned = actop.activation(lambda x: np.maximum(x, 0)), []
    for size in [*range(1, 140), *range(20_000, 20_040)]:
        buffer, x = np.full(size + 16, 7, np.float32), rng.normal(size=size).astype(np.float32)
        if "execute" in python_frames(lambda x=x, out=buffer[8:-8]: relu(x, out=out)):
            planned.append(size)
        assert np.array_equal(buffer, np.pad(np.maximum(x, 0), 8, constant_values=7))
    assert planned[-5:] == [80, 96, 112, 128, 20_000]


READ_ONLY = np.broadcast_to(np.float32(0), (4, 6))
ONE_ADDRESS = np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), (4, 6), (0, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: actop.tanh(X + 0j, out=out), TypeError, "x must hold real numbers"),
        pytest.param(
            lambda out: actop.tanh(X.astype(np.longdouble), out=out),
            TypeError,
            "x must hold",
            marks=pytest.mark.longdouble,
        ),
        (lambda out: actop.tanh(X.astype(object), out=out), TypeError, "not object"),
        (lambda out: actop.tanh("1.0", out=out), TypeError, "x must hold"),
        (lambda out: actop.tanh(None), TypeError, "x must hold"),
        (lambda out: actop.tanh([[1], [2, 3]]), ValueError, "x is not an array"),
        (lambda out: actop.tanh(X, out=out.view(np.int32)), TypeError, "must have a float dtype"),
        (lambda out: actop.tanh(X[0], out=out), ValueError, r"out must have shape \(6,\)"),
        (lambda out: actop.tanh(X, out=[0]), TypeError, "out must be a NumPy array"),
        (lambda out: actop.tanh(X, out=READ_ONLY), ValueError, "read-only"),
        (lambda out: actop.tanh(X, out=ONE_ADDRESS), ValueError, "one address"),
        (lambda out: actop.tanh(X, accumulate=True), ValueError, "needs out"),
        (lambda out: actop.tanh(X, out=out, accumulate="yes"), TypeError, "accumulate must be"),
        (lambda out: actop.tanh(X, out), TypeError, r"takes \(x\), got 2"),
        (lambda out: actop.tanh(), TypeError, r"takes \(x\), got 0"),
        (lambda out: actop.elu(X, 0.5), TypeError, "parameters are keywords"),
        (lambda out: actop.elu(X, beta=1, out=out), TypeError, "no parameter 'beta'.*alpha"),
        (lambda out: actop.elu(X, alpha=X, out=out), TypeError, "alpha must be a real number"),
        (lambda out: actop.threshold(X, value=1, out=out), TypeError, "a value for threshold"),
        (
            lambda out: actop.tanh.backward(X[0], X, out=out),
            ValueError,
            "dy must have the output's",
        ),
        (lambda out: actop.glu(X, X.T, out=out), ValueError, r"gate \(4, 6\), up \(6, 4\)"),
        (lambda out: actop.glu.backward(X, X, X, out=out), TypeError, "tuple of 2"),
        (lambda out: actop.glu.backward(X, X, X, out=(out, out)), ValueError, "overlap each other"),
        (lambda out: actop.glu.backward(X, X, X, out=(out, X[0])), ValueError, r"out\[1\] must"),
    ],
)
def test_a_bad_call_says_why_and_writes_nothing(call, error, message):
    out = np.zeros_like(X)
    actop.tanh(X, out=np.empty_like(X))  # a shortcut must not let a bad call through
    actop.glu.backward(X, X, X, out=(np.empty_like(X), np.empty_like(X)))
    with pytest.raises(error, match=message):
        call(out)
    assert not out.any()


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_full_size_temporary():
    both, out = np.ones((2048, 1024), np.float32), np.ones((2048, 512), np.float32)
    gate, up, size = both[:, :512], both[:, 512:], out.nbytes
    assert peak_bytes(lambda: actop.swiglu(gate, up)) < 1.05 * size
    assert peak_bytes(lambda: actop.swiglu(gate, up, out=out)) < 0.05 * size
    assert peak_bytes(lambda: actop.swiglu(gate, up, out=gate)) < 0.05 * size
    assert peak_bytes(lambda: actop.tanh(both[:, ::2], out=both[:, 1::2])) < 0.05 * size
    for weight in (out[0], out[:, :1], out[0, 0]):
        assert peak_bytes(lambda w=weight: actop.prelu.backward(out, gate, w)) < 1.1 * size


def test_byte_swapped_outs_are_checked_as_native_ones_are():
    x = np.ones(4)
    swapped = np.zeros(5, x.dtype.newbyteorder())
    for out in ((swapped[:4],) * 2, (swapped[1:], swapped.view(x.dtype)[:4])):
        with pytest.raises(ValueError, match="overlap each other"):
            actop.glu.backward(x, x, x, out=out)
    with pytest.raises(ValueError, match="several elements at one address"):
        actop.tanh(x, out=np.lib.stride_tricks.as_strided(swapped, (4,), (0,)))
    assert not swapped.any()
