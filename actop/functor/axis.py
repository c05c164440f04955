"""Reductions, and the other nodes that tell of shapes.

In a traced graph every node has the shape that NumPy would give it. A reduction's payload is then
(axis, keepdims), and some operations tell only of shapes:

- "like" broadcasts its first argument with the others.
- "of_length" demands that the last axes have the extents in its payload.
- "squeeze" is a reduction that demands rows of one element.
- "is_picked" (x, index) holds at the element of each row of x that the index names.
- "total" is the sum of a whole array of values per row, which only a built-in may take.
- "indexes" marks a formula that has indexed or measured an input.

`sections` takes all that out. In a program, a reduction then stands for its row's value at every
position of the row.
"""

from collections.abc import Iterable
from typing import NamedTuple

from actop.functor.expression import Value, node, number, rewrite, truth_of, walk, where
from actop.functor.views import views_in

# A "supremum" is an "amax" that is -inf for an empty row. Only a trace tells them apart.
REDUCTIONS = ("sum", "mean", "mean_error", "amax", "supremum")
COLLAPSING = (*REDUCTIONS, "count", "squeeze")
"""The traced operations that give one value for each row."""
MARKS = ("like", "of_length", "indexes")
"""The traced operations whose value is that of their first argument."""
COUNT = node("count")
"""The length of a row."""
POSITION = node("position")
"""An element's position in its row."""


class Pick(NamedTuple):
    """An input that names one element of each row."""

    place: int
    axis: int  # counted from the end; any other axis of the row has length 1
    wraps: bool  # whether a negative index counts from the end
    ignored: int | None  # a value that names no element, and is no error


class Along(NamedTuple):
    """How a program with reductions meets its arrays, which broadcast together."""

    axes: tuple[int, ...]  # counted from the end, so that a batch in front changes nothing
    row_inputs: tuple[int, ...] = ()  # the inputs that are sure to have one value for each row
    row_outputs: tuple[int, ...] = ()  # the outputs that have one value for each row
    picks: tuple[Pick, ...] = ()

    def after(self, count: int, of_rows: Iterable[int]) -> "Along":
        """This with so many more inputs in front, of which some have one value for each row."""
        return self._replace(
            row_inputs=(*of_rows, *(place + count for place in self.row_inputs)),
            picks=tuple(pick._replace(place=pick.place + count) for pick in self.picks),
        )


def is_reduction(value: Value) -> bool:
    return value.op in REDUCTIONS


def reduces(roots: Iterable[Value]) -> bool:
    return any(value.op in COLLAPSING for value in walk(roots))


def is_shaped(roots: Iterable[Value]) -> bool:
    """Whether a traced graph reduces or indexes, so that its inputs do not simply broadcast."""
    return any(value.op in (*COLLAPSING, "index", "indexes") for value in walk(roots))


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


def as_indexing(roots: tuple[Value, ...], read: Iterable[Value]) -> tuple[Value, ...]:
    """The outputs of an element-wise formula that indexes: each has the shape of all it reads."""
    views = views_in(read)
    return tuple(node("indexes", node("like", root, *views)) for root in roots)


def without_marks(roots: Iterable[Value]) -> tuple[Value, ...]:
    return rewrite(roots, lambda old, args: args[0] if old.op in MARKS else None)


def without_idle_shapes(roots: tuple[Value, ...]) -> tuple[Value, ...]:
    """An element-wise formula's graph without "like", which may hold on to unused reductions."""
    nodes = walk(roots)
    if not any(value.op == "like" for value in nodes):
        return roots
    bare, rows = without_marks(roots), [value for value in nodes if value.op in COLLAPSING]
    if is_shaped(bare) or any(value.op in ("index", "indexes") for value in nodes):
        return roots
    inputs = {value for value in nodes if value.op == "input"}
    are_whole = (inputs <= set(walk([root], set(rows).__contains__)) for root in roots)
    return bare if not rows or (all(are_whole) and all(v.payload[1] for v in rows)) else roots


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
