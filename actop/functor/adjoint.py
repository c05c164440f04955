"""Gradients and tangents of whole graphs, which may reduce along an axis.

The graph is cut at its reductions, and at the values per row that its elements read, such as
1 / sum. Between cuts it is element-wise, and `slope` serves. The gradient of a value per row is a
sum along the row, so a derivative is again a graph with reductions.
"""

from collections.abc import Collection, Mapping, Sequence

from actop.functor.axis import COUNT, is_reduction
from actop.functor.derive import gradient, slope, total, unmarked
from actop.functor.expression import Value, node, walk, where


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
    """`term` times the slope of a reduction with respect to one of its elements."""
    if reduction.op == "sum":
        return term
    if reduction.op == "mean":
        return term * (1 / COUNT)
    element = reduction.args[0]  # of a maximum, whose ties share
    ties = node("sum", where(element < reduction, 0, 1))
    return where(element < reduction, 0, term * (1 / ties))


def pull_back(
    ys: Sequence[Value], dys: Sequence[Value], xs: Sequence[Value], per_row: Collection[int]
) -> tuple[Value, ...]:
    """The gradient of each x. The ys at the places `per_row` have one value for each row."""
    ys = unmarked(ys)
    cuts = _cuts(ys)
    opaque = frozenset(cuts)
    # (a value, its gradient, the cuts that it is a function of)
    seeds = [(y, dy, opaque) for y, dy in zip(ys, dys, strict=True)]
    of_rows = [seed for place, seed in enumerate(seeds) if place in per_row]
    of_elements = [seed for place, seed in enumerate(seeds) if place not in per_row]

    def share(seeds: list[tuple[Value, Value, frozenset[Value]]], x: Value) -> Value:
        return total(gradient(dy, slope(y, x, leaves)) for y, dy, leaves in seeds)

    for cut in reversed(cuts):
        summed = share(of_elements, cut)
        own = total([summed if summed.is_constant(0) else node("sum", summed), share(of_rows, cut)])
        if own.is_constant(0) or cut.op == "mean_error":
            continue
        if is_reduction(cut):
            of_elements.append((cut.args[0], _weighted(cut, own), opaque))
        else:
            of_rows.append((cut, own, opaque - {cut}))
    return tuple(share(of_elements, x) for x in xs)


def push_forward(ys: Sequence[Value], tangents: Mapping[Value, Value]) -> tuple[Value, ...]:
    """The tangent of each y, from those of some inputs."""
    ys, known = unmarked(ys), dict(tangents)
    cuts = _cuts(ys)
    opaque = frozenset(cuts)

    def tangent(y: Value, leaves: frozenset[Value] = opaque) -> Value:
        return total(gradient(dx, slope(y, x, leaves)) for x, dx in known.items())

    for cut in (cut for cut in cuts if cut.op != "mean_error"):
        own = tangent(cut.args[0]) if is_reduction(cut) else tangent(cut, opaque - {cut})
        if not own.is_constant(0):
            known[cut] = node("sum", _weighted(cut, own)) if is_reduction(cut) else own
    return tuple(map(tangent, ys))
