"""Products in float64, and the bound that a sum must keep."""

import ml_dtypes
import numpy as np

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
SHAPES = [
    ((37, 19), (19, 70)),
    ((19,), (19, 5)),
    ((4, 19), (19,)),
    ((19,), (19,)),
    ((1, 1), (1, 1)),
    ((6, 1), (1, 9)),
    ((2, 3, 5, 7), (7, 4)),
    ((5, 7), (3, 7, 4)),
    ((7,), (2, 3, 7, 4)),
    ((2, 3, 5, 7), (7,)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((2, 3, 5, 7), (2, 3, 7, 20)),
    ((0, 7), (7, 4)),
    ((5, 0), (0, 4)),
    ((2, 5, 7), (7, 0)),
    ((0, 5, 7), (0, 7, 4)),
]


def draw(rng, dtype, *shapes):
    is_complex = np.dtype(dtype).kind == "c"
    parts = (rng.standard_normal((2, *shape)) for shape in shapes)
    return [np.array(p[0] + 1j * p[1] if is_complex else p[0]).astype(dtype) for p in parts]


def wide(array):
    return np.asarray(array).astype(complex if array.dtype.kind == "c" else float)


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_product(actual, a, b, then=lambda z: z, roundings=4):
    """`then` finishes the sums, and has a slope of about 1 at most."""
    z = wide(a) @ wide(b)
    expected, summed_in = then(z), min(eps(actual.dtype), eps(np.float32))
    assert actual.shape == expected.shape
    bound = (a.shape[-1] + 2) * summed_in * (abs(wide(a)) @ abs(wide(b)))
    bound += roundings * eps(actual.dtype) * (abs(expected) + abs(z) + 1)
    assert (abs(wide(actual) - expected) <= bound).all()


def silu(z):
    return z / (1 + np.exp(-z))
