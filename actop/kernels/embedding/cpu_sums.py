"""A CPU function that adds up a run of one table's rows, with the sums in registers.

It is compiled for the table's width, so that it reads no byte past a row's end. The activation is
not part of it: every epilogue calls the same function.
"""

from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I64, Code, Int
from actop.functor.precision import Precision
from actop.kernels.embedding.work import Feature, Pooling, integer_at, is_row, stride_of
from actop.kernels.toolkit import cpu_codes, words
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.coding import Coding
from actop.kernels.toolkit.cpu_thread import subroutine
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import ceil_div
from actop.launch.kernel import Operand

AHEAD = 32  # indices between a row's prefetch and its use
_TOTALS = 8  # vectors of sums at a time, which leaves half of AVX2's registers for decoding


class Reader(NamedTuple):
    """What is fixed when the function is compiled."""

    coding: Coding
    width: int
    precision: Precision
    indices: Operand
    weights: Operand
    pooling: Pooling


class Run(NamedTuple):
    """The arguments of the function, which gives the count of indices that are not padding."""

    feature: Int  # the address of its words
    sources: Int  # the address of four words: the address and stride of the indices and weights
    begin: Int
    end: Int
    horizon: Int  # the last position whose row may be prefetched
    onto: Int  # the address of the sums so far
    sums: Int  # where the new sums go, padded to two vectors


def address(reader: Reader) -> int:
    return subroutine(repr(reader), lambda code: _Sums(code, reader).emit(), I64, len(Run._fields))


class _Sums:
    def __init__(self, code: Code, reader: Reader) -> None:
        self.code, self.builder, self.reader = code, code.builder, reader
        self.run = Run(*code.arguments)
        self.feature = words.read_at(Feature, code, self.run.feature)
        self.sources = [code.word(self.run.sources, place) for place in range(4)]
        self.lanes = processor().lanes(reader.precision)
        self.math = Simd(code, reader.precision, self.lanes)

    def emit(self) -> None:
        code, run, step = self.code, self.run, _TOTALS * self.lanes
        rest = (self.reader.width - 1) % step + 1
        last = self.reader.width - rest
        with code.range(0, last, step) as column:
            self._pass(column, step, is_last=False)
        self._pass(code.integer(last), rest, is_last=True)
        count = code.variable(run.end - run.begin)
        if self.reader.pooling.is_padded:
            with code.range(run.begin, run.end) as position:
                count.value -= code.flag(self._index(position) == self.feature.padding)
        code.give(count.value)

    def _pass(self, column: Int, columns: int, *, is_last: bool) -> None:
        """Sums some columns of every row. A row's bias serves all columns, and is summed once."""
        code, builder, run, bits = self.code, self.builder, self.run, self.reader.coding.bits
        codes, size = self.feature.codes + (column * bits >> 3), columns * bits // 8
        totals = Accumulators(self.math, ceil_div(size, self.lanes) * 8 // bits)
        biases = Accumulators(self.math.scalar, 1)
        with code.range(run.begin, run.end) as position:
            self._prefetch(self._index((position + AHEAD).min(run.horizon)), codes, size, is_last)
            index = self._index(position)
            with code.when(is_row(index, self.feature, self.reader.pooling), likely=True):
                scale, bias = self._affine(index, position)
                biases.add([bias])
                row = cpu_codes.decoded(
                    self.math, codes + index * self.feature.codes_stride, size, bits
                )
                totals.add_products([self.math.spread(scale)], row)
        totals.add([self.math.spread(*biases.get())] * len(totals.each))
        for place, vector in enumerate(cpu_codes.in_order(self.math, totals.get(), bits)):
            offset = (column + place * self.lanes) * self.math.size
            onto, target = (self.math.at(a, offset) for a in (run.onto, run.sums))
            builder.store(builder.fadd(builder.load(onto), vector), target)

    def _index(self, position: Int) -> Int:
        operand, (indices, stride, _, _) = self.reader.indices, self.sources
        return integer_at(self.code, operand, indices, position * stride_of(operand, stride))

    def _prefetch(self, index: Int, codes: Int, size: int, is_last: bool) -> None:
        """Prefetches a row. A prefetch cannot fault, so the index needs no check."""
        start = codes + index * self.feature.codes_stride
        for offset in (*range(0, size, CACHE_LINE), *[size - 1] * is_last):
            self.code.prefetch(start + offset)
        if is_last:
            self.code.prefetch(self.feature.affine + index * self.feature.affine_stride)

    def _affine(self, index: Int, position: Int) -> list[ir.Value]:
        """Loads a row's scale and bias, times its weight."""
        both = Simd(self.code, self.reader.precision, 2)
        start = self.feature.affine + index * self.feature.affine_stride
        pair = both.load(start, self.reader.coding.affine)
        if self.reader.pooling.is_weighted:
            operand, (_, _, weights, stride) = self.reader.weights, self.sources
            place = weights + position * stride_of(operand, stride)
            pair = self.builder.fmul(pair, both.spread(both.scalar.load(place, operand.dtype)))
        return self.code.unpack(pair)
