"""The GPU's kernels for bags.

A thread sums a *unit* of neighbouring columns over a bag's rows, and a block takes some bags of
one feature. It puts off any long bag until the rest are done, and then shares it among all its
threads. Rows are padded to whole units, and aligned to them.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import F32, I32, VOID, Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.codegen.storage import ITEMSIZE, STORED
from actop.functor.expression import input_at
from actop.kernels.embedding.work import (
    FURTHER,
    WEIGHTS,
    Feature,
    Form,
    Pooling,
    Work,
    is_row,
    word_count,
)
from actop.launch.cuda.compiler import Source
from actop.launch.cuda.units import Elements, RaggedUnit, lanes_of, shared_array
from actop.launch.kernel import BLOCK, Kernel

_LONG = 128  # indices in a bag, beyond which a block shares it
_RUN = 16  # indices of a long bag that a thread takes at a time
_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"
_ANY_IN_BLOCK = (
    "{ .reg .pred p; setp.ne.u32 p, $1, 0; bar.red.or.pred p, 0, p; selp.u32 $0, 1, 0, p; }"
)
_ONE, _FRACTION_BITS = 127, 23  # float32's exponent field for 1, and the bits below that field


class Scheme(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    pooling: Pooling
    forms: tuple[Form, ...]  # `Feature.reader` is a place in this
    unit: int  # columns
    in_flight: int  # rows that a thread loads before it uses the first
    # That a multiprocessor must have registers for. Left to itself, the assembler saves registers
    # by loading one row at a time.
    blocks: int


def pooling_source(kernel: Kernel, scheme: Scheme) -> Source:
    """Its tasks are blocks, each of `per_task` bags or, unpooled, indices."""

    def emit(code: Code, word: Callable[[int], Int], capability: tuple[int, int]) -> None:
        thread = _Thread(Work(code, kernel, word), scheme, capability)
        thread.unpool() if scheme.pooling.mode == "none" else thread.pool()

    return Source(repr((kernel.key, scheme)), word_count(kernel), emit, blocks=scheme.blocks)


def scan_source(kernel: Kernel) -> Source:
    """A thread checks an offset and an index. The extra word is the address of a `Report`."""

    def emit(code: Code, word: Callable[[int], Int], _: tuple[int, int]) -> None:
        work, (block, member) = Work(code, kernel, word), _place(code)
        position, count = block * BLOCK + member, work.bags.feature_count
        with code.when(position < work.bags.offset_count), code.when(work.is_bad_offset(position)):
            work.note("bad_offset", position)
        number = work.feature_at(position)
        with code.when(number.is_below(count)):
            is_bad = work.is_bad_index(position, work.feature(number).rows)
            with code.when(is_bad):
                work.note("bad_index", position * count + number)

    return Source(repr((kernel.key, "scan")), word_count(kernel) + 1, emit)


def _place(code: Code) -> list[Int]:
    """(the block's number, the thread's number in it)"""
    return [code.call_int(f"llvm.nvvm.read.ptx.sreg.{name}.x") for name in ("ctaid", "tid")]


def _divmod(code: Code, dividend: Int, divisor: Int) -> tuple[Int, Int]:
    """In 32 bits, which a GPU divides several times as fast."""
    quotient = code.integer(code.builder.udiv(code.c_int(dividend), code.c_int(divisor)))
    return quotient, dividend - quotient * divisor


def _low(code: Code, number: Int) -> Int:
    """Tells the compiler that 32 bits hold it, so that a product is one instruction."""
    return code.integer(code.c_int(number))


def _assign(variables: list[Variable], values: list[ir.Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


class _Thread:
    def __init__(self, work: Work, scheme: Scheme, capability: tuple[int, int]) -> None:
        self.work, self.job, self.bags, self.scheme = work, work.job, work.bags, scheme
        self.code, self.builder, self.kernel = work.code, work.code.builder, work.job.kernel
        self.math = PtxArithmetic(self.code, self.kernel.precision, capability)
        self.elements = Elements(self.math)
        self.block, self.member = _place(self.code)
        self.sums = [Variable(self.code, self.math.type(0)) for _ in range(scheme.unit)]
        self.left_out = self.code.variable(0)  # the count of indices that were padding

    def pool(self) -> None:
        code, work, bags = self.code, self.work, self.bags
        blocks = _divmod(code, bags.batch + bags.per_task - 1, bags.per_task)[0]
        number, part = _divmod(code, self.block, blocks)
        feature, first = work.feature(number), part * bags.per_task
        samples, units = bags.per_task.min(bags.batch - first), self._units(feature.width)
        first_bag, has_long = number * bags.batch + first, code.variable(0)
        with code.range(self.member, samples * units, BLOCK) as item:
            sample, unit = _divmod(code, item, units)
            begin, end = work.span(first_bag + sample)
            with code.either(end - begin <= _LONG, likely=True) as (short, long):
                with short:
                    self._clear()
                    self._sum(feature, unit, begin, end)
                    sums = self._pooled(self._values(), end - begin - self.left_out.value)
                    self._finish_unit(sums, first + sample, feature.column, feature.width, unit)
                with long:
                    has_long.value = code.integer(1)
        vote = code.assembly(_ANY_IN_BLOCK, "=r,r", I32, [code.c_int(has_long.value)], ordered=True)
        with code.when(code.integer(vote) != 0, likely=False), code.range(0, samples) as sample:
            begin, end = work.span(first_bag + sample)
            with code.when(end - begin > _LONG):
                self._share(feature, first + sample, begin, end)

    def unpool(self) -> None:
        code, work, bags = self.code, self.work, self.bags
        first, units = self.block * bags.per_task, self._units(bags.widest)
        rows = bags.per_task.min(work.index_count - first)
        with code.range(self.member, rows * units, BLOCK) as item:
            row, unit = _divmod(code, item, units)
            position, number = first + row, work.feature_at(first + row)
            self._clear()
            with code.when(number.is_below(bags.feature_count)):
                self._sum(work.feature(number), unit, position, position + 1)
            self._finish_unit(self._values(), position, code.integer(0), bags.widest, unit)

    def _units(self, width: Int) -> Int:
        return width.ceil_div(self.scheme.unit)

    def _clear(self) -> None:
        self.left_out.value = self.code.integer(0)
        for total in self.sums:
            total.set(self.math.type(0))

    def _values(self) -> list[ir.Value]:
        return [total.get() for total in self.sums]

    def _share(self, feature: Feature, row: Int, begin: Int, end: Int) -> None:
        """Teams of threads take runs of the bag in turn, and then a thread totals each column."""
        code, size, units = self.code, self.scheme.unit, self._units(feature.width)
        across = units.min(BLOCK)
        team, place = _divmod(code, self.member, across)
        teams = _divmod(code, code.integer(BLOCK), across)[0]
        shared = shared_array(code, self.math.type, BLOCK * size)
        left_out = shared_array(code, self.left_out.get().type, BLOCK)
        with code.range(0, units, BLOCK) as first:
            self._clear()
            stop = code.choose((team < teams) & (first + place < units), end, begin)
            with code.range(begin + team * _RUN, stop, teams * _RUN) as start:
                self._sum(feature, first + place, start, end.min(start + _RUN))
            for lane, value in enumerate(self._values()):
                self.builder.store(value, shared(self.member * size + lane))
            self.builder.store(self.left_out.get(), left_out(self.member))
            code.call("llvm.nvvm.barrier0", VOID)
            columns = (across * size).min(feature.width - first * size)
            with code.range(self.member, columns, BLOCK) as column:
                total, count = Variable(code, self.math.type(0)), code.variable(end - begin)
                with code.range(0, teams * across, across) as leader:
                    part = self.builder.load(shared(leader * size + column))
                    total.set(self.builder.fadd(total.get(), part))
                    count.value -= code.integer(self.builder.load(left_out(leader)))
                (value,) = self._pooled([total.get()], count.value)
                self._finish_column(value, row, feature.column + first * size + column)
            code.call("llvm.nvvm.barrier0", VOID)

    def _sum(self, feature: Feature, unit: Int, begin: Int, end: Int) -> None:
        """Adds at most _LONG rows to the sums. Their biases are the same for each column."""
        code, forms, biases = self.code, self.scheme.forms, Variable(self.code, self.math.type(0))
        for reader, form in enumerate(forms):
            with code.when(((feature.reader == reader) | (len(forms) == 1)) & (begin < end)):
                codes = feature.codes + unit * (self.scheme.unit * form.bits // 8)
                self._sum_rows(feature._replace(codes=codes), form, begin, end, biases)
        for total in self.sums:
            total.set(self.builder.fadd(total.get(), biases.get()))

    def _sum_rows(
        self, feature: Feature, form: Form, begin: Int, end: Int, biases: Variable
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
                self._load(feature, form, index.value, position(step), step < count)
                for index, step in zip(indices, steps, strict=True)
            ]
            _assign(indices, read_indices(done.value + len(group)))
            return rows

        indices = [Variable(code, index) for index in read_indices(done.value)]
        held = [[Variable(code, value) for value in row] for row in load_rows()]
        with code.loop_while(lambda: done.value < count):
            for row in held:
                self._add([variable.get() for variable in row], form, biases)
            done.value += len(group)
            with code.when(done.value < count):
                for row, values in zip(held, load_rows(), strict=True):
                    _assign(row, values)

    def _load(
        self, feature: Feature, form: Form, index: Int, position: Int, is_in_bag: Int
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
        pair, size = 2 * ITEMSIZE[form.affine], self.scheme.unit * form.bits // 8
        affine = self._words(feature.affine + row * pair, pair)
        codes = self._words(feature.codes + row * _low(code, feature.codes_stride), size)
        return [counts.ir, weight, *affine, *codes]

    def _add(self, row: list[ir.Value], form: Form, biases: Variable) -> None:
        builder, (counts, weight, *words), split = self.builder, row, ITEMSIZE[form.affine] // 2
        affine = [builder.select(counts, word, I32(0)) for word in words[:split]]
        scale, bias = self.elements.from_words(affine, form.affine)
        if self.scheme.pooling.is_weighted:
            given = self.elements.widen(weight, self.kernel.operands[WEIGHTS].dtype)
            factor = builder.select(counts, given, self.math.type(0))
            scale, bias = builder.fmul(scale, factor), builder.fmul(bias, factor)
        biases.set(builder.fadd(biases.get(), bias))
        for total, value in zip(self.sums, self._decoded(words[split:], form), strict=True):
            total.set(self._multiply_add(scale, value, total.get()))

    def _words(self, start: Int, size: int) -> list[ir.Value]:
        kind = ir.VectorType(I32, size // 4)
        vector = self.builder.load(self.code.pointer(start, kind), align=size)
        return [self.builder.extract_element(vector, I32(k)) for k in range(kind.count)]

    def _decoded(self, words: list[ir.Value], form: Form) -> list[ir.Value]:
        """A GPU converts integers slowly. So a code is masked where it lies, under the exponent
        that makes its lowest bit worth 1, and the power of two that this adds is subtracted.
        """
        builder, values = self.builder, []
        for half in (part for word in words for part in (word, builder.lshr(word, I32(16)))):
            for shift in range(0, 16, form.bits):
                mask, power = (1 << form.bits) - 1 << shift, _FRACTION_BITS - shift
                operands = [half, I32(mask), I32(_ONE + power << _FRACTION_BITS)]
                raised = builder.bitcast(
                    self.code.assembly(_AND_OR, "=r,r,r,r", I32, operands), F32
                )
                values.append(self.math.convert(builder.fsub(raised, F32(2.0**power))))
        return values

    def _multiply_add(self, *args: ir.Value) -> ir.Value:
        return self.code.call(f"llvm.fma.f{self.kernel.precision.bits}", self.math.type, *args)

    def _pooled(self, sums: list[ir.Value], count: Int) -> list[ir.Value]:
        if self.scheme.pooling.mode != "mean":
            return sums
        kind = self.math.type
        share = self.builder.fdiv(kind(1), self.builder.sitofp(count.max(1).ir, kind))
        return [self.builder.fmul(total, share) for total in sums]

    def _finish_unit(
        self, sums: list[ir.Value], number: Int, first: Int, width: Int, unit: Int
    ) -> None:
        """Into this row of the result, where the table has `width` columns from `first` on."""
        kernel, row, lanes = self.kernel, self.work.row(number), lanes_of(self.kernel)
        further = [index for index in kernel.varying_inputs() if index >= FURTHER]
        constants = self.job.row_constants(self.math, row, self.elements.load)
        (place,), end = kernel.outputs, first + width
        for start in range(0, len(sums), lanes):
            column = first + unit * self.scheme.unit + start
            with self.code.when(column < end):
                part = RaggedUnit(self.job, self.elements, row, column, end)
                loaded = {0: sums[start : start + lanes], **part.load(further)}
                inputs = [{input_at(i): loaded[i][k] for i in loaded} for k in range(lanes)]
                part.store({place: [self._activate(constants | own) for own in inputs]})

    def _finish_column(self, total: ir.Value, number: Int, column: Int) -> None:
        job, result = self.job, self.kernel.operands[-1]
        row = [start + column * job.stride(i) for i, start in enumerate(self.work.row(number))]
        leaves = (v for v in self.kernel.program.nodes() if v.op in ("input", "parameter"))
        known = {
            value: total
            if value is input_at(0)
            else job.leaf(self.math, value, row, self.elements.load)
            for value in leaves
        }
        stored = self.elements.narrow(self._activate(known), result.dtype)
        self.builder.store(stored, self.code.pointer(row[-1], stored.type))

    def _activate(self, known: Known) -> ir.Value:
        program = self.kernel.program
        self.math.evaluate(program.nodes(), known)
        return known[program.outputs[0]]
