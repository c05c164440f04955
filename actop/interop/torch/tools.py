"""Tells whether actop's kernels can run a call on tensors, and whether anything must see it."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from actop.interop.torch import private


class Setting(Enum):
    PLAIN = "actop's kernels run, directly or as an operator of torch's dispatcher"
    RECORDED = "a tool makes a graph or matches names, and knows only torch's own operators"
    COMPILED = "torch.compile is tracing"
    FOREIGN = "actop has no kernels for one of the tensors"


def setting_of(values: Sequence[Any]) -> Setting:
    if torch.compiler.is_exporting() or private.is_jit_tracing() or private.is_functionalizing():
        return Setting.RECORDED
    with private.unseen():
        tensors = [value for value in values if isinstance(value, Tensor)]
        is_foreign, is_compiled = any(map(_is_foreign, tensors)), private.is_compiling(tensors)
    if not is_compiled and private.has_function_mode():
        return Setting.RECORDED
    return Setting.FOREIGN if is_foreign else Setting.COMPILED if is_compiled else Setting.PLAIN


def is_for_nvidia() -> bool:
    """Whether torch's "cuda" means NVIDIA's GPUs. Its build for ROCm gives AMD's that name."""
    return torch.version.hip is None


def has_kernels(tensor: Tensor) -> bool:
    """Whether actop has kernels for a tensor's device. If so, `is_cuda` means an NVIDIA GPU."""
    return tensor.is_cpu or (tensor.is_cuda and is_for_nvidia()) or tensor.is_meta


def lacks_float64(tensor: Tensor) -> bool:
    """Whether a tensor's device cannot hold float64."""
    return tensor.is_mps


def _is_foreign(tensor: Tensor) -> bool:
    return not has_kernels(tensor) or tensor.is_nested or private.is_wrapper(tensor)


def is_unusual(tensor: Tensor, *, unless_complex: bool = False) -> bool:
    """Whether a tensor is of a kind that only some of torch's own operators take."""
    is_dense = tensor.layout in (torch.strided, torch.jagged)
    return not is_dense or tensor.is_quantized or (tensor.dtype.is_complex and not unless_complex)


def are_wide_integers(arrays: Sequence[Any]) -> bool:
    """Whether these are integers so wide that only their values tell if a sum of them is exact."""
    dtypes = [each.dtype for each in arrays if isinstance(each, Tensor)]
    are_integers = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return are_integers and any(dtype.itemsize > 2 for dtype in dtypes[:2])


def at_least_single(tensor: Tensor) -> Tensor:
    """Widens halves, where torch would round a slope or a running sum to one."""
    return tensor.float() if tensor.itemsize == 2 else tensor


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    is_on = private.is_autocasting()
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_distributed(value: Any) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(value, dtensor)


def wants_torchs_own(x: Any) -> bool:
    """Whether a module must make the very calls that a stock model would."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    if (
        type(x) is Tensor
        and not (private.has_observer() or x.is_nested)
        and (x.is_cpu or (x.is_cuda and is_for_nvidia()))
    ):
        return False
    return isinstance(x, torch.fx.Proxy) or setting_of([x]) in (Setting.RECORDED, Setting.FOREIGN)
