"""Tensors as plain memory. Autograd and tracing are in `actop.interop`."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from actop.arrays import torch_private
from actop.arrays.kind import CPU, Allocator, Array, Kind, Result, View, unsupported
from actop.arrays.method import Method
from actop.arrays.numpy_kind import as_float
from actop.launch.backend import Backend, Queue
from actop.launch.cpu.backend import cpu
from actop.launch.cuda.backend import cuda
from actop.launch.layout import Layout
from actop.launch.native.allocate import tensor_like
from actop.launch.native.arrays import register_tensors

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_HUGE_RESULT = 2**24  # bytes; malloc recycles smaller blocks, so their pages are already mapped
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def _check(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not sparse, nested or mkldnn")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise TypeError(f"{name} must be on the CPU or a CUDA GPU, not on {tensor.device}")
    dtype = tensor.dtype
    if dtype not in _NAMES and (dtype.is_floating_point or dtype.is_complex or tensor.is_quantized):
        raise unsupported(name, dtype)
    # Under jit.trace, sizes are traced values. The operator that it records checks again.
    if not torch_private.is_jit_tracing() and torch_private.has_own_memory(tensor):
        _check_memory(name, tensor)


def _check_memory(name: str, tensor: torch.Tensor) -> None:
    if not tensor.numel():
        return
    reach = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
    needed = (int(tensor.storage_offset()) + reach + 1) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage has been freed or resized to {held}"
        )


class InferenceTensorError(ValueError, RuntimeError):
    """A bad call is a ValueError here, and this one is a RuntimeError in torch."""


def promote(method: Method, values: Sequence[Any], batch_axes: int = 0) -> str:
    """torch's rule: floats with axes decide, or else those without, or else the default."""
    tensors = [value for value in values[method.leading :] if isinstance(value, torch.Tensor)]
    floats = [tensor for tensor in tensors if tensor.dtype in _NAMES]
    deciding = [t.dtype for t in floats if t.ndim > batch_axes] or [t.dtype for t in floats]
    dtype = reduce(torch.promote_types, deciding) if deciding else torch.get_default_dtype()
    return method.types.dtype or _NAMES[dtype]


def keeping(dtype: str, method: Method, tensors: Sequence[torch.Tensor]) -> Method:
    """`method` for tensors that stand in for inputs which promoted to `dtype`."""
    return method if promote(method, tensors) == dtype else method.with_types(dtype=dtype)


def _on_huge_pages(allocate: Allocator, like: torch.Tensor) -> torch.Tensor:
    """Faulting in small pages takes longer than the kernel. NumPy asks for huge ones itself."""
    result: torch.Tensor = allocate(like)
    start = result.data_ptr() + mmap.PAGESIZE & -mmap.PAGESIZE
    length = result.nbytes - 2 * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return result


def _like_the_first(allocate: Allocator, make: Callable[..., torch.Tensor]) -> Allocator:
    """`allocate` chooses the strides once, and the quicker `make` repeats them."""
    geometry: tuple[object, ...] = ()

    def again(like: torch.Tensor) -> torch.Tensor:
        nonlocal geometry
        if geometry:
            return make(*geometry)
        first: torch.Tensor = allocate(like)
        geometry = tuple(first.shape), first.stride(), first.dtype
        return first

    return again


class TorchKind(Kind):
    name = "tensor"
    reads_natively = True
    mark_written = staticmethod(torch_private.bump_versions)

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def admit(self, method: Method, values: Sequence[Any]) -> tuple[tuple[Array, ...], str]:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        for name, value in zip(method.names, values, strict=True):
            if isinstance(value, torch.Tensor):
                _check(name, value)
        dtype = promote(method, values)
        # Only the result is rounded to a half, never an operand on its way in.
        working_dtype = DTYPES[method.precision(dtype).name]

        def convert(name: str, value: Any) -> torch.Tensor:
            if not isinstance(value, torch.Tensor):
                number, device = as_float(name, value), tensors[0].device
                return torch.full((), number, dtype=working_dtype, device=device)
            if value.dtype not in _NAMES:  # a half holds every value of a single byte
                return value.to(DTYPES[dtype] if value.itemsize == 1 else working_dtype)
            if torch_private.is_lazy_zero(value):
                return value.clone()
            return value.resolve_neg() if value.is_neg() else value

        return tuple(map(convert, method.names, values)), dtype

    def layout(self, array: Array) -> Layout:
        itemsize = array.itemsize
        strides = tuple([stride * itemsize for stride in array.stride()])
        return Layout(_NAMES.get(array.dtype) or str(array.dtype), tuple(array.shape), strides)

    def view(self, array: Array) -> View:
        if array.is_meta:
            raise ValueError("a meta tensor cannot be mixed with tensors that hold data")
        return View(array.data_ptr(), self.layout(array), array.get_device())

    def allocator(self, result: Result, prototype: Array) -> Allocator:
        dense = Layout.dense(result.dtype, result.shape)
        is_plain = type(prototype) in PLAIN_TYPES and dense.size > 0
        make = torch_private.quick_empty(prototype.device) if is_plain else None
        allocate = self.plain_allocator(result, prototype)
        if make and result.follows_prototype and prototype.is_contiguous():
            allocate = tensor_like.bind((make, DTYPES[result.dtype]))  # serves other sizes too
        elif make:
            allocate = _like_the_first(allocate, make)
        is_huge = prototype.is_cpu and dense.size * dense.itemsize >= _HUGE_RESULT
        return partial(_on_huge_pages, allocate) if is_huge and _HAS_HUGE_PAGES else allocate

    def plain_allocator(self, result: Result, prototype: Array) -> Allocator:
        dtype = DTYPES[result.dtype]
        if not result.follows_prototype:
            return lambda like: like.new_empty(result.shape, dtype=dtype)
        return (
            torch.empty_like if prototype.dtype is dtype else partial(torch.empty_like, dtype=dtype)
        )

    def copy(self, array: Array) -> Array:
        return array.detach().clone()

    def backend(self, device: int) -> Backend:
        return cpu if device == CPU else cuda(device)

    def queue(self, arrays: Sequence[Array]) -> Queue:
        # torch shares its OpenMP pool with numba, and two team sizes would thrash it.
        device = arrays[0].get_device()
        return torch.get_num_threads if device == CPU else torch_private.stream_getter(device)

    def check_out(self, name: str, out: Array) -> None:
        _check(name, out)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise InferenceTensorError(
                f"{name} is an inference tensor, which cannot be written outside inference mode"
            )

    def stage(self, out: Array) -> Array:
        if torch_private.lacks_memory(out):
            raise TypeError(
                f"out must have memory of its own, which this {type(out).__name__} lacks"
            )
        return out.resolve_neg()

    def deliver(self, out: Array | None, written: Array) -> Array:
        return written if out is None or out is written else out.copy_(written)


TORCH = TorchKind()
register_tensors(
    PLAIN_TYPES,
    torch_private.dlpack_table(),
    torch_private.storage_offsets(),
    modes=torch_private.PLAIN_MODES,
    grad_enabled=torch.is_grad_enabled,
    inference_enabled=torch.is_inference_mode_enabled,
    is_negated=torch.Tensor.is_neg,
    is_inference=torch.Tensor.is_inference,
)
