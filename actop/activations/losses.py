"""Losses: formulas with one value for each row, which may then be added up."""

import math
from typing import Literal, NamedTuple

from actop.activations.along import below_top
from actop.activations.catalogue import builtin, written_out
from actop.functor.elementary.gathers import is_inside, is_picked
from actop.functor.elementary.reductions import (
    row_count,
    row_mean,
    row_sum,
    row_supremum,
    squeezed,
)
from actop.functor.expression import Value, node, number, where
from actop.functor.functions import detach, exp, expm1, fma, log1p, nonpositive
from actop.functor.functor import Rule
from actop.functor.views import indexed, with_axis

_OPTIONS = Rule(
    "a reduction of 'mean', 'sum' or 'none', and 0 <= label_smoothing <= 1",
    lambda reduction, label_smoothing, **_: (
        reduction in ("mean", "sum", "none") and 0 <= label_smoothing <= 1
    ),
)


class _Row(NamedTuple):
    """A row of logits, less their largest, with the label's class apart from the others.

    Its probability may be nearly 1. Only what the others add up to then has the loss's digits.
    """

    gaps: Value
    is_label: Value
    label_gap: Value
    others: Value  # the sum of exp(gaps), over the other classes
    is_ignored: Value
    validity: Value  # 1, or NaN for a label that is out of range

    @classmethod
    def of(cls, logits: Value, labels: Value, ignore_index: int, axis: int) -> "_Row":
        label, gaps = indexed(labels, with_axis(axis)), below_top(logits, axis)
        is_label = is_picked(logits, label, axis, ignored=ignore_index)
        # Picked from the logits, and not from the gaps, it shares the pass of the maximum.
        own = row_sum(where(is_label, logits, 0), axis) - detach(row_supremum(logits, axis))
        others = row_sum(where(is_label, 0, exp(gaps)), axis)
        validity = where(is_inside(logits, label, axis), 1, math.nan)
        return cls(gaps, is_label, nonpositive(own), others, label == ignore_index, validity)

    @property
    def excess(self) -> Value:
        """The sum of exp(gaps), less 1."""
        return self.others + expm1(self.label_gap)

    def divisor(self, reduction: str) -> Value:
        return node("total", number(~self.is_ignored)) if reduction == "mean" else number(1)


@builtin(needs=_OPTIONS)
def cross_entropy(
    logits: Value,
    labels: Value,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Value:
    """logsumexp(logits) - logits[label], for each row whose label is not ignored."""
    row = _Row.of(logits, labels, ignore_index, axis)
    # A logit of -inf must not meet a weight of 0.
    spread = where(label_smoothing == 0, 0, label_smoothing * row_mean(row.gaps, axis))
    loss = log1p(row.excess) - ((1 - label_smoothing) * row.label_gap + spread)
    loss = where(row.is_ignored, 0, loss * row.validity)
    if reduction == "none":
        return squeezed(loss, axis)
    return node("total", loss / row.divisor(reduction), payload=reduction)


@written_out(cross_entropy, "gradients")
def _cross_entropy_gradients(
    gradient: Value,
    logits: Value,
    labels: Value,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    axis: int,
) -> Value:
    """softmax less the target, where the label's own term does not cancel."""
    row = _Row.of(logits, labels, ignore_index, axis)
    scale = gradient * row.validity / row.divisor(reduction)
    inverse, even = 1 / (1 + row.excess), label_smoothing / row_count(logits, axis)
    at_label = scale * fma(row.others, -inverse, label_smoothing - even)
    elsewhere = fma(exp(row.gaps), scale * inverse, -(scale * even))
    return where(row.is_ignored, 0, where(row.is_label, at_label, elsewhere))
