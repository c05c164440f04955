"""A job: the words that tell a kernel what to work on, packed in Python, read in generated code.

The work is a grid of rows and columns. A task is a tile of columns, in one group (a position on
the kept outer axes) and one part (a range of rows along the summed outer axes). Each task writes
its own partial sums, so the result does not depend on which thread runs which task.
"""

import copy
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, Code, Int, IntLike, Variables
from actop.codegen.storage import NUMBER, Storage
from actop.functor.expression import Value
from actop.launch.kernel import Access, Kernel, Sums
from actop.launch.layout import Axis

_ENDLESS = 2**62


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
        """The counts of kept and summed axes, rounded up so that a new rank seldom compiles."""
        return ceil_div(len(self.kept), 3) * 3, ceil_div(len(self.summed), 3) * 3


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack(kernel: Kernel, grid: Grid, tiling: Tiling, partial_stride: int = 0) -> list[int]:
    """Lays out a job's words, with room for the addresses and parameters of each call."""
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
    words += [partial_stride, *grid.inner.strides]
    # No position passes the end of the outermost axis, and so `resize` need not change its extent.
    kept = [*(axis._replace(extent=_ENDLESS) for axis in grid.kept[:1]), *grid.kept[1:]]
    for axes, room in ((kept, kernel.kept_axes), (grid.summed, kernel.summed_axes)):
        for axis in [*reversed(axes), *[Axis(1, (0,) * operands)] * (room - len(axes))]:
            words += [axis.extent, *axis.strides]
    return words


def to_bytes(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def float_word(value: float) -> int:
    word: int = struct.unpack("q", struct.pack("d", value))[0]
    return word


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
    """A job as generated code sees it."""

    def __init__(self, code: Code, kernel: Kernel, words: Iterator[Int]) -> None:
        """Takes the job from `words`, and leaves there any words that follow it."""
        self.code, self.kernel = code, kernel
        operands = len(kernel.operands)

        def take(count: int) -> list[Int]:
            return [next(words) for _ in range(count)]

        self.fields = dict(zip(Field, take(Field.ADDRESSES), strict=False))
        self.addresses = take(operands)
        self.parameters: list[ir.Value] = [
            code.builder.bitcast(bits.ir, F64) for bits in take(kernel.program.parameters)
        ]
        self.partial_stride, *self._strides = take(1 + operands)
        self.kept = [take(1 + operands) for _ in range(kernel.kept_axes)]
        self.summed = [take(1 + operands) for _ in range(kernel.summed_axes)]

    def __getitem__(self, field: Field) -> Int:
        return self.fields[field]

    def stride(self, index: int) -> IntLike:
        """Gives an operand's stride from one column to the next, in bytes."""
        operand = self.kernel.operands[index]
        return operand.itemsize if operand.access is Access.CONTIGUOUS else self._strides[index]

    def as_contiguous(self) -> "Job":
        """Gives this job with all operands contiguous, for loads that run along another axis."""
        job = copy.copy(self)
        operands = (each._replace(access=Access.CONTIGUOUS) for each in self.kernel.operands)
        job.kernel = replace(self.kernel, operands=tuple(operands))
        return job

    def leaf(self, math: Storage, value: Value, row: list[Int]) -> ir.Value:
        """Loads a parameter, or an input that is the same along a row, as a scalar."""
        if value.op == "parameter":
            return math.convert(self.parameters[value.payload])
        word, dtype = row[value.payload], self.kernel.operands[value.payload].dtype
        if dtype == NUMBER:
            return math.convert(self.code.builder.bitcast(word.ir, F64))
        return math.load(word, dtype)

    def row_constants(self, math: Storage, row: list[Int]) -> Known:
        """Computes every node that is the same along a row."""
        nodes = self.kernel.row_constants()
        known = {v: self.leaf(math, v, row) for v in nodes if v.op in ("input", "parameter")}
        math.evaluate(nodes, known)
        return known

    def is_broadcast(self, index: int) -> Int:
        """Tells whether neighbouring rows read the same elements of this operand."""
        axes = self.summed or self.kept
        return (axes[0][1 + index] if axes else self.code.integer(1)) == 0

    def advance(self, addresses: list[Int], axes: list[list[Int]], position: Int) -> list[Int]:
        """Moves the addresses to the element that has this flat index in the nest of `axes`."""
        if not axes:
            return addresses
        (extent, *strides), code = axes[0], self.code
        starts, index = Variables(code, [a.ir for a in addresses]), code.variable(position)
        if outer := axes[1:]:
            with code.when(position >= extent):  # so that a spare axis costs no division
                carry = position // extent
                index.value -= carry * extent
                starts.set(each.ir for each in self.advance(addresses, outer, carry))
        return moved([start.value for start in starts.each], strides, index.value)


def moved(addresses: list[Int], strides: list[Int], steps: Int) -> list[Int]:
    """Moves each operand's address by `steps` of its stride."""
    return [address + steps * stride for address, stride in zip(addresses, strides, strict=True)]


class Row(NamedTuple):
    addresses: list[Int]  # of each operand at column zero
    following: list[Int]  # those of the task's next row if it is one stride on, or else `addresses`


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
                yield Row(*(moved(starts, strides, taken) for taken in steps))
            row.value += count

    def columns(self, skew: IntLike = 0, tiles: IntLike = 1) -> tuple[Int, Int]:
        """Gives the column range of `tiles` tiles from this one on, shifted left by `skew`."""
        job, after = self.job, self._tile + tiles
        is_last = after >= job[Field.TILES]
        end = job.code.choose(is_last, job[Field.COLUMNS], after * job[Field.TILE] - skew)
        return self._tile * job[Field.TILE] - skew, end

    def skew(self, row: list[Int], lanes: int) -> IntLike:
        """Gives the leftward shift of the columns that aligns stores of `lanes` elements."""
        kernel = self.job.kernel
        first = kernel.program.inputs
        # A sum's order, and with it its bits, must not depend on an address.
        if kernel.sums is not Sums.NONE or kernel.operands[first].access is not Access.CONTIGUOUS:
            return 0
        return (row[first] // kernel.operands[first].itemsize) & (lanes - 1)

    def sum_address(self, index: int) -> Int:
        """Gives the address of this task's partial sum for a summed output."""
        job, partial = self.job, self._part
        if job.kernel.sums is Sums.ROWS:
            partial = partial * job[Field.TILES] + self._tile
        return self.addresses[index] + partial * job.partial_stride
