"""As much of CuPy as a GPU entry uses, on host memory, so that its logic runs without a GPU."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np

allocations = {}  # by address


def _bytes_at(address, size):
    inside = (start <= address <= start + len(a) - size for start, a in allocations.items())
    assert any(inside), "outside the allocation"
    return (ctypes.c_char * size).from_address(address)


class _Array(np.ndarray):
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data, device_id=0))


class ndarray:
    """It has no instances, so the CPU's kernels take the arrays that it makes."""

    def __new__(cls, shape, dtype, pointer):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return _Array(shape, dtype, _bytes_at(pointer.ptr, size))


class _Context(nullcontext):
    ptr, mem_info = 0, (2**30, 2**30)
    attributes = {"SingleToDoublePrecisionPerfRatio": 2, "MultiProcessorCount": 100}  # noqa: RUF012

    def __init__(self, *_, **__):
        super().__init__()

    def synchronize(self, *_):
        return self

    record = wait_event = synchronize


class _Pinned(np.ndarray):
    ptr = property(lambda self: self.ctypes.data)


def _malloc(size):
    memory = np.full(size, 0xFF, "u1")  # NaN, in every dtype
    allocations[memory.ctypes.data] = memory
    return memory.ctypes.data


def _matrices(address, dtype, lead, step, count, rows, columns, is_transposed=False):
    """By columns, as cuBLAS reads them."""
    assert lead >= (columns if is_transposed else rows)
    size, steps = np.dtype(dtype).itemsize, (lead, 1) if is_transposed else (1, lead)
    reach = (count - 1) * step + (rows - 1) * steps[0] + (columns - 1) * steps[1] + 1
    strides = [size * each for each in (step, *steps)]
    return np.ndarray((count, rows, columns), dtype, _bytes_at(address, reach * size), 0, strides)


def _gemm(_, turn_a, turn_b, m, n, k, alpha, *rest):
    a, b, beta, c, count = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]
    a, b = _matrices(*a, count, m, k, turn_a), _matrices(*b, count, k, n, turn_b)
    c = _matrices(*c, count, m, n)
    alpha, beta = (np.frombuffer(ctypes.string_at(at, c.itemsize), c.dtype) for at in (alpha, beta))
    c[...] = alpha * (a.astype(c.dtype) @ b.astype(c.dtype)) + (beta * c if beta else 0)


cuda = SimpleNamespace(
    Device=_Context,
    Stream=_Context,
    Event=_Context,
    using_allocator=_Context,
    MemoryPool=lambda: SimpleNamespace(malloc=None, free_all_blocks=int),
    UnownedMemory=lambda address, *_: address,
    MemoryPointer=lambda address, offset: SimpleNamespace(ptr=address + offset),
    PinnedMemory=lambda size: np.empty(size, "u1"),
    PinnedMemoryPointer=lambda memory, _: memory.view(_Pinned),
    runtime=SimpleNamespace(
        CUDA_R_16F="f2",
        CUDA_R_16BF=ml_dtypes.bfloat16,
        CUDA_R_32F="f4",
        CUDA_R_64F="f8",
        CUDA_C_32F="c8",
        CUDA_C_64F="c16",
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {"status": 2}),
        is_hip=False,
        getDeviceCount=lambda: 1,
        malloc=_malloc,
        free=allocations.pop,
        memcpyAsync=lambda to, source, size, *_: ctypes.memmove(to, source, size),
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    ),
    cublas=SimpleNamespace(
        create=int,
        setMathMode=max,
        gemmStridedBatchedEx=_gemm,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_GEMM_DEFAULT=-1,
    ),
)
