"""The one protocol of all operations. Routing, autograd, `out` and the plan cache build on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

from actop.arrays.draft import Draft
from actop.arrays.library import Array, Library, Result, Shape
from actop.functor.precision import SINGLE
from actop.launch.native.short_path import Runnable


class Axes(NamedTuple):
    """A label for each axis of an operation's arrays, as in einsum."""

    inputs: list[tuple[str, ...]]
    result: tuple[str, ...]
    independent: set[str]  # the result's axes along which the call may be cut into blocks


class Op(Runnable, ABC):
    """An operation with all its arguments but the arrays.

    Operations that differ only in their float `parameters` share their `plans`.
    """

    __slots__ = ()

    count = 1  # of results
    keeps = 0  # how many of those, at the end, exist only for `backward` to take after the inputs
    takes_complex = False
    takes_any_size_in_torch = False  # whether `in_torch` serves arrays of other sizes too
    again: Any  # None, or the user's call as a function of other arrays, which pickles for Dask

    @property
    @abstractmethod
    def title(self) -> str:
        """The operation's name in errors and profiles."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The inputs' names, for errors."""

    @abstractmethod
    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        """Checks the inputs' shapes and dtypes, and describes the results. It reads no data."""

    @abstractmethod
    def add_steps(self, draft: Draft) -> bool:
        """Adds the steps that compute a checked call. Returns whether they serve other sizes."""

    @abstractmethod
    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        """A function `(op, *inputs)` that makes this call in operations that torch can follow.

        It serves autograd, `torch.func`, the compiler and the exporters.
        """

    @abstractmethod
    def in_double(self) -> Self:
        """This operation with its formula computed in float64."""

    def backward(self, wanted: tuple[int, ...]) -> Op:
        """The operation that takes `dy` and then the inputs, and gives the wanted gradients."""
        raise TypeError(f"{self.title} has no gradient")

    def read_once(self, shapes: Sequence[Shape]) -> Collection[int]:
        """The places of the inputs that `out` may overwrite in place. Others are copied first."""
        return ()

    def axes(self, shapes: Sequence[Shape]) -> Axes | None:
        """How the axes of inputs of these shapes meet. Without this, Dask arrays are refused."""
        return None

    def unrounded(self, places: tuple[int, ...]) -> Op:
        """This operation with some results kept wide, because they will be rounded to `out`."""
        return self

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        """This operation, in float64 if one of the inputs is a number too large for float32."""
        sizes = [abs(value) for value in inputs if isinstance(value, int | float)]
        return self if all(size < 1 or SINGLE.holds(size) for size in sizes) else self.in_double()


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def as_returned(results: Sequence[Any]) -> Any:
    """Results as a call returns them: in a tuple, unless there is only one."""
    return tuple(results) if len(results) > 1 else results[0]
