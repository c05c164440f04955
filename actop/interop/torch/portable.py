"""A call as torch's own operators alone, for a graph that outlives actop or is matched by name."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actop.arrays.routine import Bound, Routine, as_returned
from actop.functor import derive
from actop.functor.expression import Value, input_at, rewrite, where
from actop.functor.functions import LARGEST, clip, detach
from actop.functor.functor import Variant
from actop.interop import spelling
from actop.interop.torch import names, private, tools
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
_ONNX_BITS = 8


def has_name(bound: Bound, inputs: Sequence[Any]) -> bool:
    """Whether torch has this very operator, for these arguments."""
    are_numbers = not any(isinstance(value, Tensor) for value in bound.parameters)
    is_plain = bound.routine.types.axis is None and not bound.routine.types.unrounded
    return (
        are_numbers
        and is_plain
        and names.has_name(bound.routine.variant)
        and isinstance(inputs[0], Tensor)
    )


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
    if has_name(bound, inputs):
        return by_name(bound, inputs)
    check_dtypes(routine, inputs)
    if not tools.is_exporting_to_onnx():
        return as_returned(spell(bound, inputs, _with_slopes(routine, inputs), by_name=True))
    quantized = (
        _quantized(bound, inputs) if routine.variant and routine.variant.functor.grid else None
    )
    return as_returned(spell(bound, inputs, by_name=True)) if quantized is None else quantized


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


def grid_of(variant: Variant, ranges: Sequence[Tensor]) -> tuple[Tensor, Tensor, int, int]:
    """Of a fake quantizer: (step, zero point, first level, last level)."""
    assert variant.functor.grid
    program, first, last = variant.functor.grid(*variant.options)
    routine = Routine("grid", program, variant.functor.signature.inputs[1:], like=(None, None))
    step, zero = spell(Bound(routine, ()), ranges)
    return step, zero, first, last


def _quantized(bound: Bound, inputs: Sequence[Any]) -> Tensor | None:
    """A fake quantizer as QuantizeLinear and DequantizeLinear, or None if those cannot hold it.

    They work on bytes, so fewer bits take a clip between them.
    """
    assert bound.routine.variant
    (x, *ranges), dtype = inputs, promote(bound.routine, inputs)
    if dtype == "float64" or not isinstance(x, Tensor) or private.is_jit_tracing():
        return None
    ranges = [
        v if isinstance(v, Tensor) else x.new_full((), v, dtype=torch.float32) for v in ranges
    ]
    step, zero, first, last = grid_of(
        bound.routine.variant, [each.detach().float() for each in ranges]
    )
    if last - first >= 2**_ONNX_BITS:
        return None
    axes = [x.ndim - step.ndim + axis for axis, extent in enumerate(step.shape) if extent != 1]
    if len(axes) > 1 or step.ndim > x.ndim or (axes and x.shape[axes[0]] != step.numel()):
        return None
    shape, kind = step.numel() if axes else (), torch.int8 if first < 0 else torch.uint8
    grid = step.reshape(shape), zero.reshape(shape).to(kind)
    node = partial(torch.onnx.ops.symbolic, shape=x.shape)
    options: dict[str, Any] = {"axis": axes[0]} if axes else {}
    levels = node("QuantizeLinear", (x.float(), *grid), options, dtype=kind)
    if last - first < 2**_ONNX_BITS - 1:
        levels = node(
            "Clip", (levels, *(levels.new_full((), end) for end in (first, last))), dtype=kind
        )
    return node("DequantizeLinear", (levels, *grid), options, dtype=torch.float32).to(DTYPES[dtype])
