"""The functions of `scipy.special` along an axis in a formula, with SciPy's arguments.

`functor.diverted` brings their calls here.
"""

import math
from typing import Any

from actop.activations import along
from actop.functor.elementary.reductions import row_sum, row_supremum
from actop.functor.expression import Value, ValueLike, number, where
from actop.functor.functions import detach, exp, log, log_total
from actop.functor.records import record


def _weighted_logsumexp(x: Value, weight: Value, axis: Any, keepdims: bool) -> Value:
    """log(sum(weight * exp(x))). Adding log(weight) to x would fail at and below zero."""

    def shift(keepdims: bool) -> Value:
        top = detach(row_supremum(where(weight == 0, -math.inf, x), axis, keepdims))
        return where(abs(top) < math.inf, top, 0)

    gap = x - shift(keepdims=True)
    # A weight of zero hides even an infinity or a NaN. Beside any other x it still has a slope.
    term = where((weight == 0) & ~(exp(gap) < math.inf), 0, weight * exp(gap))
    parts = term, where(gap == 0, 0, term), where(gap == 0, weight, 0)
    total, others, ones = (row_sum(part, axis, keepdims) for part in parts)
    # A leading term of 1 would round away the digits of the others.
    is_led = (ones == 1) & (others >= 0)
    return shift(keepdims) + where(is_led, log_total(total, others, ones), log(total))


def _logsumexp(
    a: ValueLike,
    axis: Any = None,
    b: "ValueLike | None" = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Value:
    if return_sign:
        raise TypeError("an activation cannot pass return_sign=True to logsumexp")
    if b is None:
        return along.logsumexp(number(a), axis=axis, keepdims=bool(keepdims))
    return _weighted_logsumexp(number(a), number(b), axis, bool(keepdims))


def _softmax(x: Value, axis: Any = None) -> Value:
    return along.softmax(x, axis=axis)


def _log_softmax(x: Value, axis: Any = None) -> Value:
    return along.log_softmax(x, axis=axis)


record("scipy.logsumexp", scipy="logsumexp", call=_logsumexp)
record("scipy.softmax", scipy="softmax", call=_softmax)
record("scipy.log_softmax", scipy="log_softmax", call=_log_softmax)
