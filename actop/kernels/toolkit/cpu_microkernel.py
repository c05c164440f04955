"""The CPU's one micro-kernel: C += A @ B for an MR x NR tile of C that stays in registers.

A *walk* emits the loop over K, and yields each step's position in A and in B. A *loader* turns a
position into vectors: a list of them for each row of A, and one list for B.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TypeAlias, TypeVar

from llvmlite import ir

from actop.codegen.builder import I64, WORD, Code, Int, IntLike
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import processor

A = TypeVar("A")
B = TypeVar("B")
Loader: TypeAlias = Callable[[A], Iterable[list[ir.Value]]]
Step: TypeAlias = tuple[Int, int]  # k, as a loop's counter plus a constant
_UNROLLED = 4  # steps of K


class Order(Enum):
    """Where the earlier value of C joins a sum, which decides the sum's rounding."""

    C_FIRST = "All of K is one chain of additions, so how K is blocked changes no bit."
    C_LAST = "Each block of K is summed from zero, so a long sum loses fewer digits."


class Tile:
    """The accumulators of a tile, as `height` rows of `width` vectors."""

    def __init__(self, math: Simd, height: int, width: int) -> None:
        self.math, self.width = math, width
        self.rows = [Accumulators(math, width) for _ in range(height)]

    def multiply(self, walk: Iterable[tuple[A, B]], a: Loader[A], b: Loader[B]) -> None:
        """Adds an outer product for each step of the walk, in order."""
        for in_a, in_b in walk:
            (right,) = b(in_b)
            for sums, left in zip(self.rows, a(in_a), strict=True):
                sums.add_products(left, right)
                sums.set(processor().pinned(self.math.code, total) for total in sums.get())

    @contextmanager
    def stored_in(self, c: list[Int], adds: Int, order: Order) -> Iterator[None]:
        """Stores the block's sums in these aligned rows of C, or adds them to C if `adds` holds."""
        math, builder = self.math, self.math.builder
        places = [[math.at(row, v * math.nbytes) for v in range(self.width)] for row in c]
        rows = list(zip(self.rows, places, strict=True))
        if order is Order.C_FIRST:
            with math.code.when(adds):
                for sums, own in rows:
                    sums.set(map(builder.load, own))
        yield
        if order is Order.C_LAST:
            with math.code.when(adds):
                for sums, own in rows:
                    sums.add(map(builder.load, own))
        for sums, own in rows:
            for total, place in zip(sums.each, own, strict=True):
                builder.store(total.get(), place)


def unrolled_walk(code: Code, count: Int, a_stride: IntLike) -> Iterator[tuple[Int, Step]]:
    """Walks `count` steps, several to an iteration: by byte offsets in A, and by k in B."""
    whole = count & -_UNROLLED
    with code.range(0, whole, _UNROLLED) as k:
        for ahead in range(_UNROLLED):
            yield (k + ahead) * a_stride, (k, ahead)
    with code.range(whole, count) as k:
        yield k * a_stride, (k, 0)


def strided_walk(
    code: Code, count: Int, a_stride: Int, b_stride: Int, *, is_unrolled: bool
) -> Iterator[tuple[Int, Int]]:
    """Walks `count` steps, by byte offsets in both A and B."""
    left, in_a, in_b = code.variable(count), code.variable(0), code.variable(0)

    def steps(together: int) -> Iterator[tuple[Int, Int]]:
        with code.loop_while(lambda: left.value >= together):
            for _ in range(together):
                yield in_a.value, in_b.value
                in_a.value = _opaque(code, in_a.value + a_stride)
                in_b.value = _opaque(code, in_b.value + b_stride)
            left.value = _opaque(code, left.value - together)

    if is_unrolled:
        yield from steps(_UNROLLED)
    yield from steps(1)


def _opaque(code: Code, number: Int) -> Int:
    """Hides a loop's counter from LLVM, whose unrolling and extra counters would cause spills."""
    return Int(code.builder, code.assembly("", "=r,0", I64, [number.ir]))


def gathered_walk(
    code: Code, count: Int, a: Int, b: Int, *, b_is_table: bool
) -> Iterator[tuple[Int, Int]]:
    """Walks `count` steps, with byte offsets from the table `a`, and the table or stride `b`."""
    end = count * WORD
    left, passed = code.variable(end * -1), code.variable(0)
    a_end, b_end = a + end, b + end
    with code.loop_while(lambda: left.value < 0):
        in_a = code.read(a_end, left.value)
        in_b = code.read(b_end, left.value) if b_is_table else passed.value
        passed.value += b
        left.value = _opaque(code, left.value + WORD)
        yield in_a, in_b


def broadcast_loader(math: Simd, rows: list[Int]) -> Loader[Int]:
    """Makes a loader that broadcasts the element at a byte offset in each row."""
    load = math.code.load
    return lambda offset: ([math.spread(load(row, math.element, offset, align=1))] for row in rows)


def vector_loader(math: Simd, rows: list[Int], width: int) -> Loader[Int]:
    """Makes a loader of `width` consecutive vectors at a byte offset in each row."""
    load, starts = math.code.load, range(0, width * math.nbytes, math.nbytes)
    return lambda offset: ([load(r + at, math.type, offset, 1) for at in starts] for r in rows)


def panel_loader(math: Simd, panel: Int, width: int) -> Loader[Step]:
    """Makes a loader for a packed panel, which has `width` aligned vectors for each step."""

    def load(step: Step) -> list[list[ir.Value]]:
        # Kept out of the row's address, the constant costs the loop no register.
        (k, ahead), size = step, math.nbytes
        row = panel + k * (width * size)
        return [[math.code.load(row, math.type, (ahead * width + v) * size) for v in range(width)]]

    return load
