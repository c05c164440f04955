"""Formulas that reduce along an axis: which of their values have that axis, and which do not.

A reduction's node stands for its row's value at every position of the row, as `keepdims=True`
broadcasts it. While a formula is traced its payload is (axis, keepdims), and two more operations
tell only of shapes: "like" broadcasts its first argument with the others, and "of_length" demands
rows of the length in its payload. `settle` takes all that out.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from actop.functor.expression import Value, node, number, rewrite, truth_of, walk, where

# A "supremum" is an "amax" that is -inf for an empty row. Only a trace tells them apart.
REDUCTIONS = ("sum", "mean", "mean_error", "amax", "supremum")
COUNT = node("count")
"""The length of a row."""


class Extent(Enum):
    """What an array has along the axis."""

    FULL = "full"
    KEPT = "kept"  # one value per row, on an axis of length 1
    DROPPED = "dropped"  # one value per row, without the axis


class Along(NamedTuple):
    """How a program with reductions meets its arrays."""

    axes: tuple[int, ...]  # one axis, perhaps counted from both ends
    inputs: tuple[Extent, ...]
    outputs: tuple[Extent, ...]
    needs_elements: bool  # whether an empty row is an error, as it is under `max`
    lengths: tuple[int, ...]  # the row lengths that the formula demands


def is_reduction(value: Value) -> bool:
    return value.op in REDUCTIONS


def reduces(roots: Iterable[Value]) -> bool:
    return any(is_reduction(value) or value.op == "count" for value in walk(roots))


def broadcast_with(result: Value, operands: Iterable[object]) -> Value:
    """`result`, with the axes of any operands that folding a constant has taken out of it."""
    shaped = {each: None for each in operands if isinstance(each, Value) and each.op != "constant"}
    if shaped.keys() <= set(result.args):
        return result
    reached = set(walk([result], is_leaf=shaped.__contains__))
    lost = [each for each in shaped if each not in reached]
    if not lost:
        return result
    whole = node("like", number(result), *lost)
    return truth_of(whole) if result.is_condition else whole


def without_idle_shapes(roots: tuple[Value, ...]) -> tuple[Value, ...]:
    """An element-wise formula's graph without "like", which may hold on to unused reductions."""
    if not any(value.op == "like" for value in walk(roots)):
        return roots
    bare = rewrite(roots, lambda old, args: args[0] if old.op == "like" else None)
    if reduces(bare):
        return roots
    extents = _extents("an activation", walk(roots))
    return bare if all(extents.get(root, Extent.FULL) is Extent.FULL for root in roots) else roots


def _extents(name: str, nodes: Sequence[Value]) -> dict[Value, Extent]:
    """The extent of each node that depends on an input."""
    extents: dict[Value, Extent] = {}
    for value in nodes:
        among = {extents[arg] for arg in value.args if arg in extents}
        is_new = is_reduction(value) or value.op == "count"
        if Extent.DROPPED in among and is_new:
            raise TypeError(f"{name} reduces a reduced value: all reductions must share one axis")
        if Extent.DROPPED in among and len(among) > 1:
            raise TypeError(
                f"{name} combines a reduced value with one that still has the axis: "
                "reduce with keepdims=True"
            )
        if is_new:
            extents[value] = Extent.KEPT if value.payload[1] else Extent.DROPPED
        elif value.op == "input" or among:
            extents[value] = among.pop() if len(among) == 1 else Extent.FULL
    return extents


def settle(
    name: str, roots: tuple[Value, ...], inputs: int
) -> tuple[tuple[Value, ...], Along | None]:
    """Splits a traced graph into its arithmetic and, if it reduces, the shapes as an `Along`."""
    nodes = walk(roots)
    extents = _extents(name, nodes)
    axes = sorted({v.payload[0] for v in nodes if is_reduction(v) or v.op == "count"})
    if len({axis < 0 for axis in axes}) < len(axes):
        raise TypeError(f"{name} reduces along the axes {axes}: all reductions must share one axis")

    def plain(old: Value, args: tuple[Value, ...]) -> Value | None:
        if old.op in ("like", "of_length"):
            return args[0]
        if not (is_reduction(old) or old.op == "count"):
            return None
        if extents.get(old.args[0]) is Extent.KEPT:  # its row has one element
            return {"count": number(1), "mean_error": number(0)}.get(old.op, args[0])
        return COUNT if old.op == "count" else node(old.op.replace("supremum", "amax"), *args)

    outputs = tuple(extents.get(root, Extent.FULL) for root in roots)
    has_max = any(value.op == "amax" for value in nodes)
    demands = [value for value in nodes if value.op == "of_length"]
    lengths = {value.payload for value in demands if extents.get(value) is not Extent.KEPT}
    along = Along(tuple(axes), (Extent.FULL,) * inputs, outputs, has_max, tuple(lengths))
    return rewrite(roots, plain), along if axes else None


def skipping(roots: Iterable[Value], is_left_out: Value) -> tuple[Value, ...]:
    """The graph with its reductions over only some of each row."""
    count = node("sum", where(is_left_out, 0, 1))

    def skip(old: Value, args: tuple[Value, ...]) -> Value | None:
        if not is_reduction(old):
            return count if old is COUNT else None
        if old.op == "amax":
            return node("amax", where(is_left_out, float("-inf"), args[0]))
        total = node("sum", where(is_left_out, 0, args[0]))
        if old.op != "mean_error":
            return total if old.op == "sum" else total / count
        return node("sum", where(is_left_out, 0, args[0] - total / count)) / count

    return rewrite(roots, skip)
