"""The register tile: sums[i, j] += a[rows[i] + terms[t]] * b[t, j], over t in order.

`rows` and `terms` are tables of byte offsets, so the windows of an image are read where they lie.
Lanes run along j, and a *panel* is as many columns as a tile is wide.
"""

from enum import Enum
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, type_suffix
from actop.codegen.builder import I64, VOID, WORD, Code, Int, IntLike, Variable
from actop.functor.precision import Precision
from actop.kernels.toolkit import cpu_function, words
from actop.launch import jit
from actop.launch.cpu.processor import processor

AT_A_TIME = 512  # terms, so that their part of a panel stays in the L2 cache


class Lanes(Enum):
    """What the lanes run along."""

    CHANNELS = "output channels: a is the image, and b the packed filters"
    DEPTHWISE = "the same, but a too has an element for each lane"
    PIXELS = "pixels: a is the filters, and b the image, with a table of terms of its own"


class Factors(NamedTuple):
    a: Int
    rows: Int
    row_count: Int
    terms: Int
    term_count: Int
    b: Int
    b_terms: Int  # the bytes from term to term, or the table
    column_count: Int  # whole vectors are read and written
    sums: Int
    pitch: Int  # bytes in a row of the sums
    adds: Int  # whether the sums have a value already

    def emit(self, code: Code, function: Int) -> None:
        code.call(function, VOID, code.words(*self))


def panel_vectors() -> int:
    """With 6 rows, these fill three quarters of the registers."""
    return 2 if processor().is_x86 and processor().vector_bytes < 64 else 4


def address(lanes: Lanes, precision: Precision) -> int:
    def build(module: ir.Module, symbol: str) -> None:
        code = Code.define(module, symbol, VOID, arguments=1)
        cpu_function.use_whole_vectors(code)
        _Tiles(code, lanes, precision).emit()
        code.builder.ret_void()

    return jit.function((lanes, precision), build)


class _Tiles:
    def __init__(self, code: Code, lanes: Lanes, precision: Precision) -> None:
        self.code, self.builder, self.lanes = code, code.builder, lanes
        self.given = words.read(Factors, partial(code.word, code.arguments[0]), 0)
        self.size, self.vector_bytes = precision.bits // 8, processor().vector_bytes
        self.math = Arithmetic(code, precision, self.vector_bytes // self.size)

    def emit(self) -> None:
        code, given, widest = self.code, self.given, panel_vectors()
        vectors = (given.column_count * self.size).ceil_div(self.vector_bytes)
        run = given.term_count.ceil_div(given.term_count.ceil_div(AT_A_TIME))
        with code.range(0, vectors, widest) as first, code.range(0, given.term_count, run) as term:
            offset, b = first * self.vector_bytes, given.b + first * self.vector_bytes
            has_table = self.lanes is Lanes.PIXELS
            part = given._replace(
                a=given.a + offset if self.lanes is Lanes.DEPTHWISE else given.a,
                terms=given.terms + term * WORD,
                term_count=run.min(given.term_count - term),
                b=b if has_table else b + term * given.b_terms,
                b_terms=given.b_terms + term * WORD if has_table else given.b_terms,
                sums=given.sums + offset,
                adds=given.adds | term,
            )
            for width in range(1, widest + 1):
                with code.when((vectors - first).min(widest) == width):
                    self._panel(part, width)

    def _panel(self, part: Factors, width: int) -> None:
        code, row = self.code, self.code.variable(0)
        for height in (6 if width == panel_vectors() else 8, 4, 2, 1):
            with code.loop_while(lambda: row.value + height <= part.row_count):  # noqa: B023
                self._tile(part, row.value, height, width)
                row.value += height

    def _vector(self, address: Int, number: int, offset: IntLike = 0) -> ir.Value:
        return self.code.pointer(address + number * self.vector_bytes, self.math.type, offset)

    def _tile(self, part: Factors, row: Int, height: int, width: int) -> None:
        code, builder, kind = self.code, self.builder, self.math.type
        sources = [part.a + code.word(part.rows, row + r) for r in range(height)]
        totals = [[Variable(code, kind(None)) for _ in range(width)] for _ in sources]
        places = [
            (total, self._vector(part.sums + (row + r) * part.pitch, v))
            for r, own in enumerate(totals)
            for v, total in enumerate(own)
        ]
        with code.when(part.adds != 0):
            for total, place in places:
                total.set(builder.load(place))
        has_table, end = self.lanes is Lanes.PIXELS, part.term_count * WORD
        left, passed = code.variable(end * -1), code.variable(0)
        terms, b_terms = part.terms + end, part.b_terms + end
        with code.loop_while(lambda: left.value < 0):
            offset = code.read(terms, left.value)
            line = code.read(b_terms, left.value) if has_table else passed.value
            passed.value += part.b_terms
            # An empty instruction hides the count from LLVM, whose unrolling would spill the sums.
            left.set(code.assembly("", "=r,0", I64, [(left.value + WORD).ir]))
            factors = [builder.load(self._vector(part.b, v, line), align=1) for v in range(width)]
            for source, own in zip(sources, totals, strict=True):
                for a, b, total in zip(
                    self._of_a(source, offset, width), factors, own, strict=True
                ):
                    name = f"llvm.fmuladd.{type_suffix(kind)}"
                    total.set(code.call(name, kind, a, b, total.get()))
        for total, place in places:
            builder.store(total.get(), place)

    def _of_a(self, source: Int, offset: Int, width: int) -> list[ir.Value]:
        if self.lanes is Lanes.DEPTHWISE:
            places = (self._vector(source, v, offset) for v in range(width))
            return [self.builder.load(place, align=1) for place in places]
        place = self.code.pointer(source, self.math.type.element, offset)
        return [self.math.spread(self.builder.load(place, align=1))] * width
