"""The GPU's tiled kernel, an implicit GEMM. A block has a tile of the result, and a thread some of
that in registers.

In each *step* the block multiplies DEPTH terms from shared memory while it loads the next. Places
come from tables in shared memory, so the loop has no division. Past the last row, column or term,
the last one is loaded again, and never used.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, I64, VOID, Code, Int, Variable
from actop.kernels.convolution.gpu_work import A, B, Place, Work, word_count
from actop.launch.cuda.compiler import Source
from actop.launch.cuda.units import LOAD_BYTES, WARP_SHIFT, shared_array
from actop.launch.kernel import BLOCK, WARP, Kernel

DEPTH = 8
_RING = 2 * BLOCK  # terms in their table: one half is filled while the other is read
_WARP_ROWS, _WARP_COLUMNS = 8, 4  # of threads
_ENTRY = ir.VectorType(I32, 4)  # a place in the image: the offset's two halves, a row, a column
_BLOCKS = 3


class Scheme(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    vector: int  # elements in 16 bytes. A thread has two vectors of rows.
    thread_columns: int
    warps_across: int
    is_padded: bool
    # Whether memory runs along the terms, and so neighbouring threads load neighbouring terms.
    a_along_terms: bool
    b_along_terms: bool
    result_along_columns: bool

    @property
    def rows(self) -> int:
        return 2 * self.vector * _WARP_ROWS * (BLOCK // WARP // self.warps_across)

    @property
    def columns(self) -> int:
        return self.thread_columns * _WARP_COLUMNS * self.warps_across


def source(kernel: Kernel, scheme: Scheme) -> Source:
    """Its tasks are blocks."""

    def emit(code: Code, word: Callable[[int], Int], capability: tuple[int, int]) -> None:
        _Thread(Work(code, kernel, word, capability), scheme).emit()

    return Source(repr((kernel.key, scheme)), word_count(kernel), emit, blocks=_BLOCKS)


class _Thread:
    def __init__(self, work: Work, scheme: Scheme) -> None:
        self.work, self.scheme, self.problem = work, scheme, work.problem
        self.code, self.builder = code, _ = work.code, work.code.builder
        problem, self.member = work.problem, work.narrow(work.member)
        number, indices = work.block, []
        counts = (
            problem.columns.extent.ceil_div(scheme.columns),
            problem.rows.size.ceil_div(scheme.rows),
        )
        for count in (*counts, problem.groups.extent):
            indices.append(number - number // count * count)
            number //= count
        across, down, self.group, self.piece = *indices, number
        self.first_row, self.first_column = down * scheme.rows, across * scheme.columns
        self.begin = self.piece * problem.piece_terms
        self.count = work.narrow(problem.piece_terms.min(problem.terms.size - self.begin))

        # A term has a line of a's rows and one of b's columns. The sums later lie in their place.
        self.a_pitch, self.b_pitch = scheme.rows + scheme.vector, scheme.columns + scheme.vector
        self.stage = DEPTH * (self.a_pitch + self.b_pitch)
        size = max(2 * self.stage, scheme.columns * self.a_pitch)
        self.shared = shared_array(code, work.math.type, size)
        self.rows, self.terms = (shared_array(code, _ENTRY, n) for n in (scheme.rows, _RING))
        self.b_terms = shared_array(code, I64, _RING)

        # Shared memory serves 16 bytes to each thread in half the time if they pair up like this.
        lane, warp = self.member & WARP - 1, self.member >> WARP_SHIFT
        row = (lane >> 1 & 7) + warp // scheme.warps_across * _WARP_ROWS
        column = (lane & 1) + (lane >> 4) * 2 + (warp & scheme.warps_across - 1) * _WARP_COLUMNS
        self.b_vector = min(scheme.vector, scheme.thread_columns)
        self.own_rows = [row * scheme.vector + first for first in (0, scheme.rows // 2)]
        spacing = self.b_vector * _WARP_COLUMNS * scheme.warps_across
        self.own_columns = [column * self.b_vector + k for k in range(0, scheme.columns, spacing)]
        self.totals = [
            [Variable(code, work.math.type(0)) for _ in range(2 * scheme.vector)]
            for _ in range(scheme.thread_columns)
        ]

    def emit(self) -> None:
        code, zero = self.code, self.member * 0
        self._list_rows()
        self._list_terms(zero)
        self._barrier()
        load = self._loader()
        self._store(load(zero), zero)
        self._barrier()
        done = Variable(code, zero.ir)
        with code.loop_while(lambda: done.value + DEPTH <= self.count):
            with code.when(done.value & BLOCK - 1 == 0):
                self._list_terms(done.value + BLOCK)
            loaded = load(done.value + DEPTH)
            for term in range(DEPTH):
                self._multiply(done.value, zero + term)
            done.value += DEPTH
            self._store(loaded, done.value)
            self._barrier()
        with code.range(zero, self.count - done.value) as extra:
            self._multiply(done.value, extra)
        self._barrier()
        self._finish()

    def _barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier0", VOID)

    def _list_rows(self) -> None:
        code, rows = self.code, self.problem.rows
        with code.range(self.work.member, self.scheme.rows, BLOCK) as row:
            indices = rows.indices((self.first_row + row).min(rows.size - 1))
            self._write(self.rows(row), rows.place(self.work.start(self.group), indices))

    def _list_terms(self, first: Int) -> None:
        terms, slot = self.problem.terms, first + self.member & _RING - 1
        number = self.begin + self.code.integer((first + self.member).min(self.count - 1).ir)
        place = terms.place(Place(*[self.code.integer(0)] * 4), terms.indices(number))
        self._write(self.terms(slot), place)
        self.builder.store(place.b.ir, self.b_terms(slot))

    def _write(self, slot: ir.Value, place: Place) -> None:
        entry = _ENTRY(ir.Undefined)
        for lane, part in enumerate((place.a, place.a >> 32, place.row, place.column)):
            entry = self.builder.insert_element(entry, self.code.c_int(part), I32(lane))
        self.builder.store(entry, slot, align=LOAD_BYTES)

    def _read(self, slot: ir.Value) -> tuple[Int, Int, Int]:
        builder, entry = self.builder, self.builder.load(slot, align=LOAD_BYTES)
        low, high, row, column = (builder.extract_element(entry, I32(lane)) for lane in range(4))
        offset = self.code.integer(high) << 32 | self.code.integer(low)
        return offset, Int(builder, row), Int(builder, column)

    def _spots(self, count: int, *, along_terms: bool) -> list[tuple[Int, Int]]:
        """(row or column, term) of each element that this thread loads in a step."""
        near, far = (DEPTH, count) if along_terms else (count, DEPTH)
        taken, member = min(near, BLOCK), self.member
        pairs = [
            ((member & taken - 1) + i, (member // taken & far - 1) + j)
            for j in range(0, far, BLOCK // taken)
            for i in range(0, near, BLOCK)
        ]
        return [(j, i) for i, j in pairs] if along_terms else pairs

    def _loader(self) -> Callable[[Int], list[tuple[Int, ir.Value]]]:
        """For the step from a term on, it gives this thread's elements and their places."""
        work, scheme, columns = self.work, self.scheme, self.problem.columns
        of_a = self._spots(scheme.rows, along_terms=scheme.a_along_terms)
        of_b = self._spots(scheme.columns, along_terms=scheme.b_along_terms)
        held = [] if scheme.a_along_terms else [self._read(self.rows(row)) for row, _ in of_a]
        numbers = (
            (self.first_column + work.code.integer(n.ir)).min(columns.extent - 1) for n, _ in of_b
        )
        starts = [work.start(self.group).b + number * columns.step.b for number in numbers]

        def load(first: Int) -> list[tuple[Int, ir.Value]]:
            loaded, slot = [], first & _RING - 1
            for place, (row, term) in enumerate(of_a):
                own = held[place] if held else self._read(self.rows(row))
                address, *where = map(Int.__add__, own, self._read(self.terms(slot + term)))
                value = (
                    work.load_or_zero(address, *where)
                    if scheme.is_padded
                    else work.load(A, address)
                )
                loaded.append((term * self.a_pitch + row, value))
            for start, (column, term) in zip(starts, of_b, strict=True):
                offset = Int(self.builder, self.builder.load(self.b_terms(slot + term)))
                spot = term * self.b_pitch + column + DEPTH * self.a_pitch
                loaded.append((spot, work.load(B, start + offset)))
            return loaded

        return load

    def _stage_of(self, first: Int) -> Int:
        return (first // DEPTH & 1) * self.stage

    def _store(self, loaded: list[tuple[Int, ir.Value]], first: Int) -> None:
        for spot, value in loaded:
            self.builder.store(value, self.shared(self._stage_of(first) + spot))

    def _vector_at(self, spot: Int, count: int) -> tuple[ir.Value, int]:
        """(a pointer, its alignment)"""
        place, kind = self.shared(spot), ir.VectorType(self.work.math.type, count)
        alignment = LOAD_BYTES * count // self.scheme.vector
        return self.builder.bitcast(place, kind.as_pointer(place.type.addrspace)), alignment

    def _elements(self, line: Int, starts: list[Int], count: int) -> list[ir.Value]:
        places = (self._vector_at(line + start, count) for start in starts)
        vectors = [self.builder.load(place, align=alignment) for place, alignment in places]
        return [self.builder.extract_element(v, I32(k)) for v in vectors for k in range(count)]

    def _multiply(self, first: Int, term: Int) -> None:
        stage = self._stage_of(first)
        of_a = self._elements(stage + term * self.a_pitch, self.own_rows, self.scheme.vector)
        line = stage + DEPTH * self.a_pitch + term * self.b_pitch
        for b, totals in zip(
            self._elements(line, self.own_columns, self.b_vector), self.totals, strict=True
        ):
            for a, total in zip(of_a, totals, strict=True):
                self.work.add_product(a, b, total)

    def _finish(self) -> None:
        """Through shared memory, so that the formula is compiled once and stores are contiguous."""
        code, builder, work, scheme, problem = (
            self.code,
            self.builder,
            self.work,
            self.scheme,
            self.problem,
        )
        columns = [start + k for start in self.own_columns for k in range(self.b_vector)]
        for column, totals in zip(columns, self.totals, strict=True):
            remaining = iter(totals)
            for row in self.own_rows:
                place, alignment = self._vector_at(column * self.a_pitch + row, scheme.vector)
                vector = ir.VectorType(work.math.type, scheme.vector)(ir.Undefined)
                for k in range(scheme.vector):
                    vector = builder.insert_element(vector, next(remaining).get(), I32(k))
                builder.store(vector, place, align=alignment)
        self._barrier()
        height = (problem.rows.size - self.first_row).min(scheme.rows)
        width = (problem.columns.extent - self.first_column).min(scheme.columns)
        if scheme.result_along_columns:
            across = min(scheme.columns, 8)
            top, left = work.member // across, work.member & across - 1
        else:
            across = max(BLOCK // scheme.rows, 1)
            top, left = work.member & BLOCK // across - 1, work.member // (BLOCK // across)
        first = self.group * problem.columns.extent + self.first_column
        with code.range(top, height, BLOCK // across) as row:
            addresses = work.result_row(problem.rows.indices(self.first_row + row), self.piece)
            with code.range(left, width, across) as column:
                total = builder.load(self.shared(column * self.a_pitch + row))
                work.finish(total, addresses, first + column)
