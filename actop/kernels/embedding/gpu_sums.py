"""A GPU thread's sums, for a *unit* of neighbouring columns.

A table's rows are padded to whole units, and aligned to them.
"""

from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, Int, Variable, Variables
from actop.codegen.ptx import PtxArithmetic
from actop.codegen.storage import ITEMSIZE, STORED
from actop.kernels.embedding.work import WEIGHTS, BagWork, Feature, Pooling, is_row
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.coding import Coding
from actop.kernels.toolkit.gpu_codes import decoded
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES


class Scheme(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    pooling: Pooling
    codings: tuple[Coding, ...]  # `Feature.reader` is a place in this
    unit: int  # columns
    in_flight: int  # rows that a thread loads before it uses the first
    # How many blocks must fit in a multiprocessor's registers. Left to itself, the assembler saves
    # registers by loading one row at a time.
    blocks: int


class BagSums:
    def __init__(self, work: BagWork, scheme: Scheme, math: PtxArithmetic) -> None:
        self.work, self.job, self.scheme, self.math = work, work.job, scheme, math
        self.code, self.builder, self.kernel = work.code, work.code.builder, work.job.kernel
        self.totals = Accumulators(math, scheme.unit)
        self.left_out = self.code.variable(0)  # the count of indices that were padding

    def clear(self) -> None:
        self.left_out.value = self.code.integer(0)
        self.totals.clear()

    def add_stored(self, sums: Int, unit: Int) -> None:
        """Adds a unit of the row of sums at this address."""
        size, count = self.math.size, self.scheme.unit
        kind = ir.VectorType(self.math.type, LOAD_BYTES // size)
        starts = (sums + (unit * count + k) * size for k in range(0, count, kind.count))
        vectors = (self.code.load(start, kind, align=LOAD_BYTES) for start in starts)
        self.totals.add(value for vector in vectors for value in self.code.unpack(vector))

    def add_rows(self, feature: Feature, unit: Int, begin: Int, end: Int) -> None:
        """Adds the rows of a short run of indices. Their biases are summed once for all columns."""
        code, codings, biases = self.code, self.scheme.codings, Accumulators(self.math, 1)
        for reader, coding in enumerate(codings):
            with code.when(((feature.reader == reader) | (len(codings) == 1)) & (begin < end)):
                codes = feature.codes + unit * (self.scheme.unit * coding.bits // 8)
                self._sum_rows(feature._replace(codes=codes), coding, begin, end, biases)
        self.totals.add(biases.get() * self.scheme.unit)

    def _sum_rows(
        self, feature: Feature, coding: Coding, begin: Int, end: Int, biases: Accumulators
    ) -> None:
        """Emits a software pipeline: each iteration adds rows, loads the next, and reads indices.

        In straight code, the assembler would wait for one row before it asked for the next.
        """
        code, group = self.code, range(self.scheme.in_flight)
        count, done = code.narrow(end - begin), Variable(code, I32(0))

        def position(step: Int) -> Int:
            return begin + code.integer(step.min(count - 1).ir)

        def read_indices(first: Int) -> list[ir.Value]:
            return [self.work.index(position(first + k)).ir for k in group]

        def load_rows() -> list[list[ir.Value]]:
            steps = [done.value + k for k in group]
            rows = [
                self._load(feature, coding, index.value, position(step), step < count)
                for index, step in zip(indices.each, steps, strict=True)
            ]
            indices.set(read_indices(done.value + len(group)))
            return rows

        indices = Variables(code, read_indices(done.value))
        held = [Variables(code, row) for row in load_rows()]
        with code.loop_while(lambda: done.value < count):
            for row in held:
                self._add(row.get(), coding, biases)
            done.value += len(group)
            with code.when(done.value < count):
                for row, values in zip(held, load_rows(), strict=True):
                    row.set(values)

    def _load(
        self, feature: Feature, coding: Coding, index: Int, position: Int, is_in_bag: Int
    ) -> list[ir.Value]:
        """Loads a row as stored: whether it counts, its weight, its scale and bias, its codes.

        An index that is skipped reads row 0, so that no branch keeps the loads apart.
        """
        code, pooling, weight = self.code, self.scheme.pooling, I32(0)
        counts = is_in_bag & is_row(index, feature, pooling)
        if pooling.is_padded:
            self.left_out.value += code.flag(is_in_bag & (index == feature.padding))
        if pooling.is_weighted:
            place = self.job.addresses[WEIGHTS] + position * self.job.stride(WEIGHTS)
            weight = code.load(place, STORED[self.kernel.operands[WEIGHTS].dtype])
        row = code.integer(self.builder.select(counts.ir, code.c_int(index), I32(0)))
        pair, size = coding.pair_bytes, self.scheme.unit * coding.bits // 8
        affine = self._words(feature.affine + row * pair, pair)
        stride = code.integer(code.c_int(feature.codes_stride))  # a 32-bit product is quicker
        codes = self._words(feature.codes + row * stride, size)
        return [counts.ir, weight, *affine, *codes]

    def _add(self, row: list[ir.Value], coding: Coding, biases: Accumulators) -> None:
        builder, (counts, weight, *words), split = self.builder, row, ITEMSIZE[coding.affine] // 2
        affine = [builder.select(counts, word, I32(0)) for word in words[:split]]
        scale, bias = self.math.from_words(affine, coding.affine)
        if self.scheme.pooling.is_weighted:
            given = self.math.widen(weight, self.kernel.operands[WEIGHTS].dtype)
            factor = builder.select(counts, given, self.math.type(0))
            scale, bias = builder.fmul(scale, factor), builder.fmul(bias, factor)
        biases.add([bias])
        self.totals.add_products([scale], decoded(self.math, words[split:], coding.bits))

    def _words(self, start: Int, size: int) -> list[ir.Value]:
        return self.code.unpack(self.code.load(start, ir.VectorType(I32, size // 4), align=size))
