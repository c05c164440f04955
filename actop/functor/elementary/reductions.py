"""Reductions along some axes, with NumPy's arguments and PyTorch's."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from actop.functor.elementary.logic import is_boolean
from actop.functor.expression import TRUE, Value, apply, node, number, truth_of
from actop.functor.functions import sqrt
from actop.functor.precision import Precision
from actop.functor.records import ANY, POSITIVE, Range, record
from actop.functor.signature import Axes

Reduction = Callable[..., Value]


def one_axis(axis: Any) -> int:
    if axis is None or isinstance(axis, list | tuple | Value | float | bool):
        raise TypeError("in an activation an axis must be an int, as in axis=-1")
    return operator.index(axis)


def _reduce(op: str, x: Value, axis: Any, keepdims: bool) -> Value:
    if axis is not None:
        axis = tuple(map(one_axis, axis)) if isinstance(axis, list | tuple) else one_axis(axis)
    return node(op, number(x), payload=(axis, bool(keepdims)))


def row_count(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    return _reduce("count", x, axis, keepdims)


def squeezed(x: Value, axis: Axes) -> Value:
    """x without these axes, which have length 1."""
    result = _reduce("squeeze", x, axis, keepdims=False)
    return truth_of(result) if is_boolean(x) else result


def row_sum(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    return _reduce("sum", x, axis, keepdims)


def row_mean(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    return _reduce("mean", x, axis, keepdims)


def row_max(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    result = _reduce("amax", x, axis, keepdims)
    return truth_of(result) if is_boolean(x) else result


def row_supremum(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    """The largest element, or -inf if there is none."""
    return _reduce("supremum", x, axis, keepdims)


def row_min(x: Value, axis: Axes, keepdims: bool = True) -> Value:
    return ~row_max(~x, axis, keepdims) if is_boolean(x) else -row_max(-x, axis, keepdims)


def centred(x: Value, axis: Axes) -> Value:
    """x less its mean, and less what rounding the mean lost: that may be most of the spread."""
    return (x - row_mean(x, axis)) - _reduce("mean_error", x, axis, keepdims=True)


def row_var(x: Value, axis: Axes, keepdims: bool = True, ddof: Any = 0) -> Value:
    """A row's variance, in two passes, since mean(x^2) - mean(x)^2 cancels."""
    squares = apply("deviation", x, centred(number(x), axis))
    spread, count = row_mean(squares, axis, keepdims), row_count(x, axis, keepdims)
    if number(ddof).is_constant(0):
        return spread
    return spread * (count / apply("maximum", count - ddof, 0))


def row_std(x: Value, axis: Axes, keepdims: bool = True, ddof: Any = 0) -> Value:
    return sqrt(row_var(x, axis, keepdims, ddof))


def _in_numpy(reduction: Reduction) -> Reduction:
    def plain(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return reduction(a, axis, keepdims)

    def spread(
        a: Value, axis: Any = None, *, keepdims: bool = False, ddof: Any = 0, correction: Any = None
    ) -> Value:
        return reduction(a, axis, keepdims, ddof if correction is None else correction)

    return spread if reduction in (row_var, row_std) else plain


def _in_torch(reduction: Reduction) -> Reduction:
    def plain(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
        return reduction(x, None if dim == [] else dim, keepdim)

    def spread(
        x: Value,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Value:
        ddof = unbiased if correction is None else correction
        return reduction(x, None if dim == [] else dim, keepdim, ddof)

    return spread if reduction in (row_var, row_std) else plain


class Extreme(NamedTuple):
    """The pair that PyTorch's `max` and `min` give along an axis."""

    values: Any
    indices: None = None  # a formula computes with floats, and has no positions


def _extreme_in_torch(op: str, reduction: Reduction) -> Callable[..., Value | Extreme]:
    def call(x: Value, dim: Any = None, keepdim: bool = False) -> Value | Extreme:
        if isinstance(dim, Value | float):  # the second of two operands
            return apply(op, x, dim)
        result = reduction(x, dim, keepdim)
        return result if dim is None else Extreme(result)

    return call


def _sum_range(x: Range) -> Range:
    return POSITIVE if x.low >= 0 else ANY


def _mean_error(p: Precision, x: Value) -> Value:
    """A mean's rounding error: read from the float64 total in float32, else one more pass."""
    return node("mean_error", x) if p.bits == 32 else node("mean", x - node("mean", x))


record("sum", numpy="sum", call=_in_numpy(row_sum), range=_sum_range)
record("mean", numpy="mean", call=_in_numpy(row_mean), range=_sum_range)
record("unusual", plain=lambda condition: TRUE)  # see `functor.unusual`
# The square of x less its mean. The mean's own slope adds up to zero over the row, and would take
# one more pass to do so.
record(
    "deviation",
    lowering=lambda p, x, gap: gap * gap,
    slope=lambda y, x, gap: (gap + gap, 0),
    range=POSITIVE,
    plain=lambda x, gap: gap * gap,
)
record("mean_error", lowering=_mean_error)
record("amax", numpy="max amax", call=_in_numpy(row_max), range=lambda x: x)
record("amin", numpy="min amin", call=_in_numpy(row_min))
record("var", numpy="var", call=_in_numpy(row_var))
record("std", numpy="std", call=_in_numpy(row_std))

for _name, _reduction in {
    "sum": row_sum,
    "mean": row_mean,
    "amax": row_max,
    "amin": row_min,
    "var": row_var,
    "std": row_std,
}.items():
    record(f"torch.{_name}", torch=_name, call=_in_torch(_reduction))
record("torch.max", torch="max", call=_extreme_in_torch("maximum", row_max))
record("torch.min", torch="min", call=_extreme_in_torch("minimum", row_min))
