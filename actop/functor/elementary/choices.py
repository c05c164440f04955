"""Functions that choose among their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from actop.functor.elementary.logic import is_boolean
from actop.functor.elementary.primitives import at_least, at_most
from actop.functor.expression import Value, ValueLike, apply, number, truth_of, where
from actop.functor.functions import clip, unless_nan
from actop.functor.precision import Precision, by_dtype
from actop.functor.records import Range, composite, elementary, record


def _chosen(result: Value, *among: Any) -> Value:
    """`result`, as a condition if it was chosen among booleans."""
    return truth_of(result) if all(is_boolean(v) for v in among if v is not None) else result


@composite(
    numpy="where",
    torch="where",
    range=lambda _, a, b: Range(min(a.low, b.low), max(a.high, b.high)),
)
def _where(condition: ValueLike, *sides: ValueLike) -> Value:
    if len(sides) != 2:
        raise TypeError("an activation sees one element at a time: write where(condition, a, b)")
    return _chosen(where(condition, *sides), *sides)


record("masked_fill", torch="masked_fill", call=lambda x, mask, value: _where(mask, value, x))


@composite(numpy="select")
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Value:
    if len(condlist) != len(choicelist):
        raise TypeError("np.select needs as many choices as conditions")
    result = number(default)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = where(condition, choice, result)
    return _chosen(result, *choicelist, default)


@composite(numpy="heaviside", torch="heaviside")
def _heaviside(x: ValueLike, values: ValueLike) -> Value:
    x = number(x)
    return where(x == 0, values, where(x != x, math.nan, x > 0))


@composite(numpy="nan_to_num", torch="nan_to_num")
def _nan_to_num(
    x: Value,
    nan: Value | float | None = 0.0,
    posinf: Value | float | None = None,
    neginf: Value | float | None = None,
) -> Value:
    finite = clip(x, by_dtype(lambda each: -each.largest), by_dtype(lambda each: each.largest))
    for infinity, value in ((math.inf, posinf), (-math.inf, neginf)):
        finite = finite if value is None else where(x == infinity, value, finite)
    return where(x != x, 0 if nan is None else nan, finite)


def _extreme(bounded: Callable[[Value, Value], Value], idle: float, a: Value, b: Value) -> Value:
    """The maximum or minimum that `bounded` gives, or NaN if either side is NaN."""
    if a.op == "constant":
        a, b = b, a
    if b.op != "constant" or math.isnan(b.payload):
        return unless_nan(b, bounded(a, b))
    return a if b.is_constant(idle) else bounded(a, b)


def _share(a: Value, b: Value) -> Value:
    """The slope of max(a, b) with respect to `a`, which is 1/2 at a tie."""
    return where(a < b, 0, where(a == b, 0.5, 1))


@elementary(
    numpy="maximum",
    torch="maximum",
    slope=lambda y, a, b: (_share(a, b), _share(b, a)),
    range=lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
)
def _maximum(_: Precision, a: Value, b: Value) -> Value:
    return _extreme(at_least, -math.inf, a, b)


@elementary(
    numpy="minimum",
    torch="minimum",
    slope=lambda y, a, b: (_share(b, a), _share(a, b)),
    range=lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
)
def _minimum(_: Precision, a: Value, b: Value) -> Value:
    return _extreme(at_most, math.inf, a, b)


def _ignoring_nan(op: str, a: Value, b: Value) -> Value:
    return where(a != a, b, where(b != b, a, apply(op, a, b)))


record("fmax", numpy="fmax", torch="fmax", call=lambda a, b: _ignoring_nan("maximum", a, b))
record("fmin", numpy="fmin", torch="fmin", call=lambda a, b: _ignoring_nan("minimum", a, b))


def _clipped(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    low, high = a_min if min is None else min, a_max if max is None else max
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return _chosen(clip(a, *bounds), a, low, high)


def _clip_slopes(_: Value, x: Value, low: Value, high: Value) -> tuple[ValueLike, ...]:
    below, above = x < low, x > high
    return where(below | above, 0, 1), below & (low <= high), above | (low > high)


@elementary(
    numpy="clip",
    torch="clamp clip",
    call=_clipped,
    slope=_clip_slopes,
    range=lambda x, low, high: Range(*map(min, map(max, x, low), high)),
)
def _clip(p: Precision, x: Value, low: Value, high: Value) -> Value:
    return _minimum(p, _maximum(p, x, low), high)


record("clamp_min", torch="clamp_min", call=lambda x, min: clip(x, low=min))
record("clamp_max", torch="clamp_max", call=lambda x, max: clip(x, high=max))
