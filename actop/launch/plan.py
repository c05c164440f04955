"""What planning a call leaves behind, and what it asks of a back end."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.launch.job import Grid, Tiling
from actop.launch.kernel import Kernel, Operand, RowScheme, Sums
from actop.launch.layout import Axis

Launch: TypeAlias = Callable[[bytes, int], object]
"""Starts a compiled function, given its argument words and the number of tasks."""

Allocator: TypeAlias = Callable[[Any], Any]
"""Makes an array, given the input that it takes after."""

NOWHERE = -1
"""The place of an operand that has no memory, and whose address is zero."""


class Step(NamedTuple):
    """One launch of a kernel of actop's."""

    launch: Launch
    job: bytes  # to which each call adds its arrays' addresses, and its parameters
    operands: bytes  # a word each: its place among the call's inputs, results and scratch
    # For a plan with a growing axis: the extent that `job` is for, and each word's slope in it.
    growth: bytes = b""


class LibraryStep(NamedTuple):
    """Work that a Python function hands to an array library, such as a product by BLAS."""

    function: Callable[..., Any]  # takes the call's operation, and then the operands' arrays
    operands: bytes  # as a `Step`'s
    makes: int | None = None  # the place of the array that the function allocates and returns
    nbytes: int = 0  # of that array


Origin: TypeAlias = tuple[Allocator, int] | Literal[False] | None
"""An allocator and its input's place; False for an array that a step makes; None for `out`."""


class Plan(NamedTuple):
    """All that a checked call does. `native.short_path` runs it."""

    steps: tuple[Step | LibraryStep, ...]
    origins: tuple[Origin, ...]  # of each result, and then of each scratch buffer
    results: int = 1
    # These get the results before they are written, and what the call would return, to replace it.
    before: Callable[[tuple[Any, ...]], object] | None = None
    after: Callable[[Any], Any] | None = None


class Rows(NamedTuple):
    """Work for one kernel with reductions."""

    program: Program
    precision: Precision
    along: Axis
    outer: list[Axis]  # outermost first
    operands: list[Operand]  # as they are met along a row
    per_row: tuple[int, ...]  # the operands that are the same along a row
    is_seldom_read: bool = False  # whether only unusual rows are read; some kernel is then required

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.outer)

    @property
    def shared(self) -> tuple[int, ...]:
        """The operands that move along a row and are the same for all rows, as weights are."""
        places = (i for i in range(len(self.operands)) if i not in self.per_row and self.rows > 1)
        return tuple(i for i in places if not any(axis.strides[i] for axis in self.outer))

    @property
    def has_sums(self) -> bool:
        """Whether an output is summed over all rows. Each task has a row of scratch for it."""
        return any(operand.summed for operand in self.operands)

    def contiguous(self, axis: Axis) -> list[int]:
        """Lists the operands that are not broadcast, and are contiguous along this axis."""
        places = (i for i in range(len(self.operands)) if i not in (*self.per_row, *self.shared))
        return [i for i in places if axis.strides[i] == self.operands[i].itemsize]

    @property
    def runs_across(self) -> bool:
        """Whether memory runs from row to row, as it does for a first axis."""
        across = self.outer[-1]
        return across.extent > 1 and len(self.contiguous(across)) > len(self.contiguous(self.along))

    def kernel(self, grid: Grid, sums: Sums, scheme: RowScheme) -> Kernel:
        operands = tuple(map(Operand.at_stride, self.operands, grid.inner.strides))
        return Kernel(self.program, self.precision, operands, sums, *grid.room, scheme=scheme)


class Backend(Protocol):
    has_approximate_instructions: bool
    streaming_bytes: float  # a result this large gets non-temporal stores
    most_partials: float  # more rows of partial sums than this are added up by a row kernel

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling: ...

    def row_kernel(self, rows: Rows) -> tuple[Kernel, list[int]] | None:
        """Gives a kernel and its job, or None if the work is better done in more launches."""
        ...

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        """Compiles a kernel, and gives its launch for jobs like this, of about `size` elements."""
        ...
