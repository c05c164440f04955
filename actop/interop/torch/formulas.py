"""A formula in a form that torch can follow, which depends on who is watching."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from actop.interop.torch import autograd, compiled, nested, ops, portable, private, tools
from actop.interop.torch.call import call
from actop.interop.torch.library import TORCH, with_tensors
from actop.interop.torch.tools import Setting
from actop.ops.formula.bound import Bound


def way_of(bound: Bound, inputs: Sequence[Any]) -> Callable[..., Any]:
    setting, tensors = tools.setting_of(inputs), list(filter(TORCH.owns, inputs))
    if setting is Setting.RECORDED:
        return lambda bound, *inputs: portable.call(bound, inputs)
    if setting is Setting.FOREIGN or any(map(tools.is_unusual, tensors)):
        return _foreign
    if setting is Setting.COMPILED:
        return _compiled
    return _differentiably if private.is_watched(tensors) else autograd.node_of(bound.title)


def _compiled(bound: Bound, *inputs: Any) -> Any:
    return _differentiably(bound.with_types(is_spelled=compiled.is_fused(bound, inputs)), *inputs)


def _foreign(bound: Bound, *inputs: Any) -> Any:
    """Runs a formula on tensors that actop's kernels cannot read."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(t.is_nested for t in tensors) and (y := nested.call(call, bound, inputs)) is not None:
        return y
    if any(map(tools.is_unusual, tensors)):
        with suppress(RuntimeError):  # torch does not take it either
            if portable.has_name(bound, inputs):
                return portable.by_name(bound, inputs)
        TORCH.check_dtypes(bound.names, list(map(TORCH.admit, bound.names, inputs)))  # says why not
    if portable.has_name(bound, inputs):
        return portable.by_name(bound, inputs)
    return _differentiably(bound.with_types(is_spelled=True), *inputs)


def _differentiably(bound: Bound, *inputs: Any) -> Any:
    TORCH.check_dtypes(bound.names, inputs)
    if private.is_transformed(list(filter(TORCH.owns, inputs))):
        bound, tensors = with_tensors(bound, inputs)
        return autograd.transformable(bound, *tensors)
    if private.has_tangents() or TORCH.wants_gradient(inputs):
        return autograd.node_of(bound.title)(bound, *inputs)
    return ops.compute(bound, inputs)
