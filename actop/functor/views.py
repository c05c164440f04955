"""Views of a formula's inputs, by NumPy's basic indices.

An "index" node has an input or another such node as its argument, and an `Index` as its payload.
"""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from actop.functor.expression import Value, node, number, walk

Shape: TypeAlias = tuple[int, ...]
Slice: TypeAlias = tuple[int | None, int | None, int | None]  # a slice has no hash before 3.12
Index: TypeAlias = tuple[int | Slice | EllipsisType | None, ...]

ALL: Slice = None, None, None
UNKNOWN = -1
"""An extent that is not known yet, and is taken not to be 1."""

ONLY_INPUTS = (
    "an activation cannot index, unpack or take len() of a value that it computes: "
    "index the input, and compute with the result"
)


class Span(NamedTuple):
    """One axis of a view."""

    extent: int
    source: int | None = None  # the array's axis that it runs along
    step: int = 1
    is_whole: bool = True  # whether it has all of that axis, in order


class Selection(NamedTuple):
    spans: list[Span]
    starts: list[int]  # the position of the view's first element, along each of the array's axes

    @property
    def shape(self) -> Shape:
        return tuple(span.extent for span in self.spans)


class View(NamedTuple):
    """An array, by its place among others, and the indices to apply to it one after another."""

    place: int
    chain: tuple[Index, ...] = ()

    @classmethod
    def of(cls, value: Value) -> "View":
        base, chain = split(value)
        return cls(base.payload, chain)

    def then(self, index: Index) -> "View":
        return View(self.place, (*self.chain, index)) if index else self

    @property
    def is_whole(self) -> bool:
        """Whether it has every element in order, whatever the array's shape."""
        return all(entry in (ALL, None, ...) for index in self.chain for entry in index)

    def rank(self, rank: int) -> int:
        """How many axes it has, of an array with so many."""
        entries = [entry for index in self.chain for entry in index]
        return rank + entries.count(None) - sum(isinstance(entry, int) for entry in entries)

    def select(self, shape: Sequence[int], name: str = "an array") -> Selection:
        spans = [Span(extent, axis) for axis, extent in enumerate(shape)]
        starts = [0] * len(shape)
        for index in self.chain:
            spans = _select(spans, starts, index, f"{name} has shape {tuple(shape)}")
        return Selection(spans, starts)


def _select(spans: list[Span], starts: list[int], index: Index, described: str) -> list[Span]:
    """The axes after one more index. This moves `starts`."""
    if sum(entry not in (None, ...) for entry in index) > len(spans):
        raise IndexError(f"{described}, which is too few axes for the index {spelled(index)}")
    rest, result = iter(spans), []
    for entry in spread(index, len(spans)):
        span = Span(1) if entry is None else next(rest)
        if entry is None or entry == ALL:
            result.append(span)
            continue
        if span.extent == UNKNOWN:
            result += [span._replace(is_whole=False)] * isinstance(entry, tuple)
            continue
        if isinstance(entry, tuple):
            taken = range(span.extent)[slice(*entry)]
            first, is_whole = taken[0] if taken else 0, taken == range(span.extent)
            result.append(
                Span(len(taken), span.source, span.step * taken.step, span.is_whole and is_whole)
            )
        elif -span.extent <= entry < span.extent:
            first = entry if entry >= 0 else entry + span.extent
        else:
            raise IndexError(f"{described}, so the index {entry} is out of range")
        if span.source is not None:
            starts[span.source] += first * span.step
    return result


def spread(index: Index, rank: int) -> tuple[int | Slice | None, ...]:
    """An index without `...`, and with an entry for each of so many axes."""
    missing = [ALL] * (rank - sum(entry not in (None, ...) for entry in index))
    entries = index if ... in index else (*index, ...)
    return tuple(each for entry in entries for each in (missing if entry is ... else [entry]))


def in_python(index: Index) -> tuple[Any, ...]:
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in index)


def spelled(index: Index) -> str:
    def text(entry: Any) -> str:
        if isinstance(entry, tuple):
            return ":".join("" if each is None else str(each) for each in entry).removesuffix(":")
        return "..." if entry is ... else str(entry)

    return f"[{', '.join(map(text, index))}]"


def parsed(key: Any) -> Index:
    """What a formula wrote between the brackets, as an `Index`."""

    def whole_number(value: Any) -> int:
        with suppress(TypeError):
            if not (isinstance(value, bool) or getattr(value, "ndim", 0) > 0):
                return operator.index(value)
        raise TypeError(
            "an activation cannot use indexing by anything but constant ints, slices, None and "
            "...: np.where applies a mask, and np.take_along_axis an integer input"
        )

    def entry(value: Any) -> Any:
        if type(value) is not slice:
            return value if value is None or value is ... else whole_number(value)
        ends = value.start, value.stop, value.step
        return tuple(None if each is None else whole_number(each) for each in ends)

    index = tuple(map(entry, key if type(key) is tuple else (key,)))
    if index.count(...) > 1:
        raise IndexError("an index can have only one ...")
    return index


def with_axis(axis: int) -> Index:
    """The index that inserts an axis of length 1, which is then the axis of this number."""
    return (*[ALL] * axis, None) if axis >= 0 else (..., None, *[ALL] * (-axis - 1))


def indexed(value: Any, index: Index) -> Value:
    return node("index", number(value), payload=index)


def split(value: Value) -> tuple[Value, tuple[Index, ...]]:
    """What a node is a view of, and the indices that make it."""
    chain: tuple[Index, ...] = ()
    while value.op == "index":
        value, chain = value.args[0], (value.payload, *chain)
    return value, chain


def is_view(value: Value) -> bool:
    return value.op in ("input", "index")


def views_in(roots: Iterable[Value]) -> list[Value]:
    """The views that a graph reads. An input that it reads whole is one."""
    return list(filter(is_view, walk(roots, is_view)))
