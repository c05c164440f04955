"""One element of each row, picked by an integer input, and the axes of length 1 around that."""

import math
from typing import Any

from actop.functor.elementary.logic import is_boolean
from actop.functor.elementary.reductions import one_axis, row_count, row_sum, squeezed
from actop.functor.expression import Value, node, number, truth_of, where
from actop.functor.records import composite
from actop.functor.views import indexed, with_axis


def is_picked(
    x: Value, index: Any, axis: int, *, as_numpy: bool = False, ignored: int | None = None
) -> Value:
    """Holds at the element of each row that `index` names.

    NumPy broadcasts the index and counts a negative one from the end. PyTorch does neither.
    """
    return node("is_picked", number(x), number(index), payload=(one_axis(axis), as_numpy, ignored))


def is_inside(x: Value, index: Value, axis: int, *, as_numpy: bool = False) -> Value:
    count = row_count(x, axis)
    return (index >= (-count if as_numpy else 0)) & (index < count)


def _gathered(x: Value, index: Value, axis: int, *, as_numpy: bool) -> Value:
    """An index that is out of range, and has not been refused, gives NaN for value and slopes."""
    chosen = is_picked(x, index, axis, as_numpy=as_numpy)
    is_valid = is_inside(x, number(index), axis, as_numpy=as_numpy)
    result = row_sum(where(chosen | ~is_valid, x, 0), axis) * where(is_valid, 1, math.nan)
    return truth_of(result) if is_boolean(x) else result


@composite(numpy="take_along_axis", torch="take_along_dim")
def _take_along_axis(arr: Value, indices: Value, axis: Any = -1, dim: Any = None) -> Value:
    return _gathered(arr, indices, axis if dim is None else dim, as_numpy=True)


@composite(torch="gather")
def _gather(x: Value, dim: int, index: Value) -> Value:
    return _gathered(x, index, dim, as_numpy=False)


@composite(numpy="expand_dims", torch="unsqueeze")
def _expand_dims(a: Value, axis: Any = None, dim: Any = None) -> Value:
    return indexed(a, with_axis(one_axis(axis if dim is None else dim)))


@composite(numpy="squeeze", torch="squeeze")
def _squeeze(a: Value, axis: Any = None, dim: Any = None) -> Value:
    if axis is None and dim is None:
        raise TypeError("in an activation, squeeze needs its axis")
    return squeezed(a, axis if dim is None else dim)
