"""Every private interface of torch that actop uses. The public ones cost microseconds a call."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from actop.functor.views import UNKNOWN
from actop.launch.native.arrays import StorageOffsets, Watcher

_C: Any = torch._C

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

bump_versions: Callable[[tuple[torch.Tensor, ...]], None] = _C._increment_version
is_func_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_legacy_batch: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
is_autocasting_except_on_mps: Callable[[], bool] = _C._is_any_autocast_enabled
_forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")

_in_profiler = partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled")
unseen: Callable[[], AbstractContextManager[object]] = _C.DisableTorchFunction


def _is_autocasting_anywhere() -> bool:
    return is_autocasting_except_on_mps() or torch.is_autocast_enabled("mps")


# Asking about MPS takes longer than asking about all the others, so only a Mac's torch is asked.
is_autocasting: Callable[[], bool] = (
    _is_autocasting_anywhere if torch.backends.mps.is_built() else is_autocasting_except_on_mps
)


def has_function_mode() -> bool:
    """Other than that of a default device, of which torch keeps only one on the stack."""
    count = _C._len_torch_function_stack()
    is_other = count > 1 or (count == 1 and type(_C._get_function_stack_at(0)) is not DeviceContext)
    return is_other and _C._is_torch_function_mode_enabled()


# The ways in which torch can watch a call, for the short path to ask about.
WATCHERS = (
    Watcher(_C._len_torch_dispatch_stack, None, 0),
    Watcher(_C._len_torch_function_stack, None, 0, has_function_mode),
    Watcher(_C._is_tracing, None, False),
    Watcher(_C._are_functorch_transforms_active, None, False),
    Watcher(vars(forward_ad), "_current_level", -1),
    Watcher(vars(torch.autograd.profiler), "_is_profiler_enabled", False),
)


def has_observer() -> bool:
    """Whether a call must take the path that tools and profilers see."""
    has_mode = _C._len_torch_function_stack() and has_function_mode()
    return bool(
        has_mode or _in_profiler() or _C._is_tracing() or _C._are_functorch_transforms_active()
    )


def in_profile(name: str) -> AbstractContextManager[object]:
    return _C._profiler._RecordFunctionFast(f"actop::{name}") if _in_profiler() else nullcontext()


def on_behalf_of(operator: object) -> AbstractContextManager[object]:
    """Inductor names a fused kernel after the operators that its work came from."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracing.set_original_aten_op(operator) if tracing else nullcontext()


def is_compiling(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether torch.compile is running a graph on stand-ins for these."""
    return TracingContext.try_get() is not None and any(map(is_fake, tensors))


def is_functionalizing() -> bool:
    levels = _C._functorch.get_interpreter_stack() or ()
    return any(level.key() == _C._functorch.TransformType.Functionalize for level in levels)


def has_unknown_sizes(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a size depends on data, so that not even a guard can compare it."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols([tensor.shape for tensor in tensors])


def plain_shape(value: Any) -> tuple[int, ...]:
    """A tensor's shape as it is in this call, read without a guard and unseen by a tracer."""
    if not isinstance(value, torch.Tensor):
        return ()
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        with unseen():
            hints = [n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape]
            return tuple(UNKNOWN if hint is None else int(hint) for hint in hints)
    finally:
        _C._set_tracing_state(state)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's subclass has rules of its own for each operator, as a DTensor's has."""
    while is_func_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return _has_own_dispatch(tensor) and not isinstance(tensor, FakeTensor | FunctionalTensor)


def is_traced(values: Sequence[Any]) -> bool:
    """Whether something must see the call as an operator, or the tensors have no data."""
    if _C._len_torch_dispatch_stack() or _C._is_tracing():
        return True
    return any(isinstance(v, torch.Tensor) and (v.is_meta or _has_own_dispatch(v)) for v in values)


def is_transformed(tensors: Sequence[torch.Tensor]) -> bool:
    return _C._are_functorch_transforms_active() or any(map(is_func_wrapper, tensors))


def has_tangents() -> bool:
    return _forward_ad_level() >= 0


@contextmanager
def with_known_tangents(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """A compiled graph enters a dual level without telling `forward_ad`, so this looks for one."""
    # An export would record the search, and in inference mode it fails one of torch's assertions.
    is_settled = (
        has_tangents() or torch.compiler.is_exporting() or torch.is_inference_mode_enabled()
    )
    if is_settled or all(torch._unpack_dual(each, 0).tangent is None for each in tensors):
        yield
        return
    vars(forward_ad)["_current_level"] = 0
    try:
        yield
    finally:
        vars(forward_ad)["_current_level"] = -1


def is_watched(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether torch must see a call on these tensors, for another reason than autograd."""
    return is_traced(tensors) or is_transformed(tensors) or has_tangents() or has_function_mode()


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on a tensor's device, if any."""
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def dlpack_table() -> object:
    try:
        return torch.Tensor.__dlpack_c_exchange_api__
    except AttributeError:
        raise RuntimeError(f"actop needs torch 2.11 or later, not {torch.__version__}") from None


def stream_getter(device: int) -> Callable[[], int]:
    return partial(_C._cuda_getCurrentRawStream, device)


def quick_empty(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """`empty_strided(shape, strides, dtype)` past the dispatcher. It uses the current GPU."""
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        return None
    return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")


def known_lengths(jagged: Any) -> dict[str, Any]:
    """A jagged tensor's shortest and longest length, or None where it has not been told them."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


def saved_attention() -> list[torch.Tensor] | None:
    """Within a node's hook, the q, k and v that it has saved, if it is a fused attention's."""
    node = _C._current_autograd_node()
    if not hasattr(type(node), "_saved_query"):
        return None
    return [node._saved_query, node._saved_key, node._saved_value]


def has_saved_tensor_hooks() -> bool:
    """Whether what autograd saves goes through hooks, as in a checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def _has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a subclass intercepts operators, as fake and distributed tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a stand-in: a meta, fake or lazy tensor, or a wrapper such as a DTensor."""
    if tensor.is_meta or is_func_wrapper(tensor) or is_lazy_zero(tensor):
        return False
    if not _has_own_dispatch(tensor):
        return _C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr() or not tensor.numel())
    except RuntimeError:  # as a wrapper's storage does
        return False


def is_jit_tracing() -> bool:
    return _C._is_tracing()


def storage_offsets() -> StorageOffsets:
    """Finds where torch keeps a tensor's storage, by looking for the known values of a sample.

    DLPack tells nothing of the storage, and asking through Python would double a small call.
    """

    def offset(address: int, value: int) -> int:
        for candidate in range(0, 64, ctypes.sizeof(ctypes.c_size_t)):
            if ctypes.c_size_t.from_address(address + candidate).value == value:
                return candidate
        raise RuntimeError(f"actop cannot find a tensor's storage in torch {torch.__version__}")

    # The first call may come from inside any mode or transform.
    with _C._DisableTorchDispatch(), _C._DisableFuncTorch(), _C.DisableTorchFunction():
        sample = torch.frombuffer(bytearray(12345), dtype=torch.uint8)
        storage = sample.untyped_storage()
    return StorageOffsets(
        in_object=offset(id(sample), sample._cdata),
        in_tensor=offset(sample._cdata, storage._cdata),
        to_start=offset(storage._cdata, storage.data_ptr()),
        to_size=offset(storage._cdata, storage.nbytes()),
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def legacy_level(batch: torch.Tensor) -> tuple[int, int]:
    """(level, size) of a batch that `is_grads_batched` made. At any other level it is empty."""
    sizes = ((level, len(torch._remove_batch_dim(batch, level, 0, 0))) for level in range(1, 64))
    return next((level, size) for level, size in sizes if size)


def legacy_entries(value: Any, level: int, size: int) -> Sequence[Any]:
    is_tensor = isinstance(value, torch.Tensor)
    return torch._remove_batch_dim(value, level, size, 0).unbind() if is_tensor else [value] * size


def legacy_batch(stacked: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(stacked, 0, level)
