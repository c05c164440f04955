"""Every private interface of torch that actop uses. The public ones cost microseconds a call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
is_jit_tracing: Callable[[], bool] = _C._is_tracing
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
bump_versions: Callable[[tuple[torch.Tensor, ...]], None] = _C._increment_version
is_func_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_legacy_batch: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor

PLAIN_MODES = (
    (in_func_transform, False),
    (dispatch_modes, 0),
    (is_jit_tracing, False),
    (forward_ad_level, -1),
)
"""Questions, each with the answer that means nothing is watching or transforming tensors."""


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


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a subclass intercepts operators, as fake and distributed tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
