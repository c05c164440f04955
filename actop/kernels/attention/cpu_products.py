"""The small products within attention, as subroutines that every score formula shares."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import Code, Int, IntLike
from actop.codegen.storage import ITEMSIZE, STORED
from actop.functor.precision import Precision
from actop.kernels.toolkit import words
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.cpu_microkernel import Tile, broadcast_loader, strided_walk
from actop.kernels.toolkit.cpu_thread import subroutine
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import processor

HIDDEN = -0.0
"""The weight of a pair that takes no part. One that merely underflows is +0.0."""
_DOTS = 8  # at a time, to cover the latency of a multiply-add


class Matrix(NamedTuple):
    address: Any
    down: Any  # bytes from a row to the next
    across: Any

    def at(self, row: IntLike, column: IntLike = 0) -> "Matrix":
        return self._replace(address=self.address + self.down * row + self.across * column)

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.across, self.down)


class Call(NamedTuple):
    """The arguments of C = A @ B. A and C have the computation's type, and C contiguous rows."""

    a: Matrix
    b: Matrix
    c: Matrix
    m: Any
    n: Any
    k: Any


class Tiles(NamedTuple):
    """A product by register tiles, for a B with contiguous rows.

    With `is_weighted` it adds to C, and an element of A that is `HIDDEN` keeps out even a NaN.
    """

    precision: Precision
    dtype: str  # of B
    height: int  # MR
    width: int  # NR, in vectors
    is_weighted: bool

    def address(self) -> int:
        return subroutine(repr(self), lambda code: _Tiled(code, self).emit())


class Dots(NamedTuple):
    """A product with few rows, for an A and a B that are both contiguous along K."""

    precision: Precision
    dtype: str  # of B

    def address(self) -> int:
        return subroutine(repr(self), lambda code: _Dotted(code, self).emit())


class _Product:
    def __init__(self, code: Code, scheme: Tiles | Dots) -> None:
        self.code, self.builder, self.dtype = code, code.builder, scheme.dtype
        self.call = words.read_at(Call, code, code.arguments[0])
        self.lanes = processor().lanes(scheme.precision)
        self.math = Simd(code, scheme.precision, self.lanes)

    def load_b(self, address: Int, offset: IntLike, mask: ir.Value | None) -> ir.Value:
        place = self.code.pointer(address, self.math.of(STORED[self.dtype]), offset)
        return self.math.load_masked(place, self.dtype, mask)

    def load(self, address: Int, offset: IntLike, mask: ir.Value | None) -> ir.Value:
        return self.math.load_masked(self.math.at(address, offset), self.math.precision.name, mask)


class _Tiled(_Product):
    """Each element of C is one chain of multiply-adds over K, whichever tile it falls in."""

    def __init__(self, code: Code, scheme: Tiles) -> None:
        super().__init__(code, scheme)
        self.scheme, self.b_bytes = scheme, self.lanes * ITEMSIZE[scheme.dtype]

    def emit(self) -> None:
        if not self.scheme.is_weighted:
            self._panels()
            return
        # Whatever the formula needs, far keys have weights so small that x86 would stall on them.
        with processor().float_mode(self.code, flushes=True, reads_subnormals=False):
            self._panels()

    def _panels(self) -> None:
        code, n, column = self.code, self.call.n, self.code.variable(0)

        def panels(width: int) -> None:
            with code.loop_while(lambda: column.value + width * self.lanes <= n):
                self._panel(column.value, width, None)
                column.value += width * self.lanes

        for width in (each for each in (8, 4, 2, 1) if each <= self.scheme.width):
            panels(width)
        with code.when(column.value < n):
            self._panel(column.value, 1, self.math.first_lanes(n - column.value))

    def _panel(self, column: Int, width: int, mask: ir.Value | None) -> None:
        code, row = self.code, self.code.variable(0)

        def tiles(height: int) -> None:
            def fits() -> Int:
                left = self.call.m - row.value  # two rows alone would leave the multipliers idle
                return (left >= height) & (left != 8) if height == 6 else left >= height

            with code.loop_while(fits):
                self._tile(row.value, column, height, width, mask)
                row.value += height

        for height in (each for each in (6, 4, 2, 1) if each <= self.scheme.height):
            tiles(height)

    def _tile(self, row: Int, column: Int, height: int, width: int, mask: ir.Value | None) -> None:
        code, math, call = self.code, self.math, self.call
        a, b, c = call.a.at(row), call.b.at(0, column), call.c.at(row, column)
        tile, offsets = Tile(math, height, width), range(0, width * self.b_bytes, self.b_bytes)
        is_large = width == self.scheme.width and 2 * height > self.scheme.height
        tile.multiply(
            strided_walk(code, call.k, a.across, b.down, is_unrolled=is_large),
            broadcast_loader(math, [a.at(r).address for r in range(height)]),
            lambda step: [[self.load_b(b.address + step, each, mask) for each in offsets]],
        )

        def store() -> None:
            for r, sums in enumerate(tile.rows):
                for v, total in enumerate(sums.get()):
                    self._store(c.at(r).address + v * math.nbytes, total, mask)

        if not self.scheme.is_weighted:
            store()
            return
        totals = [total for sums in tile.rows for total in sums.get()]
        pairs = zip(totals[::2], [*totals[1::2], totals[-1]], strict=False)
        nans = (self.builder.fcmp_unordered("uno", *pair) for pair in pairs)
        with code.either(math.any(reduce(self.builder.or_, nans)), likely=False) as (again, usual):
            with again, code.range(0, height) as r, code.range(0, width) as v:
                total = self._without_hidden(a.at(r), b.at(0, v * self.lanes), mask)
                self._store(c.at(r).address + v * math.nbytes, total, mask)
            with usual:
                store()

    def _without_hidden(self, a: Matrix, b: Matrix, mask: ir.Value | None) -> ir.Value:
        code, math, total = self.code, self.math, Accumulators(self.math, 1)
        bits = ir.IntType(math.precision.bits)
        with code.range(0, self.call.k) as k:
            weight = code.load(a.at(0, k).address, math.element, align=1)
            pattern = Int(self.builder, self.builder.bitcast(weight, bits))
            with code.when(pattern != math.precision.pattern(HIDDEN)):
                total.add_products([math.spread(weight)], [self.load_b(b.at(k).address, 0, mask)])
        return total.get()[0]

    def _store(self, address: Int, total: ir.Value, mask: ir.Value | None) -> None:
        if self.scheme.is_weighted:
            total = self.builder.fadd(self.load(address, 0, mask), total)
        self.math.store_masked(self.math.at(address), total, mask)


class _Dotted(_Product):
    """C's rows need room for whole groups of `_DOTS` columns."""

    def emit(self) -> None:
        code, math, (a, b, c, m, n, k) = self.code, self.math, self.call
        count, whole = min(_DOTS, self.lanes), k & -self.lanes

        def walk() -> Iterator[tuple[Any, Any]]:
            with code.range(0, whole, self.lanes) as at:
                yield (step := (at, None)), step
            with code.when(whole < k):
                yield (step := (whole, math.first_lanes(k - whole))), step

        with code.range(0, n, count) as first, code.range(0, m) as row:
            columns = [b.at(0, (first + each).min(n - 1)).address for each in range(count)]
            tile, itemsize = Tile(math, count, 1), ITEMSIZE[self.dtype]
            tile.multiply(
                walk(),
                lambda step: ([self.load_b(each, step[0] * itemsize, step[1])] for each in columns),
                lambda step: [[self.load(a.at(row).address, step[0] * math.size, step[1])]],
            )
            sums = math.lane_sums([own.get()[0] for own in tile.rows])
            code.store(c.at(row, first).address, sums, align=1)
