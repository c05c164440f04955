"""Gradients and tangents of whole graphs, which may reduce along an axis.

The graph is cut at its reductions, and at the values per row that its elements read, such as
1 / sum. Between cuts it is element-wise, and `slope` serves. The gradient of a value per row is a
sum along the row, so a derivative is again a graph with reductions.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from actop.functor.axis import COUNT, is_reduction
from actop.functor.derive import ONE, gradient, product, slope, total, unmarked
from actop.functor.expression import Value, node, walk, where
from actop.functor.ranges import ranges

_ROOTS = ("sqrt", "cbrt", "power")  # finite where their slopes are not


def _cuts(roots: Sequence[Value]) -> list[Value]:
    """Arguments first."""
    nodes, per_element, per_row = walk(roots), set[Value](), set[Value]()
    for value in nodes:
        if is_reduction(value):
            per_row.add(value)
        elif value.op == "input" or not per_element.isdisjoint(value.args):
            per_element.add(value)
        elif not per_row.isdisjoint(value.args):
            per_row.add(value)
    read = {arg for value in per_element for arg in value.args if not arg.is_condition}
    return [value for value in nodes if is_reduction(value) or (value in per_row and value in read)]


def _weighted(reduction: Value, term: Value) -> Value:
    """`term` times the slope of a reduction with respect to an element that counts in it."""
    if reduction.op == "sum":
        return term
    if reduction.op == "mean":
        return term * (1 / COUNT)
    ties = node("sum", _counting(reduction, ONE))  # of a maximum, which share its slope
    return term * (1 / ties)


def _counting(reduction: Value, term: Value) -> Value:
    """`term`, or zero at the elements that a maximum passes over."""
    return where(reduction.args[0] < reduction, 0, term) if reduction.op == "amax" else term


def _per_row(factor: Value, finished: Value, x: Value) -> Value:
    """`gradient` between values per row, where the factor is a part of the chain rule too."""
    return gradient(ONE, product(factor, finished), x)


def _per_element(factor: Value, finished: Value, x: Value) -> Value:
    """`gradient` for a factor per row: 0 * inf is zero, at less cost than `rescue` would have.

    A row whose variance is zero has an infinite factor, and one whose sum has overflowed has none.
    """
    result = gradient(factor, finished, x)
    has_root = any(value.op in _ROOTS for value in walk([factor], is_leaf=is_reduction))
    is_bounded = ranges(walk([finished]))[finished].size < math.inf
    if finished.op == "constant" or (is_bounded and not has_root):
        return result
    is_edge = (factor == 0) | (abs(factor) == math.inf)
    return where(result != result, where(is_edge, 0, math.nan), result)


class _Seed(NamedTuple):
    """A value whose gradient is known."""

    y: Value
    leaves: frozenset[Value]  # the cuts that it is a function of
    times_gradient: Callable[[Value, Value], Value]  # of a slope, and its variable


def pull_back(
    ys: Sequence[Value], dys: Sequence[Value], xs: Sequence[Value], per_row: Collection[int]
) -> tuple[Value, ...]:
    """The gradient of each x. The ys at the places `per_row` have one value for each row."""
    ys = unmarked(ys)
    cuts = _cuts(ys)
    opaque = frozenset(cuts)
    seeds = [_Seed(y, opaque, partial(gradient, dy)) for y, dy in zip(ys, dys, strict=True)]
    of_rows = [seed for place, seed in enumerate(seeds) if place in per_row]
    of_elements = [seed for place, seed in enumerate(seeds) if place not in per_row]

    def share(seeds: list[_Seed], x: Value) -> Value:
        return total(seed.times_gradient(slope(seed.y, x, seed.leaves), x) for seed in seeds)

    def through(reduction: Value, own: Value, finished: Value, x: Value) -> Value:
        return _counting(reduction, _per_element(_weighted(reduction, own), finished, x))

    for cut in reversed(cuts):
        summed = share(of_elements, cut)
        own = total([summed if summed.is_constant(0) else node("sum", summed), share(of_rows, cut)])
        if own.is_constant(0) or cut.op == "mean_error":
            continue
        if is_reduction(cut):
            of_elements.append(_Seed(cut.args[0], opaque, partial(through, cut, own)))
        else:
            of_rows.append(_Seed(cut, opaque - {cut}, partial(_per_row, own)))
    return tuple(share(of_elements, x) for x in xs)


def push_forward(ys: Sequence[Value], tangents: Mapping[Value, Value]) -> tuple[Value, ...]:
    """The tangent of each y, from those of some inputs."""
    ys, known = unmarked(ys), {x: partial(gradient, dx) for x, dx in tangents.items()}
    cuts = _cuts(ys)
    opaque = frozenset(cuts)

    def tangent(y: Value, leaves: frozenset[Value] = opaque) -> Value:
        return total(times_tangent(slope(y, x, leaves), x) for x, times_tangent in known.items())

    for cut in (cut for cut in cuts if cut.op != "mean_error"):
        own = tangent(cut.args[0]) if is_reduction(cut) else tangent(cut, opaque - {cut})
        if not own.is_constant(0):
            own = _weighted(cut, node("sum", _counting(cut, own))) if is_reduction(cut) else own
            known[cut] = partial(_per_element, own)
    return tuple(map(tangent, ys))
