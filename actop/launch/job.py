"""A job: the words that tell a kernel what to work on, packed in Python, read in generated code.

The work is a grid of rows and columns. A task is a tile of columns, in one group (a position on
the kept outer axes) and one part (a run of rows along the summed outer axes). Each task writes
its own piece of any sum, so the result does not depend on who runs which task.
"""

import copy
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, Known
from actop.codegen.builder import F64, Code, Int, IntLike
from actop.codegen.storage import NUMBER
from actop.functor.expression import Value
from actop.launch.kernel import Access, Kernel, Sums
from actop.launch.layout import Axis

_ENDLESS = 2**62
Load = Callable[[Int, str], ir.Value]  # reads one element of a dtype


class Field(IntEnum):
    """The first words of a job. After ADDRESSES come parameters, strides and axes."""

    COLUMNS = 0
    TILE = 1
    TILES = 2
    GROUPS = 3
    ROWS = 4
    PART_ROWS = 5
    TASKS = 6
    TEAM_SHIFT = 7
    ADDRESSES = 8


class Tiling(NamedTuple):
    tile: int  # columns in a task
    part_rows: int = 1  # rows in a task
    team_shift: int = 0  # on a GPU, 2^this threads share a task


@dataclass(frozen=True)
class Grid:
    inner: Axis
    kept: Sequence[Axis] = ()  # outermost first
    summed: Sequence[Axis] = ()

    @property
    def columns(self) -> int:
        return self.inner.extent

    @property
    def groups(self) -> int:
        return math.prod(axis.extent for axis in self.kept)

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.summed)

    @property
    def size(self) -> int:
        return self.columns * self.groups * self.rows

    @property
    def room(self) -> tuple[int, int]:
        """For the kept and the summed axes: in threes, so that a new rank seldom compiles."""
        return ceil_div(len(self.kept), 3) * 3, ceil_div(len(self.summed), 3) * 3


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack(kernel: Kernel, grid: Grid, tiling: Tiling, piece_stride: int = 0) -> list[int]:
    """A job's words, with room for the addresses and parameters that each call fills in."""
    operands = len(kernel.operands)
    tiles, parts = ceil_div(grid.columns, tiling.tile), ceil_div(grid.rows, tiling.part_rows)
    fields = {
        Field.COLUMNS: grid.columns,
        Field.TILE: tiling.tile,
        Field.TILES: tiles,
        Field.GROUPS: grid.groups,
        Field.ROWS: grid.rows,
        Field.PART_ROWS: tiling.part_rows,
        Field.TASKS: tiles * grid.groups * parts,
        Field.TEAM_SHIFT: tiling.team_shift,
    }
    words = [fields[field] for field in sorted(fields)]
    words += [0] * (operands + kernel.program.parameters)
    words += [piece_stride, *grid.inner.strides]
    # No position passes the end of the outermost axis, and so `resize` need not change its extent.
    kept = [*(axis._replace(extent=_ENDLESS) for axis in grid.kept[:1]), *grid.kept[1:]]
    for axes, room in ((kept, kernel.kept_axes), (grid.summed, kernel.summed_axes)):
        for axis in [*reversed(axes), *[Axis(1, (0,) * operands)] * (room - len(axes))]:
            words += [axis.extent, *axis.strides]
    return words


def to_bytes(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def resize(code: Code, words: Int, size: Int) -> None:
    """Emits the stretching of a job without sums to `size` elements, along its outermost axis."""
    columns, tile, groups = (code.word(words, f) for f in (Field.COLUMNS, Field.TILE, Field.GROUPS))
    columns = code.choose(groups == 1, size, columns)
    tiles, groups = columns.ceil_div(tile), code.divmod(size, columns)[0]
    fields = {
        Field.COLUMNS: columns,
        Field.TILES: tiles,
        Field.GROUPS: groups,
        Field.TASKS: tiles * groups,
    }
    for field, value in fields.items():
        code.set_word(words, field, value)


def length(kernel: Kernel) -> int:
    return len(pack(kernel, Grid(Axis(1, (0,) * len(kernel.operands))), Tiling(1)))


class Job:
    """A job as generated code sees it. `word` emits a read of one word."""

    def __init__(self, code: Code, kernel: Kernel, word: Callable[[int], Int]) -> None:
        self.code, self.kernel = code, kernel
        words = iter([word(index) for index in range(length(kernel))])
        operands = len(kernel.operands)

        def take(count: int) -> list[Int]:
            return [next(words) for _ in range(count)]

        self.fields = dict(zip(Field, take(Field.ADDRESSES), strict=False))
        self.addresses = take(operands)
        self.parameters: list[ir.Value] = [
            code.builder.bitcast(bits.ir, F64) for bits in take(kernel.program.parameters)
        ]
        self.piece_stride, *self._strides = take(1 + operands)
        self.kept = [take(1 + operands) for _ in range(kernel.kept_axes)]
        self.summed = [take(1 + operands) for _ in range(kernel.summed_axes)]

    def __getitem__(self, field: Field) -> Int:
        return self.fields[field]

    def stride(self, index: int) -> IntLike:
        """Bytes from one column to the next."""
        operand = self.kernel.operands[index]
        return operand.itemsize if operand.access is Access.CONTIGUOUS else self._strides[index]

    def for_kernel(self, kernel: Kernel) -> "Job":
        """The same words, for code that meets the operands in another way."""
        job = copy.copy(self)
        job.kernel = kernel
        return job

    def leaf(self, math: Arithmetic, value: Value, row: list[Int], load: Load) -> ir.Value:
        """A parameter, or an input that is the same along a row, as a scalar."""
        if value.op == "parameter":
            return math.convert(self.parameters[value.payload])
        word, dtype = row[value.payload], self.kernel.operands[value.payload].dtype
        if dtype == NUMBER:
            return math.convert(self.code.builder.bitcast(word.ir, F64))
        return load(word, dtype)

    def row_constants(self, math: Arithmetic, row: list[Int], load: Load) -> Known:
        """Computes all that is the same along a row."""
        nodes = self.kernel.row_constants()
        known = {v: self.leaf(math, v, row, load) for v in nodes if v.op in ("input", "parameter")}
        math.evaluate(nodes, known)
        return known

    def is_broadcast(self, index: int) -> Int:
        """Whether neighbouring rows read the same elements of this operand."""
        axes = self.summed or self.kept
        return (axes[0][1 + index] if axes else self.code.integer(1)) == 0

    def advance(self, addresses: list[Int], axes: list[list[Int]], position: Int) -> list[Int]:
        """The addresses moved to the element with this number in the nest of `axes`."""
        if not axes:
            return addresses
        (extent, *strides), code = axes[0], self.code
        starts, index = [code.variable(a) for a in addresses], code.variable(position)
        if outer := axes[1:]:
            with code.when(position >= extent):  # so that a spare axis costs no division
                carry = position // extent
                index.value -= carry * extent
                for start, moved in zip(starts, self.advance(addresses, outer, carry), strict=True):
                    start.value = moved
        return _moved([start.value for start in starts], strides, index.value)


def _moved(addresses: list[Int], strides: list[Int], steps: Int) -> list[Int]:
    return [address + steps * stride for address, stride in zip(addresses, strides, strict=True)]


class Row(NamedTuple):
    addresses: list[Int]  # of each operand at column zero
    following: list[Int]  # the same for the task's next row if that is one stride on, else for this


class Task:
    def __init__(self, job: Job, index: Int) -> None:
        self.job = job
        code, sums = job.code, job.kernel.sums
        self._tile, group, self._part = index, code.integer(0), code.integer(0)
        if not job.kernel.is_flat:
            group, self._tile = code.divmod(index, job[Field.TILES])
        if sums is not Sums.NONE:
            self._part, group = code.divmod(group, job[Field.GROUPS])
        self.addresses = job.advance(job.addresses, job.kept, group)

    def row_range(self) -> tuple[Int, Int]:
        first = self._part * self.job[Field.PART_ROWS]
        return first, (first + self.job[Field.PART_ROWS]).min(self.job[Field.ROWS])

    @contextmanager
    def rows(self) -> Iterator[Row]:
        """Loops over the task's rows."""
        job = self.job
        if not job.summed:
            yield Row(self.addresses, self.addresses)
            return
        code, (extent, *strides) = job.code, job.summed[0]
        first, last = self.row_range()
        row = code.variable(first)
        # Along the innermost summed axis a row is one stride on, with no division to find it.
        with code.loop_while(lambda: row.value < last):
            starts = job.advance(self.addresses, job.summed, row.value)
            count = (extent - code.divmod(row.value, extent)[1]).min(last - row.value)
            with code.range(0, count) as step:
                steps = step, (step + 1).min(count - 1)
                yield Row(*(_moved(starts, strides, taken) for taken in steps))
            row.value += count

    def columns(self, skew: IntLike = 0, tiles: IntLike = 1) -> tuple[Int, Int]:
        """(begin, end) of this tile and those after it. A skew makes the first begin negative."""
        job, after = self.job, self._tile + tiles
        is_last = after >= job[Field.TILES]
        end = job.code.choose(is_last, job[Field.COLUMNS], after * job[Field.TILE] - skew)
        return self._tile * job[Field.TILE] - skew, end

    def skew(self, row: list[Int], lanes: int) -> IntLike:
        """How far left to shift the columns for stores of `lanes` elements to be aligned."""
        kernel = self.job.kernel
        first = kernel.program.inputs
        # A sum's order, and with it its bits, must not depend on an address.
        if kernel.sums is not Sums.NONE or kernel.operands[first].access is not Access.CONTIGUOUS:
            return 0
        return (row[first] // kernel.operands[first].itemsize) & (lanes - 1)

    def sum_address(self, index: int) -> Int:
        """Where this task's piece of a summed output goes."""
        job, piece = self.job, self._part
        if job.kernel.sums is Sums.ROWS:
            piece = piece * job[Field.TILES] + self._tile
        return self.addresses[index] + piece * job.piece_stride
