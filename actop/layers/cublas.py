"""Layers on CuPy arrays. cuBLAS is called directly, for its alpha, its beta and float32 sums."""

import functools
import numbers
import threading
from collections.abc import Callable, Sequence
from itertools import product
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from actop.arrays.cuda_libraries import CUPY
from actop.arrays.library import Array
from actop.arrays.numpy_library import as_number, numpy_dtype
from actop.launch.layout import Axis, Layout, merged_axes
from actop.layers.algebra import (
    HALVES,
    NumpyLikeAlgebra,
    leading_dimension,
    matrix_shape,
    runs_down,
)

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
    """One of actop's own: CuPy's are for one thread each, and their modes are the user's."""
    handle: int = cublas.create()
    cublas.setMathMode(handle, _NO_SUMS_IN_HALVES)
    return handle


class _Gemm:
    """c = alpha * a @ b + beta * c, for arrays laid out as these are. c is C-ordered."""

    def __init__(self, a: Array, b: Array, c: Array) -> None:
        given, written = CUPY_ALGEBRA.dtype(a), CUPY_ALGEBRA.dtype(c)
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
        self._head = _handle(c.data.device_id), runs_down(b), runs_down(a), n, m, k
        self._a = _TYPES[given], lda, steps[0] // a.itemsize
        self._b = _TYPES[given], ldb, steps[1] // b.itemsize
        self._c = _TYPES[written], n, steps[2] // c.itemsize
        self._tail = count, summing, cublas.CUBLAS_GEMM_DEFAULT

    def __call__(self, a: Array, b: Array, c: Array, alpha: Any, beta: float) -> None:
        """CuPy gives the handle the current stream."""
        factors = np.array([alpha, beta], self._factor)
        first = factors.__array_interface__["data"][0]
        with _lock:
            for to_a, to_b, to_c in self._offsets:
                cublas.gemmStridedBatchedEx(
                    *(*self._head, first),
                    *(b.data.ptr + to_b, *self._b),
                    *(a.data.ptr + to_a, *self._a),
                    *(first + factors.itemsize, c.data.ptr + to_c, *self._c, *self._tail),
                )


def gemm(a: Array, b: Array, c: Array, alpha: Any = 1.0, beta: float = 0.0) -> None:
    """On the current GPU."""
    _Gemm(a, b, c)(a, b, c, alpha, beta)


def _batches(*arrays: Array) -> list[Axis]:
    """The loops over the batch, longest last, since one call takes one of them."""
    if arrays[-1].ndim == 2:
        return [Axis(1, (0, 0, 0))]
    layouts = [Layout(CUPY_ALGEBRA.dtype(m), m.shape[:-2], m.strides[:-2]) for m in arrays]
    return sorted(merged_axes(layouts[-1].shape, layouts, first_output=2))


class _Cupy(NumpyLikeAlgebra):
    library, module, plain_types = CUPY, cupy, (cupy.ndarray,)
    describe = attrgetter("__class__", "shape", "dtype", "strides", "data.device_id")

    def admit(self, name: str, value: Any) -> Array:
        if CUPY.owns(value):
            return self._checked(name, value)
        if isinstance(value, numbers.Real | np.bool_):
            return as_number(name, value)
        raise TypeError(
            f"{name} must be a {CUPY.name} like the other inputs, not {type(value).__name__}"
        )

    def device(self, array: Array) -> int:
        return array.data.device_id

    def beside(self, array: Array) -> Any:
        return cupy.cuda.Device(array.data.device_id)

    def convert(self, array: Array, dtype: str) -> Array:
        with self.beside(array):
            array = super().convert(array, dtype)
            return array.copy() if min(array.strides, default=0) < 0 else array

    def multiply(self, a: Array, b: Array, out: Array | None = None, scale: Any = 1.0) -> Array:
        with self.beside(a):
            if out is None:
                out = cupy.ndarray(matrix_shape(a, b), a.dtype)
            if a.size and b.size:
                gemm(a, b, out, scale)
            elif out.size:
                out.data.memset_async(0, out.nbytes)
        return out

    def repeater(self, title: str, a: Array, b: Array) -> Callable[[Array, Array, Any], Any] | None:
        dtype, ordinal = a.dtype, a.data.device_id
        if not (a.size and b.size) or any(self.convert(m, self.dtype(m)) is not m for m in (a, b)):
            return None
        shape = matrix_shape(a, b)
        with cupy.cuda.Device(ordinal):
            c = cupy.ndarray(shape, dtype, a.data)  # for its layout alone
            if b.ndim == 2 and a.flags.c_contiguous:
                a, c = a.reshape(-1, len(b)), c.reshape(-1, shape[-1])
            prepared = _Gemm(a, b, c)

        def multiply(a: Array, b: Array, scale: Any) -> Array:
            if runtime.getDevice() != ordinal:
                with cupy.cuda.Device(ordinal):
                    return multiply(a, b, scale)
            prepared(a, b, c := cupy.ndarray(shape, dtype), scale, 0.0)
            return c

        return multiply

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        with self.beside(like):
            return cupy.ndarray(shape, numpy_dtype(dtype))

    def check_writable(self, name: str, out: Array, inputs: Sequence[Array]) -> None:
        pass

    def is_free(self, out: Array, inputs: Sequence[Array]) -> bool:
        arrays = filter(CUPY.owns, inputs)
        return out.flags.c_contiguous and not any(cupy.may_share_memory(out, a) for a in arrays)


CUPY_ALGEBRA = _Cupy()
