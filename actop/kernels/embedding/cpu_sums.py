"""A CPU function that adds up a run of one table's rows, with the sums in registers.

It is compiled for the table's width, so that it reads no byte past a row's end. The activation is
not part of it: every epilogue calls the same function.
"""

from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, type_suffix
from actop.codegen.builder import I8, I32, I64, Code, Int, Variable
from actop.codegen.storage import STORED
from actop.functor.precision import Precision
from actop.kernels.embedding.work import (
    Coding,
    Pooling,
    integer_at,
    is_row,
    read_feature,
    stride_of,
)
from actop.kernels.toolkit.cpu_function import use_whole_vectors
from actop.kernels.toolkit.cpu_vectors import load_scalar, storage
from actop.launch import jit
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import ceil_div
from actop.launch.kernel import Operand

AHEAD = 32  # indices between a row's prefetch and its use. 16 took up to a quarter longer.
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
    """The function's arguments. It gives the count of indices that are not padding."""

    feature: Int  # the address of its words
    sources: Int  # that of four words: the address and stride of the indices, then the weights'
    begin: Int
    end: Int
    horizon: Int  # the last position whose row may be prefetched
    onto: Int  # the address of the sums so far
    sums: Int  # where the new ones go, padded to two vectors


def address(reader: Reader) -> int:
    def build(module: ir.Module, symbol: str) -> None:
        code = Code.define(module, symbol, I64, arguments=len(Run._fields))
        use_whole_vectors(code)
        _Sums(code, reader).emit()

    return jit.function(repr(reader), build)


class _Sums:
    def __init__(self, code: Code, reader: Reader) -> None:
        self.code, self.builder, self.reader = code, code.builder, reader
        self.run = Run(*code.arguments)
        self.feature = read_feature(code, self.run.feature)
        self.sources = [code.word(self.run.sources, place) for place in range(4)]
        self.lanes = processor().vector_bytes * 8 // reader.precision.bits
        self.math, self.scalar = (Arithmetic(code, reader.precision, n) for n in (self.lanes, None))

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
        """So many columns of every row. The biases are the same for all, and summed once."""
        code, builder, run, bits = self.code, self.builder, self.run, self.reader.coding.bits
        codes, size = self.feature.codes + (column * bits >> 3), columns * bits // 8
        vectors = ceil_div(size, self.lanes) * 8 // bits
        totals = [Variable(code, self.math.type(None)) for _ in range(vectors)]
        biases = Variable(code, self.scalar.type(0))
        with code.range(run.begin, run.end) as position:
            self._prefetch(self._index((position + AHEAD).min(run.horizon)), codes, size, is_last)
            index = self._index(position)
            with code.when(is_row(index, self.feature, self.reader.pooling), likely=True):
                scale, bias = self._affine(index, position)
                biases.set(builder.fadd(biases.get(), bias))
                row = self._decoded(codes + index * self.feature.codes_stride, size)
                for total, vector in zip(totals, row, strict=True):
                    total.set(self._multiply_add(self.math.spread(scale), vector, total.get()))
        sums = [builder.fadd(total.get(), self.math.spread(biases.get())) for total in totals]
        itemsize = self.reader.precision.bits // 8
        for place, vector in enumerate(self._in_order(sums)):
            offset = (column + place * self.lanes) * itemsize
            onto, target = (code.pointer(a, vector.type, offset) for a in (run.onto, run.sums))
            builder.store(builder.fadd(builder.load(onto), vector), target)

    def _index(self, position: Int) -> Int:
        operand, (indices, stride, _, _) = self.reader.indices, self.sources
        return integer_at(self.code, operand, indices, position * stride_of(operand, stride))

    def _prefetch(self, index: Int, codes: Int, size: int, is_last: bool) -> None:
        """A prefetch cannot fault, so this index needs no check."""
        start = codes + index * self.feature.codes_stride
        for offset in (*range(0, size, CACHE_LINE), *[size - 1] * is_last):
            self.code.prefetch(start + offset)
        if is_last:
            self.code.prefetch(self.feature.affine + index * self.feature.affine_stride)

    def _affine(self, index: Int, position: Int) -> list[ir.Value]:
        """A row's scale and bias, times its weight."""
        code, builder, dtype = self.code, self.builder, self.reader.coding.affine
        both = Arithmetic(code, self.reader.precision, 2)
        start = self.feature.affine + index * self.feature.affine_stride
        stored = builder.load(code.pointer(start, both.of(STORED[dtype])), align=1)
        pair = storage(both).widen(stored, dtype)
        if self.reader.pooling.is_weighted:
            operand, (_, _, weights, stride) = self.reader.weights, self.sources
            place = weights + position * stride_of(operand, stride)
            pair = builder.fmul(pair, both.spread(load_scalar(self.scalar, place, operand.dtype)))
        return [builder.extract_element(pair, I32(place)) for place in range(2)]

    def _decoded(self, start: Int, size: int) -> list[ir.Value]:
        """`size` bytes of codes. With 4 bits, a vector of even columns and then one of odd."""
        builder, math, vectors = self.builder, self.math, []
        for offset in range(0, size, self.lanes):
            count = min(size - offset, self.lanes)
            place = self.code.pointer(start, ir.VectorType(I8, count), offset)
            stored = builder.load(place, align=1)
            padded = math.of(I32)([min(lane, count) for lane in range(self.lanes)])
            codes = builder.shuffle_vector(stored, stored.type(None), padded)
            parts = [builder.zext(codes, math.of(I32))]
            if self.reader.coding.bits == 4:
                low = builder.and_(parts[0], math.constant(I32, 15))
                parts = [low, builder.lshr(parts[0], math.constant(I32, 4))]
            vectors += [builder.sitofp(part, math.type) for part in parts]
        return vectors

    def _in_order(self, sums: list[ir.Value]) -> list[ir.Value]:
        if self.reader.coding.bits == 8:
            return sums
        order = [column // 2 + column % 2 * self.lanes for column in range(2 * self.lanes)]
        halves = [self.math.of(I32)(half) for half in (order[: self.lanes], order[self.lanes :])]
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [self.builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]

    def _multiply_add(self, *args: ir.Value) -> ir.Value:
        return self.code.call(f"llvm.fmuladd.{type_suffix(self.math.type)}", self.math.type, *args)
