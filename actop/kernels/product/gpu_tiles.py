"""The GPU's tiled kernel, an implicit GEMM. A block has a tile of the result, and a thread some of
that in registers.

In each *step* the block multiplies some terms from shared memory while it loads the next. Places
come from tables in shared memory, so the loop has no division. Past the last row, column or term,
the last one is loaded again, and never used.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, I64, VOID, Code, Int, Variable
from actop.kernels.product.gpu_work import A, B, GpuWork, Place, word_count
from actop.kernels.toolkit.gpu_units import LOAD_BYTES, WARP_SHIFT, shared_array
from actop.launch.cuda.compiler import Source
from actop.launch.kernel import BLOCK, WARP, Kernel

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
    def depth(self) -> int:
        """Terms in a step. Twice as many gain 5%, where registers and shared memory allow."""
        return 4 * self.vector if self.warps_across > 1 else 8

    @property
    def columns(self) -> int:
        return self.thread_columns * _WARP_COLUMNS * self.warps_across


def source(kernel: Kernel, scheme: Scheme) -> Source:
    """Its tasks are blocks."""

    def emit(code: Code, word: Callable[[int], Int], capability: tuple[int, int]) -> None:
        _Thread(GpuWork(code, kernel, word, capability), scheme).emit()

    return Source(repr((kernel.key, scheme)), word_count(kernel), emit, blocks=_BLOCKS)


class _Spots(NamedTuple):
    """The elements of an operand that a thread loads in a step."""

    line: Int  # the first one's row of a, or column of b
    term: Int
    offsets: list[tuple[int, ...]]  # from those


class _Share(NamedTuple):
    """The rows or the columns that a thread has sums for, as vectors."""

    first: Int
    offsets: range
    length: int


class _Thread:
    def __init__(self, work: GpuWork, scheme: Scheme) -> None:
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
        self.stage = self.scheme.depth * (self.a_pitch + self.b_pitch)
        size = max(2 * self.stage, scheme.columns * self.a_pitch)
        self.shared = shared_array(code, work.math.type, size)
        self.rows, self.terms = (shared_array(code, _ENTRY, n) for n in (scheme.rows, _RING))
        self.b_terms = shared_array(code, I64, _RING)
        self.of_a = self._spots(scheme.rows, along_terms=scheme.a_along_terms)
        self.of_b = self._spots(scheme.columns, along_terms=scheme.b_along_terms)

        # Shared memory serves 16 bytes to each thread in half the time if they pair up like this.
        lane, warp = self.member & WARP - 1, self.member >> WARP_SHIFT
        row = (lane >> 1 & 7) + warp // scheme.warps_across * _WARP_ROWS
        column = (lane & 1) + (lane >> 4) * 2 + (warp & scheme.warps_across - 1) * _WARP_COLUMNS
        length = min(scheme.vector, scheme.thread_columns)
        spacing = length * _WARP_COLUMNS * scheme.warps_across
        self.own_rows = _Share(
            row * scheme.vector, range(0, scheme.rows, scheme.rows // 2), scheme.vector
        )
        self.own_columns = _Share(column * length, range(0, scheme.columns, spacing), length)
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
        staged = [Variable(code, value) for value in load(zero)]
        self._store(staged, zero)
        self._barrier()
        done = Variable(code, zero.ir)
        with code.loop_while(lambda: done.value + self.scheme.depth <= self.count):
            with code.when(done.value & BLOCK - 1 == 0):
                self._list_terms(done.value + BLOCK)
            # Without the branch, the assembler would put off these loads until they are needed.
            with code.when(done.value + self.scheme.depth < self.count):
                for variable, value in zip(
                    staged, load(done.value + self.scheme.depth), strict=True
                ):
                    variable.set(value)
            self._multiply(done.value, zero, self.scheme.depth)
            done.value += self.scheme.depth
            self._store(staged, done.value)
            self._barrier()
        with code.range(zero, self.count - done.value) as term:
            self._multiply(done.value, term, 1)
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

    def _past(self, place: ir.Value, count: int) -> ir.Value:
        """Kept apart from an index, a constant becomes part of the instruction."""
        return self.builder.gep(place, [I32(count)])

    def _spots(self, count: int, *, along_terms: bool) -> _Spots:
        near, far = (self.scheme.depth, count) if along_terms else (count, self.scheme.depth)
        taken, order = min(near, BLOCK), -1 if along_terms else 1
        line, term = (self.member & taken - 1, self.member // taken & far - 1)[::order]
        offsets = product(range(0, near, BLOCK), range(0, far, BLOCK // taken))
        return _Spots(line, term, [pair[::order] for pair in offsets])

    def _loader(self) -> Callable[[Int], list[ir.Value]]:
        """For the step from a term on, it gives this thread's elements of a and then of b."""
        work, of_a, of_b, columns = self.work, self.of_a, self.of_b, self.problem.columns

        def row(offset: int) -> tuple[Int, Int, Int]:
            return self._read(self._past(self.rows(of_a.line), offset))

        def column(offset: int) -> Int:
            number = self.first_column + self.code.integer(of_b.line.ir) + offset
            address = work.start(self.group).b + number.min(columns.extent - 1) * columns.step.b
            # An empty instruction keeps the compiler from computing it again in each step.
            return Int(
                self.builder, self.code.assembly("", "=l,0", I64, [address.ir], ordered=True)
            )

        held = {} if self.scheme.a_along_terms else {at: row(at) for at, _ in of_a.offsets}
        starts = {at: column(at) for at in sorted({at for at, _ in of_b.offsets})}

        def load(first: Int) -> list[ir.Value]:
            loaded, slot = [], first & _RING - 1
            for line, term in of_a.offsets:
                step = self._read(self._past(self.terms(slot + of_a.term), term))
                address, *where = map(Int.__add__, held.get(line) or row(line), step)
                is_padded = self.scheme.is_padded
                loaded.append(
                    work.load_or_zero(address, *where) if is_padded else work.load(A, address)
                )
            for line, term in of_b.offsets:
                offset = self.builder.load(self._past(self.b_terms(slot + of_b.term), term))
                loaded.append(work.load(B, starts[line] + Int(self.builder, offset)))
            return loaded

        return load

    def _parts(self, first: Int) -> list[tuple[Int, int]]:
        """(start, pitch) of a's and of b's part of the stage for the step from this term on."""
        stage = (first // self.scheme.depth & 1) * self.stage
        return [(stage, self.a_pitch), (stage + self.scheme.depth * self.a_pitch, self.b_pitch)]

    def _store(self, staged: list[Variable], first: Int) -> None:
        remaining = iter(staged)
        for (start, pitch), spots in zip(self._parts(first), (self.of_a, self.of_b), strict=True):
            corner = self.shared(start + spots.term * pitch + spots.line)
            for line, term in spots.offsets:
                self.builder.store(next(remaining).get(), self._past(corner, term * pitch + line))

    def _vectors(self, corner: ir.Value, share: _Share) -> list[tuple[ir.Value, int]]:
        """(a pointer, its alignment) for each of them."""
        kind = ir.VectorType(self.work.math.type, share.length).as_pointer(corner.type.addrspace)
        alignment = LOAD_BYTES * share.length // self.scheme.vector
        return [
            (self.builder.bitcast(self._past(corner, at), kind), alignment) for at in share.offsets
        ]

    def _elements(self, corner: ir.Value, share: _Share) -> list[ir.Value]:
        vectors = [self.builder.load(at, align=size) for at, size in self._vectors(corner, share)]
        lanes = list(map(I32, range(share.length)))
        return [self.builder.extract_element(vector, lane) for vector in vectors for lane in lanes]

    def _multiply(self, first: Int, term: Int, count: int) -> None:
        """So many terms of a step, from this one on."""
        parts = zip(self._parts(first), (self.own_rows, self.own_columns), strict=True)
        corners = [
            (self.shared(at + term * pitch + own.first), pitch, own) for (at, pitch), own in parts
        ]
        for k in range(count):
            of_a, of_b = (
                self._elements(self._past(at, k * pitch), own) for at, pitch, own in corners
            )
            for b, totals in zip(of_b, self.totals, strict=True):
                for a, total in zip(of_a, totals, strict=True):
                    self.work.add_product(a, b, total)

    def _finish(self) -> None:
        """Through shared memory, so that the formula is compiled once and stores are contiguous."""
        code, builder, work = self.code, self.builder, self.work
        scheme, problem, columns = self.scheme, self.problem, self.own_columns
        corner = self.shared(columns.first * self.a_pitch + self.own_rows.first)
        offsets = [start + k for start in columns.offsets for k in range(columns.length)]
        for offset, totals in zip(offsets, self.totals, strict=True):
            remaining, line = iter(totals), self._past(corner, offset * self.a_pitch)
            for place, alignment in self._vectors(line, self.own_rows):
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
