"""Gradients and tangents of whole graphs, which may reduce along an axis.

The graph is cut at its reductions, and at the values per row that its elements read, such as
1 / sum. Between cuts it is element-wise, and `slope` serves. The gradient of a value per row is a
sum along the row, so a derivative is again a graph with reductions.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from actop.functor.axis import COUNT, POSITION, REDUCTIONS, is_reduction
from actop.functor.derive import ONE, gradient, product, shared_slope, slope, total, unmarked
from actop.functor.expression import Value, node, walk, where
from actop.functor.functions import without_nan
from actop.functor.ranges import is_for_unusual_rows, ranges

_LINEAR = ("add", "subtract", "negative", "where", *REDUCTIONS)
_ROOTS = ("sqrt", "cbrt", "power")  # finite where their slopes are not
_FEW = 2  # variables; for more, reverse mode takes fewer operations
Slope = Callable[[Value, Value, frozenset[Value]], Value]


def _cuts(roots: Sequence[Value], row_inputs: Collection[Value] = frozenset()) -> list[Value]:
    """The reductions, and the per-row values that elements read, each after its arguments."""
    nodes, per_element, per_row = walk(roots), set[Value](), set[Value]()
    for value in nodes:
        if is_reduction(value) or value in row_inputs:
            per_row.add(value)
        elif value.op == "input" or value is POSITION or not per_element.isdisjoint(value.args):
            per_element.add(value)
        elif not per_row.isdisjoint(value.args):
            per_row.add(value)
    read = {arg for value in per_element for arg in value.args if arg.args and not arg.is_condition}
    return [value for value in nodes if is_reduction(value) or (value in per_row and value in read)]


def _weighted(reduction: Value, term: Value) -> Value:
    """`term` times the slope of a reduction with respect to an element that counts in it."""
    if reduction.op == "sum":
        return term
    if reduction.op == "mean":
        return term * (1 / COUNT)
    ties = node("sum", _counting(reduction, ONE))  # tied maxima share the slope
    return term * (1 / ties)


def _counting(reduction: Value, term: Value) -> Value:
    """`term`, or zero at the elements that a maximum passes over."""
    return where(reduction.args[0] < reduction, 0, term) if reduction.op == "amax" else term


def _per_row(factor: Value, finished: Value, x: Value) -> Value:
    """The `gradient` between two per-row values, with `factor` as a link of the chain rule."""
    return gradient(ONE, product(factor, finished), x)


def _per_element(factor: Value, finished: Value, x: Value) -> Value:
    """The `gradient` for a per-row factor, which is zero where a sum has overflowed.

    Here too 0 * inf is zero, at less cost than `rescue` would have.
    """
    if finished.op == "add" and finished.args[0] is finished.args[1]:  # 2 * x could overflow
        factor, finished = factor * 2, finished.args[0]
    result, known = gradient(factor, finished, x), ranges(walk([finished]))

    def is_finite(value: Value) -> bool:
        sizes = [known[arg].size for arg in value.args]
        if value.op in ("multiply", "times") and min(sizes) <= 1:
            return True
        return (
            value.op in _LINEAR or value.is_condition or not sizes or known[value].size < math.inf
        )

    nodes = walk([finished], lambda value: is_reduction(value) or is_for_unusual_rows(value))
    return result if all(map(is_finite, nodes)) else node("vanishing", result, factor)


def _through(reduction: Value, own: Value, finished: Value, x: Value) -> Value:
    """The gradient of x from that of a reduction, and the slope of its terms.

    A root of a sum has an infinite slope at zero, where that of the terms may vanish faster.
    """
    has_root = any(value.op in _ROOTS for value in walk([own], is_reduction))
    is_steep, term = abs(own) == math.inf, reduction.args[0]
    if has_root and ranges(walk([term]))[term].low >= 0:  # each term is then at its least
        own, has_root = where(is_steep & (reduction == 0), 0, own), False
    result = _per_element(_weighted(reduction, own), finished, x)
    return _counting(reduction, without_nan(result, is_steep) if has_root else result)


class _Seed(NamedTuple):
    """A value whose gradient is known."""

    y: Value
    leaves: frozenset[Value]  # the cuts that `y` is a function of
    times_gradient: Callable[[Value, Value], Value]  # takes a slope and its variable


def pull_back(
    ys: Sequence[Value],
    dys: Sequence[Value],
    xs: Sequence[Value],
    per_row: Collection[int] = (),
    row_inputs: frozenset[Value] = frozenset(),
) -> tuple[Value, ...]:
    """The gradient of each x.

    The ys at the places `per_row` have one value for each row. So have `row_inputs`, and their
    gradients.
    """
    ys, slope_of = unmarked(ys), shared_slope if len(xs) > _FEW else slope
    cuts = _cuts(ys, row_inputs)
    opaque = frozenset(cuts)
    seeds = [_Seed(y, opaque, partial(gradient, dy)) for y, dy in zip(ys, dys, strict=True)]
    of_rows = [seed for place, seed in enumerate(seeds) if place in per_row]
    of_elements = [seed for place, seed in enumerate(seeds) if place not in per_row]

    def share(seeds: list[_Seed], x: Value) -> Value:
        return total(seed.times_gradient(slope_of(seed.y, x, seed.leaves), x) for seed in seeds)

    def of_row(x: Value) -> Value:
        summed = share(of_elements, x)
        return total([summed if summed.is_constant(0) else node("sum", summed), share(of_rows, x)])

    for cut in reversed(cuts):
        own = of_row(cut)
        if own.is_constant(0) or cut.op == "mean_error":
            continue
        if is_reduction(cut):
            of_elements.append(_Seed(cut.args[0], opaque, partial(_through, cut, own)))
        else:
            of_rows.append(_Seed(cut, opaque - {cut}, partial(_per_row, own)))
    return tuple(of_row(x) if x in row_inputs else share(of_elements, x) for x in xs)


def push_forward(
    ys: Sequence[Value], tangents: Mapping[Value, Value], slope_of: Slope = slope
) -> tuple[Value, ...]:
    """The tangent of each y, from those of some inputs."""
    ys, known = unmarked(ys), {x: partial(gradient, dx) for x, dx in tangents.items()}
    cuts = _cuts(ys)
    opaque = frozenset(cuts)

    def tangent(y: Value, leaves: frozenset[Value] = opaque) -> Value:
        return total(times(slope_of(y, x, leaves), x) for x, times in known.items())

    for cut in (cut for cut in cuts if cut.op != "mean_error"):
        own = tangent(cut.args[0]) if is_reduction(cut) else tangent(cut, opaque - {cut})
        if not own.is_constant(0):
            own = _weighted(cut, node("sum", _counting(cut, own))) if is_reduction(cut) else own
            known[cut] = partial(_per_element, own)
    return tuple(map(tangent, ys))
