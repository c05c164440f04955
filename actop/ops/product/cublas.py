"""Products of CuPy and numba arrays. cuBLAS is called directly, for its alpha and float32 sums."""

import functools
import threading
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from cupy.cuda import cublas, runtime

from actop.arrays.cuda_libraries import CUPY
from actop.arrays.draft import Draft
from actop.arrays.library import HALVES, Array
from actop.launch.layout import Axis, Layout, merged_axes
from actop.launch.planner import Buffer
from actop.ops.product.matrices import leading_dimension, runs_down

_TYPES = {
    "float16": runtime.CUDA_R_16F,
    "bfloat16": runtime.CUDA_R_16BF,
    "float32": runtime.CUDA_R_32F,
    "float64": runtime.CUDA_R_64F,
    "complex64": runtime.CUDA_C_32F,
    "complex128": runtime.CUDA_C_64F,
}
_NO_SUMS_IN_HALVES = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_LARGEST = 2**31 - 1  # cuBLAS counts in ints
_lock = threading.Lock()  # a handle has one stream at a time


@functools.cache
def _handle(ordinal: int) -> int:
    """A cuBLAS handle of actop's own. CuPy's serve one thread each, in the user's modes."""
    handle: int = cublas.create()
    cublas.setMathMode(handle, _NO_SUMS_IN_HALVES)
    return handle


@functools.lru_cache
def _factors(alpha: float, beta: float, dtype: np.dtype[Any]) -> tuple[Any, int]:
    """An array of the two, and its address, which take microseconds to make."""
    factors = np.array([alpha, beta], dtype)
    return factors, factors.ctypes.data


class _Gemm:
    """c = alpha * a @ b + beta * c, for arrays laid out as these are. c is C-ordered."""

    def __init__(self, ordinal: int, a: Layout, b: Layout, c: Layout) -> None:
        given, written = a.dtype, c.dtype
        (m, k), n = a.shape[-2:], b.shape[-1]
        lda, ldb = leading_dimension(a), leading_dimension(b)
        if max(m, n, k, lda, ldb) > _LARGEST:
            raise ValueError(f"cuBLAS takes matrices with at most {_LARGEST} rows and columns")
        self._factor = np.dtype("float32" if written in HALVES else written)
        is_double = written in ("float64", "complex128")
        summing = cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F
        *loops, (count, steps) = _batches(a, b, c)
        self._offsets = [(0, 0, 0)]
        for extent, strides in loops:
            self._offsets = [
                (x + i * strides[0], y + i * strides[1], z + i * strides[2])
                for (x, y, z), i in product(self._offsets, range(extent))
            ]
        # cuBLAS reads by columns, so it is asked for the transpose: b' a'.
        self._head = _handle(ordinal), runs_down(b), runs_down(a), n, m, k
        self._a = _TYPES[given], lda, steps[0] // a.itemsize
        self._b = _TYPES[given], ldb, steps[1] // b.itemsize
        self._c = _TYPES[written], n, steps[2] // c.itemsize
        self._tail = count, summing, cublas.CUBLAS_GEMM_DEFAULT

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float) -> None:
        """Multiplies the matrices at these addresses, on CuPy's current stream."""
        factors, first = _factors(alpha, beta, self._factor)
        with _lock:
            for to_a, to_b, to_c in self._offsets:
                cublas.gemmStridedBatchedEx(
                    *(*self._head, first),
                    *(b + to_b, *self._b),
                    *(a + to_a, *self._a),
                    *(first + factors.itemsize, c + to_c, *self._c, *self._tail),
                )


def gemm(a: Array, b: Array, c: Array, beta: float) -> None:
    """Adds a @ b to beta * c, for CuPy arrays on the current GPU."""
    prepared = _Gemm(c.data.device_id, *map(CUPY.layout, (a, b, c)))
    prepared(a.data.ptr, b.data.ptr, c.data.ptr, 1.0, beta)


def multiplier(draft: Draft, operands: Sequence[Buffer], is_scaled: bool) -> Callable[..., Any]:
    locate, scope = draft.library.location, draft.library.scope(draft.arrays)
    with scope():
        prepared = _Gemm(draft.device, *[operand.layout for operand in operands])
    to_a, to_b, to_z = (operand.offset for operand in operands)

    def multiply(op: Any, a: Array, b: Array, z: Array) -> None:
        alpha = op.parameters[-2] if is_scaled else 1.0
        addresses = locate(a)[0] + to_a, locate(b)[0] + to_b, locate(z)[0] + to_z
        with scope():
            prepared(*addresses, alpha, 0.0)

    return multiply


def _batches(*matrices: Layout) -> list[Axis]:
    """The loops over the batch, longest last, since one call takes one of them."""
    if len(matrices[-1].shape) == 2:
        return [Axis(1, (0, 0, 0))]
    layouts = [Layout(dtype, shape[:-2], strides[:-2]) for dtype, shape, strides in matrices]
    return sorted(merged_axes(layouts[-1].shape, layouts, first_output=2))
