"""A call as torch's own operators alone, for a graph that outlives actop or is matched by name."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays.routine import Bound, Routine, as_returned
from actop.functor import derive
from actop.functor.expression import Value, input_at, rewrite, where
from actop.functor.functions import LARGEST, clip, detach
from actop.functor.functor import Variant
from actop.interop import spelling
from actop.interop.torch import names, onnx, private, tools
from actop.interop.torch.library import DTYPES, check_dtypes, promote
from actop.interop.torch.spelling import is_named, spell

# torch's `where` lets a NaN through from the side that it did not take. The rest it cannot
# differentiate as actop does.
_OTHER_SLOPES = (
    "where",
    "floor_divide",
    "nextafter",
    "ldexp",
    "fold",
    "cbrt",
    "exprel",
    "log_expit",
)


def has_name(bound: Bound, inputs: Sequence[Any]) -> bool:
    """Whether torch has this very operator, for these arguments."""
    are_numbers = not any(isinstance(value, Tensor) for value in bound.parameters)
    is_plain = bound.routine.types.axis is None and not bound.routine.types.unrounded
    return (
        are_numbers
        and is_plain
        and isinstance(inputs[0], Tensor)
        and _is_usable(bound.routine.variant, inputs[0])
    )


def _is_usable(variant: Variant | None, x: Tensor) -> bool:
    if not (variant and names.has_name(variant)):
        return False
    return not tools.is_distributed(x) or names.has_sharded_backward(variant.functor.name)


def by_name(bound: Bound, inputs: Sequence[Any]) -> Tensor:
    assert bound.routine.variant
    x, *rest = inputs
    with private.unseen():
        if not tools.is_unusual(x):
            check_dtypes(bound.routine, inputs)
        dtype = x.dtype if tools.is_unusual(x) else DTYPES[promote(bound.routine, inputs)]
        is_converted = x.dtype is not dtype
    x = x.to(dtype) if is_converted else x
    return names.call(bound.routine.variant, (x, *rest), bound.parameters)


def call(bound: Bound, inputs: Sequence[Any]) -> Any:
    routine = bound.routine
    to_onnx = tools.is_exporting_to_onnx()
    if has_name(bound, inputs) and (not to_onnx or onnx.has_name(routine.variant)):
        return by_name(bound, inputs)
    check_dtypes(routine, inputs)
    if to_onnx:
        return onnx.call(bound, inputs)
    outputs = _with_slopes(routine, inputs) if _may_be_differentiated() else ()
    return as_returned(spell(bound, inputs, outputs, by_name=True))


def _may_be_differentiated() -> bool:
    """Forward mode ignores `no_grad`, and `jit.trace` compares its graph with one made under it."""
    return torch.is_grad_enabled() or private.has_tangents() or private.is_jit_tracing()


def _with_slopes(routine: Routine, inputs: Sequence[Any]) -> tuple[Value, ...]:
    """The outputs, in a form that torch's autograd gives actop's own first derivatives of."""
    outputs = routine.program.outputs
    if routine.along:
        return rewrite(outputs, _call_with_slopes)
    if not any(
        map(_has_other_slope, (v for root in outputs for v in spelling.needed(root, is_named)))
    ):
        return outputs
    floats = [
        input_at(i)
        for i, v in enumerate(inputs)
        if isinstance(v, Tensor) and v.dtype.is_floating_point
    ]
    return tuple(_tied(y, ((x, derive.slope(y, x)) for x in floats)) for y in outputs)


def _has_other_slope(value: Value) -> bool:
    return value.op in _OTHER_SLOPES or (value.op == "call" and not is_named(value))


def _call_with_slopes(old: Value, args: tuple[Value, ...]) -> Value | None:
    if old.op != "call" or is_named(old):
        return None
    inputs = args[1 : 1 + len(old.payload.functor.signature.inputs)]
    return _tied(args[0], ((x, old.payload.partial(i, args[1:])) for i, x in enumerate(inputs)))


def _tied(y: Value, slopes: Iterable[tuple[Value, Value]]) -> Value:
    """y, plus terms that are exactly zero, and have these slopes with respect to these values."""
    result = detach(y)
    for x, slope in slopes:
        if not slope.is_constant(0):
            finite = where(slope != slope, 0, clip(slope, -LARGEST, LARGEST))
            result -= detach(finite) * where(abs(x) < math.inf, detach(x) - x, 0)
    return result
