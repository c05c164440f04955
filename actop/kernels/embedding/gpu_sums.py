"""A GPU thread's sums, for a *unit* of neighbouring columns.

PackedRows are padded to whole units, and aligned to them.
"""

from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import F32, I32, Code, Int, Variable
from actop.codegen.storage import ITEMSIZE, STORED
from actop.kernels.embedding.work import WEIGHTS, BagWork, Coding, Feature, Pooling, is_row
from actop.kernels.toolkit.gpu_units import LOAD_BYTES, Elements

_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"
_ONE, _FRACTION_BITS = 127, 23  # float32's exponent field for 1, and the bits below that field


class Scheme(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    pooling: Pooling
    codings: tuple[Coding, ...]  # `Feature.reader` is a place in this
    unit: int  # columns
    in_flight: int  # rows that a thread loads before it uses the first
    # That a multiprocessor must have registers for. Left to itself, the assembler saves registers
    # by loading one row at a time.
    blocks: int


def _low(code: Code, number: Int) -> Int:
    """Tells the compiler that 32 bits hold it, so that a product is one instruction."""
    return code.integer(code.c_int(number))


def _assign(variables: list[Variable], values: list[ir.Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


class BagSums:
    def __init__(self, work: BagWork, scheme: Scheme, elements: Elements) -> None:
        self.work, self.job, self.scheme, self.elements = work, work.job, scheme, elements
        self.code, self.builder, self.kernel = work.code, work.code.builder, work.job.kernel
        self.math = elements.math
        self._totals = [Variable(self.code, self.math.type(0)) for _ in range(scheme.unit)]
        self.left_out = self.code.variable(0)  # the count of indices that were padding

    def clear(self) -> None:
        self.left_out.value = self.code.integer(0)
        for total in self._totals:
            total.set(self.math.type(0))

    def values(self) -> list[ir.Value]:
        return [total.get() for total in self._totals]

    def add_stored(self, sums: Int, unit: Int) -> None:
        """From a row of sums at this address."""
        dtype = self.kernel.precision.name
        size, lanes = ITEMSIZE[dtype], LOAD_BYTES // ITEMSIZE[dtype]
        for first in range(0, self.scheme.unit, lanes):
            start = sums + (unit * self.scheme.unit + first) * size
            place = self.code.pointer(start, ir.VectorType(self.math.type, lanes))
            vector = self.builder.load(place, align=LOAD_BYTES)
            for lane, total in enumerate(self._totals[first : first + lanes]):
                value = self.builder.extract_element(vector, I32(lane))
                total.set(self.builder.fadd(total.get(), value))

    def add_rows(self, feature: Feature, unit: Int, begin: Int, end: Int) -> None:
        """For a short run of indices. The rows' biases are the same for each column."""
        code, codings, biases = (
            self.code,
            self.scheme.codings,
            Variable(self.code, self.math.type(0)),
        )
        for reader, coding in enumerate(codings):
            with code.when(((feature.reader == reader) | (len(codings) == 1)) & (begin < end)):
                codes = feature.codes + unit * (self.scheme.unit * coding.bits // 8)
                self._sum_rows(feature._replace(codes=codes), coding, begin, end, biases)
        for total in self._totals:
            total.set(self.builder.fadd(total.get(), biases.get()))

    def _sum_rows(
        self, feature: Feature, coding: Coding, begin: Int, end: Int, biases: Variable
    ) -> None:
        """A turn of the loop uses the rows that the turn before loaded, from indices older still.

        In straight code, the assembler would wait for one row before it asked for the next.
        """
        code, group = self.code, range(self.scheme.in_flight)
        count, done = Int(self.builder, code.c_int(end - begin)), Variable(code, I32(0))

        def position(step: Int) -> Int:
            return begin + code.integer(step.min(count - 1).ir)

        def read_indices(first: Int) -> list[ir.Value]:
            return [self.work.index(position(first + k)).ir for k in group]

        def load_rows() -> list[list[ir.Value]]:
            steps = [done.value + k for k in group]
            rows = [
                self._load(feature, coding, index.value, position(step), step < count)
                for index, step in zip(indices, steps, strict=True)
            ]
            _assign(indices, read_indices(done.value + len(group)))
            return rows

        indices = [Variable(code, index) for index in read_indices(done.value)]
        held = [[Variable(code, value) for value in row] for row in load_rows()]
        with code.loop_while(lambda: done.value < count):
            for row in held:
                self._add([variable.get() for variable in row], coding, biases)
            done.value += len(group)
            with code.when(done.value < count):
                for row, values in zip(held, load_rows(), strict=True):
                    _assign(row, values)

    def _load(
        self, feature: Feature, coding: Coding, index: Int, position: Int, is_in_bag: Int
    ) -> list[ir.Value]:
        """[whether it counts, its weight, words of scale and bias, words of codes], as stored.

        An index that is skipped reads row 0, so that no branch keeps the loads apart.
        """
        code, pooling, weight = self.code, self.scheme.pooling, I32(0)
        counts = is_in_bag & is_row(index, feature, pooling)
        if pooling.is_padded:
            self.left_out.value += code.flag(is_in_bag & (index == feature.padding))
        if pooling.is_weighted:
            place = self.job.addresses[WEIGHTS] + position * self.job.stride(WEIGHTS)
            kind = STORED[self.kernel.operands[WEIGHTS].dtype]
            weight = self.builder.load(code.pointer(place, kind))
        row = code.integer(self.builder.select(counts.ir, code.c_int(index), I32(0)))
        pair, size = 2 * ITEMSIZE[coding.affine], self.scheme.unit * coding.bits // 8
        affine = self._words(feature.affine + row * pair, pair)
        codes = self._words(feature.codes + row * _low(code, feature.codes_stride), size)
        return [counts.ir, weight, *affine, *codes]

    def _add(self, row: list[ir.Value], coding: Coding, biases: Variable) -> None:
        builder, (counts, weight, *words), split = self.builder, row, ITEMSIZE[coding.affine] // 2
        affine = [builder.select(counts, word, I32(0)) for word in words[:split]]
        scale, bias = self.elements.from_words(affine, coding.affine)
        if self.scheme.pooling.is_weighted:
            given = self.elements.widen(weight, self.kernel.operands[WEIGHTS].dtype)
            factor = builder.select(counts, given, self.math.type(0))
            scale, bias = builder.fmul(scale, factor), builder.fmul(bias, factor)
        biases.set(builder.fadd(biases.get(), bias))
        for total, value in zip(self._totals, self._decoded(words[split:], coding), strict=True):
            total.set(self._multiply_add(scale, value, total.get()))

    def _words(self, start: Int, size: int) -> list[ir.Value]:
        kind = ir.VectorType(I32, size // 4)
        vector = self.builder.load(self.code.pointer(start, kind), align=size)
        return [self.builder.extract_element(vector, I32(k)) for k in range(kind.count)]

    def _decoded(self, words: list[ir.Value], coding: Coding) -> list[ir.Value]:
        """A GPU converts integers slowly. So a code is masked where it lies, under the exponent
        that makes its lowest bit worth 1, and the power of two that this adds is subtracted.
        """
        builder, values = self.builder, []
        for half in (part for word in words for part in (word, builder.lshr(word, I32(16)))):
            for shift in range(0, 16, coding.bits):
                mask, power = (1 << coding.bits) - 1 << shift, _FRACTION_BITS - shift
                operands = [half, I32(mask), I32(_ONE + power << _FRACTION_BITS)]
                raised = builder.bitcast(
                    self.code.assembly(_AND_OR, "=r,r,r,r", I32, operands), F32
                )
                values.append(self.math.convert(builder.fsub(raised, F32(2.0**power))))
        return values

    def _multiply_add(self, *args: ir.Value) -> ir.Value:
        return self.code.call(f"llvm.fma.f{self.kernel.precision.bits}", self.math.type, *args)
