"""A call as torch's own operators alone, for a graph that outlives actop or is matched by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays.op import as_returned
from actop.functor.functor import Variant
from actop.interop.torch import names, onnx, private, tools
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.slopes import with_slopes
from actop.interop.torch.spelling import spell
from actop.ops.formula.base import FormulaOp
from actop.ops.formula.bound import Bound


def has_name(bound: FormulaOp, inputs: Sequence[Any]) -> bool:
    """Whether torch has this very operator, for these arguments."""
    are_numbers = not any(isinstance(value, Tensor) for value in bound.parameters)
    return (
        are_numbers
        and not bound.types.unrounded
        and isinstance(inputs[0], Tensor)
        and _is_usable(bound.variant, inputs[0])
    )


def _is_usable(variant: Variant | None, x: Tensor) -> bool:
    if not (variant and names.has_name(variant)):
        return False
    return not tools.is_distributed(x) or names.has_sharded_backward(variant.functor.name)


def is_recorded_by_name(bound: FormulaOp, inputs: Sequence[Any]) -> bool:
    return has_name(bound, inputs) and (
        not tools.is_exporting_to_onnx()
        or onnx.has_name(bound.variant, may_be_rough=bound.promoted(TORCH, inputs) != "float64")
    )


def by_name(bound: FormulaOp, inputs: Sequence[Any]) -> Tensor:
    assert bound.variant
    x, *rest = inputs
    with private.unseen():
        dtype = x.dtype if tools.is_unusual(x) else DTYPES[bound.promoted(TORCH, inputs)]
        is_converted = x.dtype is not dtype
    x = x.to(dtype) if is_converted else x
    y = names.call(bound.variant, (x, *rest), bound.parameters)
    # Autocast widens some of torch's own, but none of actop's.
    return y.to(dtype) if private.is_autocasting() and y.dtype is not dtype else y


def call(bound: Bound, inputs: Sequence[Any]) -> Any:
    routine = bound.routine
    if is_recorded_by_name(bound, inputs):
        return by_name(bound, inputs)
    TORCH.check_dtypes(bound.names, inputs)
    if tools.is_exporting_to_onnx():
        return onnx.call(bound, inputs)
    floats = [i for i, v in enumerate(inputs) if isinstance(v, Tensor) and v.is_floating_point()]
    outputs = with_slopes(routine.program.outputs, floats) if _may_be_differentiated() else ()
    return as_returned(spell(bound, inputs, outputs, by_name=True))


def _may_be_differentiated() -> bool:
    """Forward mode ignores `no_grad`, and `jit.trace` compares its graph with one made under it."""
    return torch.is_grad_enabled() or private.has_tangents() or private.is_jit_tracing()
