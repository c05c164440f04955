"""Tensors as plain memory, below autograd and tracing."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actop.arrays.library import COMPLEX, Array, Library, Result, unsupported
from actop.arrays.numpy_library import as_number, numpy_dtype
from actop.codegen.storage import NUMBER, STORED
from actop.functor.signature import SYMBOLIC_FLOATS
from actop.interop.torch import private
from actop.interop.torch.tools import has_kernels
from actop.kernels.cpu import Cpu
from actop.kernels.cuda import Cuda
from actop.launch.cpu import pools
from actop.launch.cpu.team import TORCHS_POOL
from actop.launch.layout import Layout
from actop.launch.native.allocate import tensor_like
from actop.launch.native.arrays import TorchFunctions, register_tensors
from actop.launch.plan import Allocator, Backend
from actop.ops.formula.bound import Bound
from actop.ops.formula.routine import Routine

DTYPES = {name: getattr(torch, name) for name in (*STORED, *COMPLEX)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HUGE_RESULT = 2**24  # bytes; malloc recycles smaller blocks, so their pages are already mapped
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def _check(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not sparse, nested or mkldnn")
    if not has_kernels(tensor):
        device = f"{tensor.device} of ROCm" if tensor.is_cuda else tensor.device
        raise TypeError(f"{name} must be on the CPU or an NVIDIA GPU, not on {device}")
    if tensor.dtype not in _NAMES:
        raise unsupported(name, tensor.dtype)
    if private.has_own_memory(tensor):
        _check_memory(name, tensor)


def _check_memory(name: str, tensor: Tensor) -> None:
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


def promote(routine: Routine, values: Sequence[Any], batch_axes: int = 0) -> str:
    """The dtype of a routine's results. The tensors have so many axes that vmap put in front."""
    return routine.types.dtype or TORCH.promote(values[routine.leading :], batch_axes)


def keeping(dtype: str, bound: Bound, tensors: Sequence[Tensor]) -> Bound:
    """Adapts a call to tensors that stand in for inputs which promoted to `dtype`."""
    return bound if promote(bound.routine, tensors) == dtype else bound.with_types(dtype=dtype)


def with_tensors(bound: Bound, values: Sequence[Any]) -> tuple[Bound, tuple[Tensor, ...]]:
    """Turns a call's numbers into tensors, for the parts of torch that take nothing else."""
    values = list(map(TORCH.admit, bound.routine.names, values))
    dtype, device = promote(bound.routine, values), next(filter(TORCH.owns, values)).device
    # Only the result is rounded to a half, never an operand on its way in.
    ones = partial(torch.ones, (), dtype=DTYPES[bound.routine.precision(dtype).name], device=device)
    tensors = tuple(
        value if isinstance(value, Tensor) else ones() * _plain(value) for value in values
    )
    return keeping(dtype, bound, tensors), tensors


def _plain(number: Any) -> Any:
    return number if isinstance(number, torch.SymFloat) else float(number)


def empty_result(result: Result, prototype: Tensor, **options: Any) -> Tensor:
    if result.follows_prototype:
        return torch.empty_like(prototype, dtype=DTYPES[result.dtype], **options)
    if result.order:
        layout = Layout.dense(result.dtype, result.shape, result.order)
        strides = [stride // layout.itemsize for stride in layout.strides]
        return prototype.new_empty_strided(result.shape, strides, dtype=DTYPES[result.dtype])
    return prototype.new_empty(result.shape, dtype=DTYPES[result.dtype], **options)


def _on_huge_pages(allocate: Allocator, like: Tensor) -> Tensor:
    """Faulting in small pages takes longer than the kernel. NumPy asks for huge ones itself."""
    result: Tensor = allocate(like)
    start = result.data_ptr() + mmap.PAGESIZE & -mmap.PAGESIZE
    length = result.nbytes - 2 * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return result


class _Torch(Library):
    name, namespace, is_torch = "tensor", torch, True
    before_writing = staticmethod(private.bump_versions)

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def admit(self, name: str, value: Any) -> Array:
        if not isinstance(value, Tensor):
            return value if isinstance(value, torch.SymFloat) else as_number(name, value)
        _check(name, value)
        if private.is_lazy_zero(value):
            return value.clone()
        return self.stage(value)

    def dtype(self, value: Array) -> str:
        return _NAMES.get(value.dtype, "unsupported") if isinstance(value, Tensor) else NUMBER

    def promote(self, values: Sequence[Array], batch_axes: int = 0) -> str:
        """torch's rule: floats with axes decide, or else those without, or else the default.

        An exported graph would keep a call to `torch.promote_types`.
        """
        tensors = [value for value in values if isinstance(value, Tensor)]
        floats = [t for t in tensors if t.dtype.is_floating_point or t.dtype.is_complex]
        dtypes = {t.dtype for t in floats if t.ndim > batch_axes} or {t.dtype for t in floats}
        if len(dtypes) < 2:
            return _NAMES[dtypes.pop() if dtypes else torch.get_default_dtype()]
        is_double = not dtypes.isdisjoint((torch.float64, torch.complex128))
        if any(dtype.is_complex for dtype in dtypes):
            return "complex128" if is_double else "complex64"
        return "float64" if is_double else "float32"

    def layout(self, array: Array) -> Layout:
        itemsize = array.itemsize
        strides = tuple([stride * itemsize for stride in array.stride()])
        return Layout(_NAMES[array.dtype], tuple(array.shape), strides)

    def location(self, array: Array) -> tuple[int, int]:
        return array.data_ptr(), array.get_device()

    def device(self, array: Array) -> int:
        return array.get_device()

    def viewer(self, layout: Layout, offset: int) -> Callable[[Array], Array]:
        shape, strides = layout.shape, [stride // layout.itemsize for stride in layout.strides]
        if not (ahead := offset // layout.itemsize):
            return lambda tensor: tensor.as_strided(shape, strides)
        return lambda tensor: tensor.as_strided(shape, strides, tensor.storage_offset() + ahead)

    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        layout = Layout.dense(result.dtype, result.shape, result.order)
        dtype = DTYPES[result.dtype]
        is_like = result.follows_prototype and prototype.is_contiguous()
        if result.follows_prototype and not is_like:  # torch has its own rule for the strides
            layout = self.layout(empty_result(result, prototype, device="meta"))
        allocate: Allocator = partial(empty_result, result)
        is_plain = type(prototype) in private.PLAIN_TYPES and layout.size > 0
        if is_plain and (make := private.quick_empty(prototype.device)):
            strides = tuple(stride // layout.itemsize for stride in layout.strides)
            allocate = (
                tensor_like.bind((make, dtype))
                if is_like
                else lambda _: make(layout.shape, strides, dtype)
            )
        if _HAS_HUGE_PAGES and prototype.is_cpu and layout.size * layout.itemsize >= _HUGE_RESULT:
            allocate = partial(_on_huge_pages, allocate)
        return layout, allocate

    def backend(self, arrays: Sequence[Array]) -> Backend:
        if arrays[0].is_cuda:
            return Cuda(arrays[0].get_device(), private.stream_getter(arrays[0].get_device()))
        pools.find()
        return Cpu(torch.get_num_threads, TORCHS_POOL)

    def extremes(self, array: Array) -> tuple[Any, Any]:
        if array.is_meta:  # which has no values
            return 0, 0
        # torch cannot compare unsigned integers of more than a byte.
        is_comparable = array.dtype.is_signed or array.itemsize == 1
        return super().extremes(array if is_comparable else array.double())

    def autocast(self, array: Array) -> str | None:
        is_due = private.is_autocasting() and isinstance(array, Tensor)
        return _NAMES.get(private.autocast_dtype(array)) if is_due else None

    def wants_gradient(self, values: Sequence[Array]) -> bool:
        return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)

    def versions(self, values: Sequence[Array]) -> list[int]:
        return [
            private.version(v) for v in values if isinstance(v, Tensor) and not v.is_inference()
        ]

    def check_for_numpy(self, title: str, inputs: Sequence[Array], out: Any) -> None:
        tensors = [value for value in (*inputs, out) if isinstance(value, Tensor)]
        if self.wants_gradient(tensors) or private.is_watched(tensors):
            raise ValueError(
                f"{title}: devices is forward only, and a tensor requires grad or is being "
                "transformed; detach it, or use torch.no_grad()"
            )
        if out is not None and (out.is_conj() or out.is_neg()):
            raise ValueError(f"{title}: with devices, out must not be a conjugated view")

    def as_numpy(self, value: Array) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
        return value.numpy(force=True)

    def check_writable(self, name: str, out: Array) -> None:
        _check(name, out)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise InferenceTensorError(
                f"{name} is an inference tensor, which cannot be written outside inference mode"
            )

    def stage(self, out: Array) -> Array:
        return out.resolve_neg().resolve_conj() if out.is_neg() or out.is_conj() else out

    def deliver(self, out: Array, written: Array) -> Array:
        return out if out is written else out.copy_(written)


def _open_short_path() -> None:
    functions = TorchFunctions(
        modes=private.WATCHERS,
        grad_enabled=torch.is_grad_enabled,
        inference_enabled=torch.is_inference_mode_enabled,
        default_dtype=torch.get_default_dtype,
        is_negated=Tensor.is_neg,
        is_inference=Tensor.is_inference,
        is_autocasting=private.is_autocasting_except_on_mps,
        autocast_dtype=private.autocast_dtype,
    )
    register_tensors(
        private.PLAIN_TYPES, private.dlpack_table(), private.storage_offsets(), functions
    )


TORCH = _Torch()
SYMBOLIC_FLOATS.add(torch.SymFloat)
_open_short_path()
