"""The CPU kernel for a @ b and its epilogue. A task is some rows of some panels of columns.

Its operands are a, b, the epilogue's inputs and the result. After the job's own words come `Depth`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, type_suffix
from actop.codegen.builder import I32, Code, Int, IntLike, Variable
from actop.kernels.toolkit import cpu_function, cpu_scratch
from actop.kernels.toolkit.cpu_vectors import Vectors, load_scalar, transposed
from actop.kernels.toolkit.epilogue import emit_epilogue
from actop.launch import jit
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.status import DONE
from actop.launch.job import Field, Job, Task, length
from actop.launch.kernel import Access, Kernel

_A, _B = 0, 1
_UNROLLED = 4  # terms
_AHEAD = 12  # terms of an operand, where they lie too far apart for the processor to foresee
_BAND = 8  # tiles whose rows of a are packed together, so that whole cache lines are used


class Packing(Enum):
    # The panel of b is packed, and a tile adds an element of a times a row of that. b's memory:
    ALONG_ROWS = "runs along its rows"
    ALONG_COLUMNS = "runs down its columns"
    STRIDED = "does neither"
    # For so few rows that packing would cost as much as multiplying, lanes run along the sum.
    DOTS = "and a's both run along the sum"


class Scheme(NamedTuple):
    packing: Packing
    rows: int  # of the register tile
    vectors: int  # across a panel
    is_a_dense: bool  # whether a's memory runs along the sum
    packs_a: bool = False  # whose memory then runs down its columns
    has_panels: bool = False  # whether a task has several; the loop costs a tiny product a fifth


class Depth(NamedTuple):
    """The sum's axis."""

    terms: int
    at_a_time: int
    a_stride: int
    b_stride: int


class _Panel(NamedTuple):
    """A register tile's width of columns."""

    column: Int  # the first
    packed: Int  # the address of its terms of b
    sums: Int


def address(kernel: Kernel, scheme: Scheme) -> int:
    def emit(code: Code) -> None:
        _Product(code, kernel, scheme).emit()

    # A subnormal operand may meet a huge one, so only results are flushed.
    define = partial(cpu_function.define, emit, flushes=kernel.flushes, reads_subnormals=True)
    return jit.function((kernel.key, scheme), define)


class _Product:
    def __init__(self, code: Code, kernel: Kernel, scheme: Scheme) -> None:
        self.code, self.builder, self.scheme = code, code.builder, scheme
        word = partial(code.word, code.arguments[0])
        self.job, self.size = Job(code, kernel, word), kernel.precision.bits // 8
        self.lanes = processor().vector_bytes // self.size
        self.math = Arithmetic(code, kernel.precision, self.lanes)
        self.scalar = Arithmetic(code, kernel.precision)
        words = (word(length(kernel) + place) for place in range(len(Depth._fields)))
        self.terms, self.at_a_time, a_stride, self.b_stride = words
        self.a_stride = self.size if scheme.is_a_dense else a_stride
        self.width = scheme.vectors * self.lanes
        self.pitch = self.width * self.size  # bytes in a row of the panel, or of the sums
        self.row_strides = self.job.summed[0][1:]
        # The same job, for loads that run along the sum.
        dense = [operand._replace(access=Access.CONTIGUOUS) for operand in kernel.operands]
        self.lengthwise = self.job.for_kernel(replace(kernel, operands=tuple(dense)))

    def emit(self) -> None:
        code, job = self.code, self.job
        is_packed, panels = self.scheme.packing is not Packing.DOTS, job[Field.TILE] // self.width
        # Sums that are finished at one visit never wait, and so all tiles use the same memory.
        waiting = code.choose(self.at_a_time < self.terms, job[Field.PART_ROWS], 0)
        kept_rows = (waiting if is_packed else job[Field.PART_ROWS]) + self.scheme.rows
        self.sums_bytes = code.choose(waiting > 0, kept_rows * self.pitch, 0)  # for each panel
        self.panel_bytes = self.at_a_time * (self.pitch * is_packed)
        self.strip_bytes = self.at_a_time * (self.scheme.rows * self.size * self.scheme.packs_a)
        all_sums = (self.sums_bytes * panels).max(kept_rows * self.pitch)
        size = all_sums + self.panel_bytes * panels + self.strip_bytes * _BAND
        self.sums = cpu_scratch.take(code, size)
        self.panels = self.sums + all_sums
        self.strips = self.panels + self.panel_bytes * panels
        with code.range(*code.arguments[1:]) as index:
            task = Task(job, index)
            self.addresses, (self.first, self.last) = task.addresses, task.row_range()
            self.begin, self.end = task.columns()
            if self.scheme.packing is Packing.DOTS:
                self._dots()
            else:
                self._tiles()
        code.give(DONE)

    def _fma(self, a: ir.Value, b: ir.Value, total: Variable) -> None:
        name = f"llvm.fma.{type_suffix(self.math.type)}"
        total.set(self.code.call(name, self.math.type, a, b, total.get()))

    def _place(self, address: Int, vector: IntLike = 0) -> ir.Value:
        return self.code.pointer(address, self.math.type, vector * (self.lanes * self.size))

    def _row_of_a(self, row: Int) -> Int:
        """Past the last row it is the last again, whose sums are never used."""
        return self.addresses[_A] + row.min(self.last - 1) * self.row_strides[_A]

    def _column_of_b(self, column: Int) -> Int:
        return self.addresses[_B] + column.min(self.job[Field.COLUMNS] - 1) * self.job.stride(_B)

    @contextmanager
    def _each_panel(self) -> Iterator[_Panel]:
        if not self.scheme.has_panels:
            yield _Panel(self.begin, self.panels, self.sums)
            return
        with self.code.range(0, (self.end - self.begin).ceil_div(self.width)) as index:
            places = self.panels + index * self.panel_bytes, self.sums + index * self.sums_bytes
            yield _Panel(self.begin + index * self.width, *places)

    def _finish(self, first: Int, last: Int, column: Int, sums: Int) -> None:
        with self.code.range(first, last) as row:
            pairs = zip(self.addresses, self.row_strides, strict=True)
            addresses = [address + row * stride for address, stride in pairs]
            own = sums + (row - first) * self.pitch
            columns = column, self.job[Field.COLUMNS]
            emit_epilogue(self.job, self.math, self.scheme.vectors, own, addresses, *columns)

    def _tiles(self) -> None:
        """The panels stay in the L2 cache, and a tile's rows of a in L1 while they all go by."""
        code, height = self.code, self.scheme.rows
        with code.range(0, self.terms, self.at_a_time) as start:
            count = self.at_a_time.min(self.terms - start)
            self._pack_b(start, count)
            with code.range(self.first, self.last, height) as row:
                rows = [self._row_of_a(row + r) + start * self.a_stride for r in range(height)]
                if self.scheme.packs_a:
                    place = (row - self.first) // height & (_BAND - 1)
                    with code.when(place == 0):
                        self._pack_a(row, (row + height * _BAND).min(self.last), start, count)
                    strip = self.strips + place * self.strip_bytes
                    rows = [strip + r * self.size for r in range(height)]
                with self._each_panel() as panel:
                    self._visit(row, rows, panel, start, count)

    def _visit(self, row: Int, rows: list[Int], panel: _Panel, start: Int, count: Int) -> None:
        """Adds `count` terms to one tile, and finishes it if they are the last."""
        code, height, is_last = self.code, len(rows), start + count == self.terms
        kept = code.choose(count == self.terms, 0, row - self.first)
        panel, end = (
            panel._replace(sums=panel.sums + kept * self.pitch),
            (row + height).min(self.last),
        )
        with code.when(is_last), code.range(row, end) as each:
            self._prefetch(-1, self.addresses[-1] + each * self.row_strides[-1], panel.column)
        with code.when(start > 0):
            for offset in range(0, height * self.pitch, CACHE_LINE):
                code.prefetch(panel.sums + offset)
        with code.either(end - row > height // 2, likely=True) as (tall, short):
            with tall:
                self._tile(rows, panel, start, count)
            with short:
                self._tile(rows[: height // 2], panel, start, count)
        with code.when(is_last):
            self._finish(row, end, panel.column, panel.sums)

    def _prefetch(self, index: int, row: Int, column: Int) -> None:
        """A panel's part of a row."""
        operand = self.job.kernel.operands[index]
        if operand.access is Access.CONTIGUOUS:
            for offset in range(0, self.width * operand.itemsize, CACHE_LINE):
                self.code.prefetch(row + column * operand.itemsize + offset)

    def _tile(self, rows: list[Int], panel: _Panel, start: Int, count: Int) -> None:
        code, builder, vectors = self.code, self.builder, range(self.scheme.vectors)
        stride = self.scheme.rows * self.size if self.scheme.packs_a else self.a_stride
        totals = [[Variable(code, self.math.type(None)) for _ in vectors] for _ in rows]
        places = [
            (total, self._place(panel.sums + r * self.pitch, v))
            for r, own in enumerate(totals)
            for v, total in enumerate(own)
        ]

        def add(term: Int, offset: int = 0) -> None:
            line = panel.packed + term * self.pitch
            factors = [builder.load(self._place(line, offset * len(vectors) + v)) for v in vectors]
            for source, own in zip(rows, totals, strict=True):
                place = code.pointer(source, self.scalar.type, (term + offset) * stride)
                element = self.math.spread(builder.load(place, align=1))
                for factor, total in zip(factors, own, strict=True):
                    self._fma(element, factor, total)

        whole = count & -_UNROLLED
        with code.range(0, whole, _UNROLLED) as term:
            for offset in range(_UNROLLED):
                add(term, offset)
        with code.range(whole, count) as term:
            add(term)
        with code.when(start > 0):  # only now, since one long chain of additions would lose digits
            for total, place in places:
                total.set(builder.fadd(total.get(), builder.load(place)))
        for total, place in places:
            builder.store(total.get(), place)

    def _pack_a(self, top: Int, bottom: Int, start: Int, count: Int) -> None:
        """Copies terms of these rows to a strip for each tile, where they lie term by term."""
        code, height, size = self.code, self.scheme.rows, self.size

        def copy(kind: ir.Type, source: Int, target: Int) -> None:
            value = self.builder.load(code.pointer(source, kind), align=1)
            self.builder.store(value, code.pointer(target, kind), align=size)

        whole, together = (bottom - top) // height, ir.VectorType(self.scalar.type, height)
        with code.range(0, count) as term:
            offset, target = (start + term) * self.a_stride, self.strips + term * (height * size)
            source = self._row_of_a(top) + offset
            for line in range(0, _BAND * height * size + CACHE_LINE, CACHE_LINE):
                code.prefetch(source + self.a_stride * _AHEAD + line)
            with code.range(0, whole) as tile:
                copy(together, source + tile * (height * size), target + tile * self.strip_bytes)
            with code.when(top + whole * height < bottom), code.range(0, height) as r:
                source = self._row_of_a(top + whole * height + r) + offset
                copy(self.scalar.type, source, target + whole * self.strip_bytes + r * size)

    def _pack_b(self, start: Int, count: Int) -> None:
        """Copies terms of the task's columns to its panels, in the type of the sums."""
        code, job, packing = self.code, self.job, self.scheme.packing
        if packing is Packing.ALONG_ROWS:
            self._pack_rows(start, count)
            return
        whole = count & -self.lanes if packing is Packing.ALONG_COLUMNS else code.integer(0)
        with self._each_panel() as panel, code.range(0, self.width, self.lanes) as offset:
            if packing is Packing.ALONG_COLUMNS:
                self._pack_squares(panel, offset, start, whole)
            with code.range(offset, offset + self.lanes) as own, code.range(whole, count) as term:
                source = self._column_of_b(panel.column + own) + (start + term) * self.b_stride
                value = load_scalar(self.scalar, source, job.kernel.operands[_B].dtype)
                place = code.pointer(panel.packed + term * self.pitch, value.type, own * self.size)
                self.builder.store(value, place)

    def _pack_rows(self, start: Int, count: Int) -> None:
        """A few terms of each panel in turn, so that b is read nearly as it lies."""
        code, columns = self.code, self.job[Field.COLUMNS]
        step = _AHEAD if self.scheme.has_panels else count
        with (
            code.range(0, count, step) as first,
            self._each_panel() as panel,
            code.either(panel.column + self.width <= columns) as branches,
        ):
            for branch, end in zip(branches, (None, columns), strict=True):
                with branch, code.range(first, count.min(first + step)) as term:
                    row = self.addresses[_B] + (start + term) * self.b_stride
                    self._prefetch(_B, row + self.b_stride * _AHEAD, panel.column)
                    for v in range(self.scheme.vectors):
                        part = Vectors(self.job, self.lanes, panel.column + v * self.lanes, end)
                        place = self._place(panel.packed + term * self.pitch, v)
                        self.builder.store(part.load(_B, row), place)

    def _pack_squares(self, panel: _Panel, offset: Int, start: Int, count: Int) -> None:
        columns = [self._column_of_b(panel.column + offset + lane) for lane in range(self.lanes)]
        with self.code.range(0, count, self.lanes) as term:
            part = Vectors(self.lengthwise, self.lanes, start + term)
            square = transposed(self.math, [part.load(_B, column) for column in columns])
            corner = panel.packed + term * self.pitch + offset * self.size
            for lane, vector in enumerate(square):
                self.builder.store(vector, self._place(corner, lane * self.scheme.vectors))

    def _dots(self) -> None:
        """Some columns of b stay in the L1 cache while all the rows go by."""
        code, height = self.code, self.scheme.rows
        across = min(self.lanes, (16 if processor().vector_bytes == 64 else 8) // height, 8)
        with code.range(0, self.end - self.begin, across) as offset:
            columns = [self._column_of_b(self.begin + offset + c) for c in range(across)]
            with code.range(self.first, self.last, height) as row:
                totals = self._dot_tile([self._row_of_a(row + r) for r in range(height)], columns)
                corner = self.sums + (row - self.first) * self.pitch + offset * self.size
                for r, own in enumerate(totals):
                    sums = self._lane_sums([total.get() for total in own])
                    place = code.pointer(corner, sums.type, r * self.pitch)
                    self.builder.store(sums, place, align=self.size)
        self._finish(self.first, self.last, self.begin, self.sums)

    def _dot_tile(self, rows: list[Int], columns: list[Int]) -> list[list[Variable]]:
        code, whole = self.code, self.terms & -self.lanes
        totals = [[Variable(code, self.math.type(None)) for _ in columns] for _ in rows]

        def add(part: Vectors) -> None:
            lefts = [part.load(_A, row) for row in rows]
            for place, column in enumerate(columns):
                right = part.load(_B, column)
                for left, own in zip(lefts, totals, strict=True):
                    self._fma(left, right, own[place])

        with code.range(0, whole, self.lanes) as term:
            add(Vectors(self.lengthwise, self.lanes, term))
        with code.when(whole < self.terms):
            add(Vectors(self.lengthwise, self.lanes, whole, self.terms))
        return totals

    def _lane_sums(self, vectors: list[ir.Value]) -> ir.Value:
        """One vector that holds the sum of each, by adding neighbouring lanes again and again."""

        def halved(low: ir.Value, high: ir.Value, count: int) -> ir.Value:
            picks = (ir.VectorType(I32, count)(list(range(odd, 2 * count, 2))) for odd in (0, 1))
            return self.builder.fadd(*(self.builder.shuffle_vector(low, high, p) for p in picks))

        wanted = len(vectors)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [halved(low, high, self.lanes) for low, high in pairs]
        (sums,) = vectors
        while sums.type.count > wanted:
            sums = halved(sums, sums, sums.type.count // 2)
        return sums
