"""The GPU's tiled GEMM. A block has a tile of the result, and each thread a part in registers.

The main loop is double-buffered: a block multiplies KC steps of K from shared memory while it loads
the next KC. Places come from tables in shared memory, so the loop has no division. Loads past the
end of M, N or K repeat the last element, and are never used.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, I64, Int, Variable, Variables
from actop.kernels.product.gpu_work import CHAIN, A, B, GemmThread, Place
from actop.kernels.toolkit.accumulators import Accumulators, Reserve
from actop.kernels.toolkit.epilogue import finish_element
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES, WARP_SHIFT
from actop.launch.kernel import BLOCK, WARP

_RING = 2 * BLOCK  # entries in the table of K: one half is filled while the other is read
_WARP_ROWS, _WARP_COLUMNS = 8, 4  # of threads
_ENTRY = ir.VectorType(I32, 4)  # a place in the image: the offset's two halves, a row, a column
BLOCKS = 3  # how many must fit in a multiprocessor's registers


class Scheme(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    vector: int  # elements in 16 bytes. A thread has two vectors of rows.
    thread_columns: int
    warps_across: int
    is_padded: bool
    # Whether each operand is contiguous along K, so that neighbouring threads load along K.
    a_along_k: bool
    b_along_k: bool
    result_along_columns: bool
    is_long: bool = False  # whether K is summed in blocks

    @property
    def rows(self) -> int:
        return 2 * self.vector * _WARP_ROWS * (BLOCK // WARP // self.warps_across)

    @property
    def kc(self) -> int:
        """The steps of K in a stage: as many as registers and shared memory allow."""
        return 4 * self.vector if self.warps_across > 1 else 8

    @property
    def columns(self) -> int:
        return self.thread_columns * _WARP_COLUMNS * self.warps_across


class _Spots(NamedTuple):
    """The elements of an operand that a thread loads for a stage."""

    line: Int  # the row of a, or the column of b, of the first element
    k: Int
    offsets: list[tuple[int, ...]]  # each element's (line, k), relative to the first


class _Share(NamedTuple):
    """The rows or the columns that a thread has sums for, as vectors."""

    first: Int
    offsets: range
    length: int


class TileThread(GemmThread[Scheme]):
    """A thread of the tiled kernel, whose tasks are blocks."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        code, scheme, problem = self.code, self.scheme, self.problem
        self.member = code.narrow(self.thread)
        number, indices = self.block, []
        panels = problem.columns.extent.ceil_div(scheme.columns)
        for count in (panels, problem.rows.size.ceil_div(scheme.rows), problem.groups.extent):
            indices.append(number - number // count * count)
            number //= count
        across, down, self.group, self.split = *indices, number
        self.first_row, self.first_column = down * scheme.rows, across * scheme.columns
        self.begin = self.split * problem.k_per_split
        self.count = code.narrow(problem.k_per_split.min(problem.k.size - self.begin))

        # Each step of K has a line of a's rows and one of b's columns. The sums reuse that memory.
        self.a_pitch, self.b_pitch = scheme.rows + scheme.vector, scheme.columns + scheme.vector
        self.stage = self.scheme.kc * (self.a_pitch + self.b_pitch)
        size = max(2 * self.stage, scheme.columns * self.a_pitch)
        self.shared = self.shared_array(self.math.type, size)
        self.rows, self.k_places = (self.shared_array(_ENTRY, n) for n in (scheme.rows, _RING))
        self.b_offsets = self.shared_array(I64, _RING)
        self.of_a = self._spots(scheme.rows, along_k=scheme.a_along_k)
        self.of_b = self._spots(scheme.columns, along_k=scheme.b_along_k)

        # Shared memory serves 16 bytes to each thread in half the time if they pair up like this.
        lane, warp = self.member & WARP - 1, self.member >> WARP_SHIFT
        row = (lane >> 1 & 7) + warp // scheme.warps_across * _WARP_ROWS
        column = (lane & 1) + (lane >> 4) * 2 + (warp & scheme.warps_across - 1) * _WARP_COLUMNS
        length = min(scheme.vector, scheme.thread_columns)
        spacing = length * _WARP_COLUMNS * scheme.warps_across
        halves = range(0, scheme.rows, scheme.rows // 2)
        self.own_rows = _Share(row * scheme.vector, halves, scheme.vector)
        self.own_columns = _Share(column * length, range(0, scheme.columns, spacing), length)
        height = 2 * scheme.vector
        self.totals = [Accumulators(self.math, height) for _ in range(scheme.thread_columns)]

    def emit(self) -> None:
        code, zero = self.code, self.member * 0
        self._list_rows()
        self._list_k(zero)
        self.barrier()
        load = self._loader()
        staged = Variables(code, load(zero))
        self._store(staged, zero)
        self.barrier()
        done = Variable(code, zero.ir)
        sums = [each for totals in self.totals for each in totals.each]
        reserve = Reserve(self.math, sums, self.count >> 31) if self.scheme.is_long else None
        with code.loop_while(lambda: done.value + self.scheme.kc <= self.count):
            with code.when(done.value & BLOCK - 1 == 0):
                self._list_k(done.value + BLOCK)
            # Without the branch, the assembler would put off these loads until they are needed.
            with code.when(done.value + self.scheme.kc < self.count):
                staged.set(load(done.value + self.scheme.kc))
            self._multiply(done.value, zero, self.scheme.kc)
            done.value += self.scheme.kc
            self._store(staged, done.value)
            if reserve:
                with code.when(done.value & CHAIN - 1 == 0, likely=False):
                    reserve.take()
            self.barrier()
        with code.range(zero, self.count - done.value) as k:
            self._multiply(done.value, k, 1)
        if reserve:
            reserve.give_back()
        self.barrier()
        self._finish()

    def _list_rows(self) -> None:
        code, rows = self.code, self.problem.rows
        with code.range(self.thread, self.scheme.rows, BLOCK) as row:
            indices = rows.indices((self.first_row + row).min(rows.size - 1))
            self._write(self.rows(row), rows.place(self.start(self.group), indices))

    def _list_k(self, first: Int) -> None:
        runs, slot = self.problem.k, first + self.member & _RING - 1
        number = self.begin + self.code.integer((first + self.member).min(self.count - 1).ir)
        place = runs.place(Place(*[self.code.integer(0)] * 4), runs.indices(number))
        self._write(self.k_places(slot), place)
        self.builder.store(place.b.ir, self.b_offsets(slot))

    def _write(self, slot: ir.Value, place: Place) -> None:
        parts = place.a, place.a >> 32, place.row, place.column
        self.builder.store(self.code.pack(list(map(self.code.c_int, parts))), slot, LOAD_BYTES)

    def _read(self, slot: ir.Value) -> tuple[Int, Int, Int]:
        low, high, row, column = self.code.unpack(self.builder.load(slot, align=LOAD_BYTES))
        offset = self.code.integer(high) << 32 | self.code.integer(low)
        return offset, Int(self.builder, row), Int(self.builder, column)

    def _past(self, place: ir.Value, count: int) -> ir.Value:
        """Adds a constant to a pointer separately, so that it becomes an immediate offset."""
        return self.builder.gep(place, [I32(count)])

    def _spots(self, count: int, *, along_k: bool) -> _Spots:
        near, far = (self.scheme.kc, count) if along_k else (count, self.scheme.kc)
        taken, order = min(near, BLOCK), -1 if along_k else 1
        line, k = (self.member & taken - 1, self.member // taken & far - 1)[::order]
        offsets = product(range(0, near, BLOCK), range(0, far, BLOCK // taken))
        return _Spots(line, k, [pair[::order] for pair in offsets])

    def _loader(self) -> Callable[[Int], list[ir.Value]]:
        """Makes a function that loads this thread's elements of a and b for the stage at a k."""
        of_a, of_b, columns = self.of_a, self.of_b, self.problem.columns

        def row(offset: int) -> tuple[Int, Int, Int]:
            return self._read(self._past(self.rows(of_a.line), offset))

        def column(offset: int) -> Int:
            number = self.first_column + self.code.integer(of_b.line.ir) + offset
            address = self.start(self.group).b + number.min(columns.extent - 1) * columns.step.b
            # An empty instruction keeps the compiler from computing it again in each step.
            hidden = self.code.assembly("", "=l,0", I64, [address.ir], ordered=True)
            return Int(self.builder, hidden)

        held = {} if self.scheme.a_along_k else {at: row(at) for at, _ in of_a.offsets}
        starts = {at: column(at) for at in sorted({at for at, _ in of_b.offsets})}

        def load(first: Int) -> list[ir.Value]:
            loaded, slot = [], first & _RING - 1
            for line, k in of_a.offsets:
                step = self._read(self._past(self.k_places(slot + of_a.k), k))
                address, *where = map(Int.__add__, held.get(line) or row(line), step)
                is_padded = self.scheme.is_padded
                loaded.append(
                    self.load_or_zero(address, *where) if is_padded else self.load(A, address)
                )
            for line, k in of_b.offsets:
                offset = self.builder.load(self._past(self.b_offsets(slot + of_b.k), k))
                loaded.append(self.load(B, starts[line] + Int(self.builder, offset)))
            return loaded

        return load

    def _parts(self, first: Int) -> list[tuple[Int, int]]:
        """Gives the start and the pitch of a's and of b's part of the stage at this k."""
        stage = (first // self.scheme.kc & 1) * self.stage
        return [(stage, self.a_pitch), (stage + self.scheme.kc * self.a_pitch, self.b_pitch)]

    def _store(self, staged: Variables, first: Int) -> None:
        remaining = iter(staged.each)
        for (start, pitch), spots in zip(self._parts(first), (self.of_a, self.of_b), strict=True):
            corner = self.shared(start + spots.k * pitch + spots.line)
            for line, k in spots.offsets:
                self.builder.store(next(remaining).get(), self._past(corner, k * pitch + line))

    def _vectors(self, corner: ir.Value, share: _Share) -> list[tuple[ir.Value, int]]:
        """Gives a pointer to each vector of a share, and its alignment."""
        kind = ir.VectorType(self.math.type, share.length).as_pointer(corner.type.addrspace)
        alignment = LOAD_BYTES * share.length // self.scheme.vector
        return [
            (self.builder.bitcast(self._past(corner, at), kind), alignment) for at in share.offsets
        ]

    def _elements(self, corner: ir.Value, share: _Share) -> list[ir.Value]:
        vectors = [self.builder.load(at, align=size) for at, size in self._vectors(corner, share)]
        return [element for vector in vectors for element in self.code.unpack(vector)]

    def _multiply(self, first: Int, k: Int, count: int) -> None:
        """Adds the outer products of `count` steps of the stage at `first`, from its step `k`."""
        parts = zip(self._parts(first), (self.own_rows, self.own_columns), strict=True)
        corners = [
            (self.shared(at + k * pitch + own.first), pitch, own) for (at, pitch), own in parts
        ]
        for ahead in range(count):
            of_a, of_b = (
                self._elements(self._past(at, ahead * pitch), own) for at, pitch, own in corners
            )
            for b, totals in zip(of_b, self.totals, strict=True):
                totals.add_products(of_a, [b])

    def _finish(self) -> None:
        """Applies the epilogue from shared memory, to emit it once and to coalesce the stores."""
        code, builder = self.code, self.builder
        scheme, problem, columns = self.scheme, self.problem, self.own_columns
        corner = self.shared(columns.first * self.a_pitch + self.own_rows.first)
        offsets = [start + k for start in columns.offsets for k in range(columns.length)]
        for offset, totals in zip(offsets, self.totals, strict=True):
            remaining, line = iter(totals.each), self._past(corner, offset * self.a_pitch)
            for place, alignment in self._vectors(line, self.own_rows):
                vector = code.pack([next(remaining).get() for _ in range(scheme.vector)])
                builder.store(vector, place, align=alignment)
        self.barrier()
        height = (problem.rows.size - self.first_row).min(scheme.rows)
        width = (problem.columns.extent - self.first_column).min(scheme.columns)
        if scheme.result_along_columns:
            across = min(scheme.columns, 8)
            top, left = self.thread // across, self.thread & across - 1
        else:
            across = max(BLOCK // scheme.rows, 1)
            top, left = self.thread & BLOCK // across - 1, self.thread // (BLOCK // across)
        first = self.group * problem.columns.extent + self.first_column
        with code.range(top, height, BLOCK // across) as row:
            addresses = self.result_row(problem.rows.indices(self.first_row + row), self.split)
            with code.range(left, width, across) as column:
                total = builder.load(self.shared(column * self.a_pitch + row))
                finish_element(self, total, addresses, first + column)
