"""The CPU's GEMM, a @ b with an epilogue, which packs and blocks around the micro-kernel.

A task is some rows of some *panels*, which are NR columns wide. The operands are a, b, the
epilogue's inputs and the result. A `Depth` follows the job.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import Int
from actop.kernels.toolkit import words
from actop.kernels.toolkit.coding import Coding
from actop.kernels.toolkit.cpu_microkernel import (
    Order,
    Tile,
    broadcast_loader,
    panel_loader,
    strided_walk,
    unrolled_walk,
)
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import Vectors, prefetch_lines
from actop.kernels.toolkit.epilogue import finish_vectors
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Field, Task, moved
from actop.launch.kernel import Access

A, B = 0, 1
_AHEAD = 12  # steps of K to prefetch, where their stride is too long for the processor's prefetch
_BAND = 8  # tiles whose rows of a are packed together, so that whole cache lines are used


class Packing(Enum):
    """How b lies in memory, which decides how its panels are packed."""

    ALONG_ROWS = "b is contiguous along N."
    ALONG_COLUMNS = "b is contiguous along K, and is transposed as it is packed."
    STRIDED = "b is contiguous along neither axis."
    # These serve so few rows that packing would cost as much as multiplying.
    DOTS = "Both operands are contiguous along K, so each result is a dot product."
    STREAMED = "b is contiguous along N, and a few of its rows at a time are read where they lie."


class Scheme(NamedTuple):
    packing: Packing
    rows: int  # MR
    vectors: int  # NR, in vectors
    is_a_dense: bool  # whether a is contiguous along K
    packs_a: bool = False  # whether a is packed too, which needs it to be contiguous along M
    has_panels: bool = False  # whether a task has several; the loop costs a tiny product a fifth
    coding: Coding | None = None  # of a quantized b, for `CodedProduct`
    group: int = 0  # as `Grouped` has it


class Depth(NamedTuple):
    """The axis that is summed over: its length, the length of its blocks, and its strides."""

    k: Any
    kc: Any
    a_stride: Any
    b_stride: Any


class _Panel(NamedTuple):
    column: Int  # the first
    packed: Int  # the address of its KC x NR block of b
    sums: Int


class Product(CpuThread[Scheme]):
    reads_subnormals = True

    def emit(self) -> None:
        code, job, scheme = self.code, self.job, self.scheme
        self.k, self.kc, a_stride, self.b_stride = words.read(Depth, self.words)
        self.a_stride = self.size if scheme.is_a_dense else a_stride
        self.width = scheme.vectors * self.lanes
        self.pitch = self.width * self.size  # bytes in a row of the panel, or of the sums
        self.row_strides, self.lengthwise = job.summed[0][1:], job.as_contiguous()
        is_packed, panels = scheme.packing is not Packing.DOTS, job[Field.TILE] // self.width
        # If K is a single block, no sums wait for the next, and so all tiles use the same memory.
        waiting = code.choose(self.kc < self.k, job[Field.PART_ROWS], 0)
        kept_rows = (waiting if is_packed else job[Field.PART_ROWS]) + scheme.rows
        self.sums_bytes = code.choose(waiting > 0, kept_rows * self.pitch, 0)  # for each panel
        self.panel_bytes = self.kc * (self.pitch * is_packed)
        self.strip_bytes = self.kc * (scheme.rows * self.size * scheme.packs_a)
        all_sums = (self.sums_bytes * panels).max(kept_rows * self.pitch)
        self.sums = self.scratch(all_sums + self.panel_bytes * panels + self.strip_bytes * _BAND)
        self.panels = self.sums + all_sums
        self.strips = self.panels + self.panel_bytes * panels
        self.prepare()
        with code.range(self.first_task, self.last_task) as index:
            task = Task(job, index)
            self.addresses, (self.first, self.last) = task.addresses, task.row_range()
            self.begin, self.end = task.columns()
            (self._tiles if is_packed else self.dots)()

    def prepare(self) -> None:
        """Emits what a subclass needs before its first task."""

    def row_of_a(self, row: Int) -> Int:
        """Gives the address of a row. Rows past the end repeat the last, and are never used."""
        return self.addresses[A] + row.min(self.last - 1) * self.row_strides[A]

    def column_of_b(self, column: Int) -> Int:
        return self.addresses[B] + column.min(self.job[Field.COLUMNS] - 1) * self.job.stride(B)

    @contextmanager
    def each_panel(self) -> Iterator[_Panel]:
        if not self.scheme.has_panels:
            yield _Panel(self.begin, self.panels, self.sums)
            return
        with self.code.range(0, (self.end - self.begin).ceil_div(self.width)) as index:
            places = self.panels + index * self.panel_bytes, self.sums + index * self.sums_bytes
            yield _Panel(self.begin + index * self.width, *places)

    def finish(self, first: Int, last: Int, column: Int, sums: Int) -> None:
        with self.code.range(first, last) as row:
            addresses = moved(self.addresses, self.row_strides, row)
            own, end = sums + (row - first) * self.pitch, self.job[Field.COLUMNS]
            finish_vectors(self, self.scheme.vectors, own, addresses, column, end)

    def _tiles(self) -> None:
        """Emits a task's tiles. Its panels stay in the L2 cache, and a tile's rows of a in L1."""
        code, height = self.code, self.scheme.rows
        with code.range(0, self.k, self.kc) as start:
            count = self.kc.min(self.k - start)
            self.pack_b(start, count)
            with code.range(self.first, self.last, height) as row:
                rows = [self.row_of_a(row + r) + start * self.a_stride for r in range(height)]
                if self.scheme.packs_a:
                    place = (row - self.first) // height & (_BAND - 1)
                    with code.when(place == 0):
                        self._pack_a(row, (row + height * _BAND).min(self.last), start, count)
                    strip = self.strips + place * self.strip_bytes
                    rows = [strip + r * self.size for r in range(height)]
                with self.each_panel() as panel:
                    self._visit(row, rows, panel, start, count)

    def _visit(self, row: Int, rows: list[Int], panel: _Panel, start: Int, count: Int) -> None:
        """Adds a block of K to one tile, and applies the epilogue after the last block."""
        code, height, is_last = self.code, len(rows), start + count == self.k
        kept = code.choose(count == self.k, 0, row - self.first)
        panel = panel._replace(sums=panel.sums + kept * self.pitch)
        end = (row + height).min(self.last)
        with code.when(is_last), code.range(row, end) as each:
            self._prefetch(-1, self.addresses[-1] + each * self.row_strides[-1], panel.column)
        if self.scheme.packing is Packing.STREAMED:
            self._stream(rows, panel, start, count)
        else:
            with code.when(start > 0):
                prefetch_lines(code, panel.sums, height * self.pitch)
            with code.either(end - row > height // 2, likely=True) as (tall, short):
                with tall:
                    self._tile(rows, panel, start, count)
                with short:
                    self._tile(rows[: height // 2], panel, start, count)
        with code.when(is_last):
            self.finish(row, end, panel.column, panel.sums)

    def _prefetch(self, index: int, row: Int, column: Int) -> None:
        """Prefetches a panel's columns in one row of an operand."""
        operand = self.job.kernel.operands[index]
        if operand.access is Access.CONTIGUOUS:
            start = row + column * operand.itemsize
            prefetch_lines(self.code, start, self.width * operand.itemsize)

    def _tile(self, rows: list[Int], panel: _Panel, start: Int, count: Int) -> None:
        math, tile = self.math, Tile(self.math, len(rows), self.scheme.vectors)
        stride = self.scheme.rows * self.size if self.scheme.packs_a else self.a_stride
        a, b = broadcast_loader(math, rows), panel_loader(math, panel.packed, tile.width)
        c = [panel.sums + r * self.pitch for r in range(len(rows))]
        with tile.stored_in(c, start > 0, Order.C_LAST):
            tile.multiply(unrolled_walk(self.code, count, stride), a, b)

    def _stream(self, rows: list[Int], panel: _Panel, start: Int, count: Int) -> None:
        code, columns, lanes = self.code, self.job[Field.COLUMNS], self.lanes
        c = [panel.sums + r * self.pitch for r in range(len(rows))]

        def multiply(end: Int | None) -> None:
            def load(offset: Int) -> list[list[ir.Value]]:
                row = self.addresses[B] + start * self.b_stride + offset
                self._prefetch(B, row + self.kc * self.b_stride, panel.column)
                starts = (panel.column + at for at in range(0, self.width, lanes))
                return [[Vectors(self.job, column, end).load(B, row) for column in starts]]

            tile = Tile(self.math, len(rows), self.scheme.vectors)
            strides = code.integer(self.a_stride), self.b_stride
            with tile.stored_in(c, start > 0, Order.C_LAST):
                walk = strided_walk(code, count, *strides, is_unrolled=False)
                tile.multiply(walk, broadcast_loader(self.math, rows), load)

        with code.either(panel.column + self.width <= columns) as branches:
            for branch, end in zip(branches, (None, columns), strict=True):
                with branch:
                    multiply(end)

    def _pack_a(self, top: Int, bottom: Int, start: Int, count: Int) -> None:
        """Packs a block of K of these rows into a KC x MR strip for each tile."""
        code, height, size = self.code, self.scheme.rows, self.size

        def copy(kind: ir.Type, source: Int, target: Int) -> None:
            code.store(target, code.load(source, kind, align=1), align=size)

        whole, together = (bottom - top) // height, ir.VectorType(self.math.element, height)
        with code.range(0, count) as k:
            offset, target = (start + k) * self.a_stride, self.strips + k * (height * size)
            source = self.row_of_a(top) + offset
            later = source + self.a_stride * _AHEAD
            prefetch_lines(code, later, _BAND * height * size + CACHE_LINE)
            with code.range(0, whole) as tile:
                copy(together, source + tile * (height * size), target + tile * self.strip_bytes)
            with code.when(top + whole * height < bottom), code.range(0, height) as r:
                source = self.row_of_a(top + whole * height + r) + offset
                copy(self.math.element, source, target + whole * self.strip_bytes + r * size)

    def pack_b(self, start: Int, count: Int) -> None:
        """Packs a block of K of the task's columns into its panels, in the type of the sums."""
        code, job, packing = self.code, self.job, self.scheme.packing
        if packing is Packing.STREAMED:
            return
        if packing is Packing.ALONG_ROWS:
            self._pack_rows(start, count)
            return
        whole = count & -self.lanes if packing is Packing.ALONG_COLUMNS else code.integer(0)
        with self.each_panel() as panel, code.range(0, self.width, self.lanes) as offset:
            if packing is Packing.ALONG_COLUMNS:
                self._pack_squares(panel, offset, start, whole)
            with code.range(offset, offset + self.lanes) as own, code.range(whole, count) as k:
                source = self.column_of_b(panel.column + own) + (start + k) * self.b_stride
                value = self.math.scalar.load(source, job.kernel.operands[B].dtype)
                code.store(panel.packed + k * self.pitch, value, own * self.size)

    def _pack_rows(self, start: Int, count: Int) -> None:
        """Packs a few rows of each panel at a time, so that b is read nearly in memory order."""
        code, columns = self.code, self.job[Field.COLUMNS]
        step = _AHEAD if self.scheme.has_panels else count
        with (
            code.range(0, count, step) as first,
            self.each_panel() as panel,
            code.either(panel.column + self.width <= columns) as branches,
        ):
            for branch, end in zip(branches, (None, columns), strict=True):
                with branch, code.range(first, count.min(first + step)) as k:
                    row = self.addresses[B] + (start + k) * self.b_stride
                    self._prefetch(B, row + self.b_stride * _AHEAD, panel.column)
                    for v in range(self.scheme.vectors):
                        part = Vectors(self.job, panel.column + v * self.lanes, end)
                        place = self.math.at(panel.packed + k * self.pitch, v * self.math.nbytes)
                        self.builder.store(part.load(B, row), place)

    def _pack_squares(self, panel: _Panel, offset: Int, start: Int, count: Int) -> None:
        columns = [self.column_of_b(panel.column + offset + lane) for lane in range(self.lanes)]
        with self.code.range(0, count, self.lanes) as k:
            part = Vectors(self.lengthwise, start + k)
            square = self.math.transposed([part.load(B, column) for column in columns])
            corner = panel.packed + k * self.pitch + offset * self.size
            for lane, vector in enumerate(square):
                self.builder.store(vector, self.math.at(corner, lane * self.pitch))

    def dots(self) -> None:
        """Emits a task's dot products. Some columns of b stay in L1 while all the rows go by."""
        code, height = self.code, self.scheme.rows
        across = min(self.lanes, processor().registers // 2 // height, 8)
        passes = (self.last - self.first).ceil_div(height)
        with code.range(0, self.end - self.begin, across) as offset:
            columns = [self.column_of_b(self.begin + offset + c) for c in range(across)]
            with code.range(self.first, self.last, height) as row:
                rows = [self.row_of_a(row + r) for r in range(height)]
                tile = self._dot_tile(rows, columns, (row - self.first) // height, passes)
                corner = self.sums + (row - self.first) * self.pitch + offset * self.size
                for r in range(height):
                    sums = self.math.lane_sums([own.each[r].get() for own in tile.rows])
                    code.store(corner, sums, r * self.pitch, align=self.size)
        self.finish(self.first, self.last, self.begin, self.sums)

    def _dot_tile(self, rows: list[Int], columns: list[Int], turn: Int, passes: Int) -> Tile:
        """Multiplies b.T by a.T with lanes along K, so each accumulator is one dot product."""
        code, whole, length = self.code, self.k & -self.lanes, self.k * self.b_stride
        to_next_tile = code.integer(self.job.stride(B)) * len(columns) - length
        pace = (self.b_stride * self.lanes).ceil_div(passes)
        coming = code.variable(to_next_tile + length + turn * (whole // self.lanes) * pace)

        def walk() -> Iterator[tuple[Vectors, Vectors]]:
            with code.range(0, whole, self.lanes) as k:
                if len(rows) == 1:  # bound by reading b, whose next columns the CPU cannot foresee
                    ahead = k * self.b_stride + _AHEAD * CACHE_LINE
                    ahead += code.choose(ahead < length, 0, to_next_tile)
                    for column in columns:
                        code.prefetch(column + ahead)
                else:  # each pass over these columns brings in its share of the next ones
                    for column in columns:
                        code.prefetch(column + coming.value, level=2)
                    coming.value += pace
                yield (part := Vectors(self.lengthwise, k)), part
            with code.when(whole < self.k):
                yield (part := Vectors(self.lengthwise, whole, self.k)), part

        tile = Tile(self.math, len(columns), len(rows))
        tile.multiply(
            walk(),
            lambda part: ([part.load(B, column)] for column in columns),
            lambda part: [[part.load(A, row) for row in rows]],
        )
        return tile
