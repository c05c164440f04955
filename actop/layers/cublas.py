"""Layers on CuPy arrays. cuBLAS is called directly, for its alpha, its beta and float32 sums."""

import functools
import numbers
import threading
from collections.abc import Sequence
from itertools import product
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from actop.arrays.cuda_libraries import CUPY
from actop.arrays.library import Array
from actop.arrays.numpy_library import as_number, numpy_dtype
from actop.launch.layout import Axis, Layout, merged_axes
from actop.layers.algebra import HALVES, NumpyLikeAlgebra, leading_dimension, runs_down

_TYPES = {
    "float16": runtime.CUDA_R_16F,
    "bfloat16": runtime.CUDA_R_16BF,
    "float32": runtime.CUDA_R_32F,
    "float64": runtime.CUDA_R_64F,
    "complex64": runtime.CUDA_C_32F,
    "complex128": runtime.CUDA_C_64F,
}
_LARGEST = 2**31 - 1  # cuBLAS counts in ints
_lock = threading.Lock()  # a handle has one stream at a time


@functools.cache
def _handle(ordinal: int) -> int:
    """One of actop's own: CuPy's are for one thread each, and their modes are the user's."""
    handle: int = cublas.create()
    cublas.setMathMode(handle, cublas.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


def gemm(a: Array, b: Array, c: Array, alpha: Any = 1.0, beta: float = 0.0) -> None:
    """c = alpha * a @ b + beta * c, on the current stream of the current GPU. c is C-ordered."""
    given, written = CUPY_ALGEBRA.dtype(a), CUPY_ALGEBRA.dtype(c)
    (m, k), n = a.shape[-2:], b.shape[-1]
    lda, ldb = leading_dimension(a), leading_dimension(b)
    if max(m, n, k, lda, ldb) > _LARGEST:
        raise ValueError(f"cuBLAS takes matrices with at most {_LARGEST} rows and columns")
    factors = np.array([alpha, beta], "float32" if written in HALVES else written)
    first = factors.ctypes.data
    is_double = factors.real.itemsize == 8
    summing = cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F
    *loops, (count, steps) = _batches(a, b, c)
    step_a, step_b, step_c = (step // m.itemsize for step, m in zip(steps, (a, b, c), strict=True))
    for position in product(*(range(axis.extent) for axis in loops)):
        at_a, at_b, at_c = (
            m.data.ptr + sum(p * axis.strides[i] for p, axis in zip(position, loops, strict=True))
            for i, m in enumerate((a, b, c))
        )
        # cuBLAS reads by columns, so it is asked for the transpose: b' a'.
        with _lock:
            cublas.gemmStridedBatchedEx(
                *(_handle(c.data.device_id), runs_down(b), runs_down(a), n, m, k, first),
                *(at_b, _TYPES[given], ldb, step_b),
                *(at_a, _TYPES[given], lda, step_a),
                *(first + factors.itemsize, at_c, _TYPES[written], n, step_c),
                *(count, summing, cublas.CUBLAS_GEMM_DEFAULT),
            )


def _batches(*arrays: Array) -> list[Axis]:
    """The loops over the batch, longest last, since one call takes one of them."""
    if arrays[-1].ndim == 2:
        return [Axis(1, (0, 0, 0))]
    layouts = [Layout(CUPY_ALGEBRA.dtype(m), m.shape[:-2], m.strides[:-2]) for m in arrays]
    return sorted(merged_axes(layouts[-1].shape, layouts, first_output=2))


class _Cupy(NumpyLikeAlgebra):
    library = CUPY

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

    def convert(self, array: Array, dtype: str) -> Array:
        with cupy.cuda.Device(array.data.device_id):
            array = super().convert(array, dtype)
            return array.copy() if min(array.strides, default=0) < 0 else array

    def multiply(self, a: Array, b: Array, out: Array | None = None, scale: Any = 1.0) -> Array:
        with cupy.cuda.Device(a.data.device_id):
            if out is None:
                batch = a.shape[:-2]
                batch = np.broadcast_shapes(batch, b.shape[:-2]) if b.ndim > 2 else batch
                out = cupy.ndarray((*batch, a.shape[-2], b.shape[-1]), a.dtype)
            if a.size and b.size:
                gemm(a, b, out, scale)
            elif out.size:
                out.data.memset_async(0, out.nbytes)
        return out

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        with cupy.cuda.Device(like.data.device_id):
            return cupy.ndarray(shape, numpy_dtype(dtype))

    def check_writable(self, name: str, out: Array, inputs: Sequence[Array]) -> None:
        pass

    def is_free(self, out: Array, inputs: Sequence[Array]) -> bool:
        arrays = filter(CUPY.owns, inputs)
        return out.flags.c_contiguous and not any(cupy.may_share_memory(out, a) for a in arrays)


CUPY_ALGEBRA = _Cupy()
