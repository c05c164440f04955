"""Which thread of the GPU's element-wise and row kernels reads and writes what, emulated."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import actop
from tests.emulator import EmulatedGpu, NumpyOn

emulate = NumpyOn(EmulatedGpu()).call
product = actop.activation(lambda x, weight: x * weight)


def window(rng, shape, dtype, offset):
    """Small integers, `offset` elements past a 64-byte boundary, with room on either side."""
    room = np.zeros(math.prod(shape) + 128, dtype)
    start = 32 + -(room.ctypes.data // room.itemsize) % 32 + offset
    array = room[start : start + math.prod(shape)].reshape(shape)
    array[...] = rng.integers(-3, 4, shape)
    return array


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_each_element_is_written_once(dtype, rng):
    shapes = [(1,), (7,), (256,), (1021,), (1026,), (3, 5), (5, 300)]
    for shape, offset, out_offset in itertools.product(shapes, (0, 1), (0, 3, 4)):
        x, weight = window(rng, shape, dtype, offset), window(rng, shape, np.float32, 0)
        out = window(rng, shape, np.float32, out_offset)
        columns = slice(1, None) if len(shape) > 1 else slice(None)
        expected = out.base.copy()
        np.ndarray(shape, np.float32, expected, out.ctypes.data - out.base.ctypes.data)[
            ..., columns
        ] += (x * weight)[..., columns]
        emulate(product, "forward", [x[..., columns], weight[..., columns]], out=out[..., columns])
        assert np.array_equal(out.base, expected)


@pytest.mark.parametrize(
    ("shape", "small"),
    [
        ((5000,), (1,)),
        ((700, 3), (3,)),
        ((40, 131), (131,)),
        ((50, 9), (50, 1)),
        ((9, 4, 701), (4, 1)),
    ],
)
def test_each_term_is_summed_once(shape, small, rng):
    dy, x = (window(rng, shape, np.float32, offset) for offset in (0, 1))
    weight = window(rng, small, np.float32, 0)
    out = np.ones_like(x), np.ones_like(weight)
    dx, dweight = emulate(product, "backward", [dy, x, weight], out=out)
    padded = (1,) * (len(shape) - len(small)) + small
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    assert np.array_equal(dx, dy * weight + 1)
    assert np.array_equal(dweight, (dy * x).sum(axes).reshape(small) + 1)


@pytest.mark.parametrize(
    ("shape", "axis"), [((99, 10), 1), ((40, 401), 1), ((3, 4096), 1), ((400, 37), 0)], ids=str
)
def test_teams_share_their_rows(shape, axis, rng):
    dy, x = rng.standard_normal((2, *shape), np.float32)
    found = emulate(actop.softmax, "forward", [x], axis=axis)
    np.testing.assert_allclose(found, scipy.special.softmax(x.astype(float), axis), rtol=1e-5)
    weight = np.ones([n if place == axis else 1 for place, n in enumerate(shape)], np.float32)
    x[1, 1] = 1e30  # whose square overflows, so that its row is taken again
    dweight = emulate(actop.rms_norm, "backward", [dy, x, weight], axis=axis, eps=0.0)[1]
    normed = x / np.sqrt((x.astype(float) ** 2).mean(axis, keepdims=True))
    np.testing.assert_allclose(dweight, (dy * normed).sum(1 - axis, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_long_rows_of_odd_length_have_the_same_bits_at_any_address(dtype, rng):
    x, found = window(rng, (64, 16387), dtype, 0), []
    x[:, [0, -1]] = 9  # so that a lost end would show
    for offset in (0, 1):
        (same := window(rng, x.shape, dtype, offset))[...] = x
        found.append(emulate(actop.softmax, "forward", [same]))
    assert np.array_equal(*found)
    expected = scipy.special.softmax(x.astype(float), 1)
    np.testing.assert_allclose(found[0], expected, rtol=4 * np.finfo(dtype).eps, atol=1e-7)
