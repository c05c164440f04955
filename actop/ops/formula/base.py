"""What the two operations of an operator have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

from actop.arrays.library import Array, Library, Shape
from actop.arrays.op import Op, as_tuple
from actop.functor.functor import Variant
from actop.functor.views import View
from actop.ops.formula.routine import Types

Numbers: TypeAlias = tuple[int | None, ...]
"""The number of each axis of an array, in a `Pairing`."""


class Reduction(NamedTuple):
    axes: Numbers  # of the array that it reduces
    along: list[int]  # counted from the end
    places: list[int]  # of the inputs under it, in the order that the formula reads them


class Pairing(NamedTuple):
    """A number for each axis of a call's arrays. Axes whose elements meet one to one share theirs.

    An axis has None if it is only indexed, or if it has length 1 and so meets anything.
    """

    inputs: list[Numbers]
    results: list[Numbers]
    reduced: set[int]  # the numbers of the axes that the formula reduces along
    outputs: list[Numbers]  # those of the forward call
    order: Sequence[int]  # the inputs as the formula reads them; none if it inserts axes by None
    kept: Sequence[Numbers] = ()  # for each output, the reduced axes that keepdims has left
    reductions: Sequence[Reduction] = ()
    reduced_early: Collection[int] = ()  # along which it reduces before all their inputs have met
    indexed: Collection[tuple[int, int]] = ()  # the (place, axis) in which positions count
    slices: Sequence[tuple[View, Numbers]] = ()  # the views with axes that no input has as they are


class FormulaOp(Op):
    """A formula's forward or one of its derivatives."""

    __slots__ = ("again",)

    @property
    @abstractmethod
    def like(self) -> tuple[int | None, ...]:
        """For each result, the input whose gradient it is, if any."""

    @property
    @abstractmethod
    def dys(self) -> int:
        """How many inputs in front are a caller's `dy`."""

    @property
    @abstractmethod
    def types(self) -> Types: ...

    @property
    @abstractmethod
    def variant(self) -> Variant | None:
        """That of the operator whose forward this is, if it is one."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.like)

    @abstractmethod
    def promoted(self, library: Library, inputs: Sequence[Array]) -> str:
        """Checks the inputs' dtypes, and gives the one that they promote to."""

    @abstractmethod
    def pairing(self, shapes: Sequence[Shape]) -> Pairing:
        """How the axes of inputs of these shapes meet. An extent may be `UNKNOWN`."""

    @abstractmethod
    def _changed(self, changes: dict[str, Any], again: Any) -> Self: ...

    def with_types(self, **changes: Any) -> Self:
        return self._changed(changes, self.again)

    def retyped(self, **changes: Any) -> Self:
        """Like `with_types`, but the calls that `again` makes get the changes too."""
        return self._changed(changes, self.again and partial(self.again, **changes))

    def in_double(self) -> Self:
        return self.with_types(in_double=True)

    def unrounded(self, places: tuple[int, ...]) -> Self:
        return self.with_types(unrounded=places)

    def on(self, *arrays: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls `again`, and returns the results in a tuple even if there is only one."""
        return as_tuple(self.again(*arrays, **keywords))
