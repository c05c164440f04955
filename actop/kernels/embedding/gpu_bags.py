"""The GPU's kernels for bags.

A block takes some bags of one feature, and a thread a unit of columns of one bag. The block puts
off any long bag until the rest are done, and then shares it among all its threads. A bag too long
for one block is shared out first: `sum_pieces` sums each *piece* of the indices that lies within
one bag, and `pool` then adds up those sums.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import I32, VOID, WORD, Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at
from actop.functor.precision import Precision
from actop.kernels.embedding.gpu_sums import BagSums, Scheme
from actop.kernels.embedding.work import FURTHER, BagWork, Feature, word_count
from actop.kernels.toolkit.epilogue import finish_element
from actop.kernels.toolkit.gpu_units import Elements, RaggedUnit, lanes_of, shared_array
from actop.launch.cuda.compiler import Source
from actop.launch.kernel import BLOCK, Kernel

PIECE_BLOCKS = 1024  # the most that take pieces: about as many as a large GPU runs at once
_LONG = 64  # indices in a bag, beyond which a block shares it
_LONGEST_RUN = 64  # indices of a long bag that a thread takes at a time
_OWNER, _LEFT_OUT = range(2)  # the words that start a piece. Its sums follow.
_HEADER = 2 * WORD
_ANY_IN_BLOCK = (
    "{ .reg .pred p; setp.ne.u32 p, $1, 0; bar.red.or.pred p, 0, p; selp.u32 $0, 1, 0, p; }"
)


def piece_bytes(widest: Any, scheme: Scheme, precision: Precision) -> Any:
    return (widest + scheme.unit - 1 & -scheme.unit) * (precision.bits // 8) + _HEADER


def source(kernel: Kernel, scheme: Scheme, role: str) -> Source:
    """`role` is "pool", "unpool" or "sum_pieces". A task is a block.

    Each takes two extra words: the shift that gives a piece's length, and the pieces' address.
    """

    def emit(code: Code, word: Callable[[int], Int], capability: tuple[int, int]) -> None:
        getattr(_Thread(BagWork(code, kernel, word), scheme, capability), role)()

    key = repr((kernel.key, scheme, role))
    return Source(key, word_count(kernel) + 2, emit, blocks=scheme.blocks)


def scan_source(kernel: Kernel) -> Source:
    """A thread checks an offset and an index. The extra word is the address of a `Report`."""

    def emit(code: Code, word: Callable[[int], Int], _: tuple[int, int]) -> None:
        work, (block, member) = BagWork(code, kernel, word), _place(code)
        position, count = block * BLOCK + member, work.bags.feature_count
        with code.when(position < work.bags.offset_count), code.when(work.is_bad_offset(position)):
            work.note("bad_offset", position)
        with code.when(position == 0):
            work.check_ends()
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


class _Thread:
    def __init__(self, work: BagWork, scheme: Scheme, capability: tuple[int, int]) -> None:
        self.work, self.job, self.bags, self.scheme = work, work.job, work.bags, scheme
        self.code, self.builder, self.kernel = work.code, work.code.builder, work.job.kernel
        self.math = PtxArithmetic(self.code, self.kernel.precision, capability)
        self.elements = Elements(self.math)
        self.block, self.member = _place(self.code)
        self.sums = BagSums(work, scheme, self.elements)
        self.piece_shift, self.pieces = work.extra(0), work.extra(1)

    def pool(self) -> None:
        code, work, bags, sums = self.code, self.work, self.bags, self.sums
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
                    sums.clear()
                    sums.add_rows(feature, unit, begin, end)
                    pooled = self._pooled(sums.values(), end - begin - sums.left_out.value)
                    self._finish_unit(pooled, first + sample, feature.column, feature.width, unit)
                with long:
                    has_long.value = code.integer(1)
        with code.when(self._any(has_long), likely=False), code.range(0, samples) as sample:
            begin, end = work.span(first_bag + sample)

            def finish(column: Int, total: ir.Value, left_out: Int) -> None:
                (value,) = self._pooled([total], end - begin - left_out)
                row = work.row(first + sample)
                finish_element(self.job, self.elements, value, row, feature.column + column)

            with code.when(end - begin > _LONG):
                summed = self._summed_part(first_bag + sample, begin, end)
                self._share(feature, (begin, *summed, end), finish)

    def unpool(self) -> None:
        code, work, bags, sums = self.code, self.work, self.bags, self.sums
        first, units = self.block * bags.per_task, self._units(bags.widest)
        rows = bags.per_task.min(work.index_count - first)
        with code.range(self.member, rows * units, BLOCK) as item:
            row, unit = _divmod(code, item, units)
            position, number = first + row, work.feature_at(first + row)
            sums.clear()
            with code.when(number.is_below(bags.feature_count)):
                sums.add_rows(work.feature(number), unit, position, position + 1)
            self._finish_unit(sums.values(), position, code.integer(0), bags.widest, unit)

    def sum_pieces(self) -> None:
        """A thread finds the owner of each of the block's pieces. Usually none has one."""
        code, work, shift = self.code, self.work, self.piece_shift
        count, has_owner = work.index_count >> shift, code.variable(0)
        with code.range(self.block + self.member * PIECE_BLOCKS, count, BLOCK * PIECE_BLOCKS) as n:
            bag, is_within = work.bag_around(n << shift, n + 1 << shift)
            code.set_word(self._piece(n), _OWNER, code.choose(is_within, bag, -1))
            has_owner.value |= code.flag(is_within)
        with code.when(self._any(has_owner)), code.range(self.block, count, PIECE_BLOCKS) as n:
            piece, end = self._piece(n), n + 1 << shift

            def keep(column: Int, total: ir.Value, left_out: Int) -> None:
                offset = column * (self.kernel.precision.bits // 8) + _HEADER
                self.builder.store(total, code.pointer(piece, total.type, offset))
                with code.when(column == 0):
                    code.set_word(piece, _LEFT_OUT, left_out)

            with code.when((bag := code.word(piece, _OWNER)) >= 0):
                self._share(work.feature(bag // self.bags.batch), (n << shift, *[end] * 3), keep)

    def _units(self, width: Int) -> Int:
        return width.ceil_div(self.scheme.unit)

    def _piece(self, number: Int) -> Int:
        size = piece_bytes(self.bags.widest, self.scheme, self.kernel.precision)
        return self.pieces + number * size

    def _any(self, flag: Variable) -> Int:
        """Whether it is set in any of the block's threads, which must all ask."""
        code, given = self.code, [self.code.c_int(flag.value)]
        return code.integer(code.assembly(_ANY_IN_BLOCK, "=r,r", I32, given, ordered=True)) != 0

    def _summed_part(self, bag: Int, begin: Int, end: Int) -> tuple[Int, Int]:
        """The span of a bag's whole pieces. Bad offsets may have given one to another bag."""
        code, shift = self.code, self.piece_shift
        first, stop = (begin + (code.integer(1) << shift) - 1) >> shift, end >> shift
        is_unusable = code.variable(code.flag(first >= stop))
        with code.range(first + self.member, stop, BLOCK) as number:
            is_unusable.value |= code.flag(code.word(self._piece(number), _OWNER) != bag)
        has_none = self._any(is_unusable)
        return code.choose(has_none, end, first << shift), code.choose(has_none, end, stop << shift)

    def _share(
        self, feature: Feature, edges: tuple[Int, ...], finish: Callable[[Int, ir.Value, Int], None]
    ) -> None:
        """Teams of threads sum parts of a span, and then a thread totals each column.

        `edges` are those of its three stretches, of which the middle one is whole pieces.
        `finish` gets a column, its total, and the count of indices that were padding.
        """
        code, size, units = self.code, self.scheme.unit, self._units(feature.width)
        across = units.min(BLOCK)
        team, place = _divmod(code, self.member, across)
        teams = _divmod(code, code.integer(BLOCK), across)[0]
        shared = shared_array(code, self.math.type, BLOCK * size)
        left_out = shared_array(code, self.sums.left_out.get().type, BLOCK)
        with code.range(0, units, BLOCK) as first:
            self.sums.clear()
            with code.when((team < teams) & (first + place < units)):
                self._sum_share(feature, first + place, edges, team, teams)
            for lane, value in enumerate(self.sums.values()):
                self.builder.store(value, shared(self.member * size + lane))
            self.builder.store(self.sums.left_out.get(), left_out(self.member))
            code.call("llvm.nvvm.barrier0", VOID)
            columns = (across * size).min(feature.width - first * size)
            with code.range(self.member, columns, BLOCK) as column:
                total, count = Variable(code, self.math.type(0)), code.variable(0)
                with code.range(0, teams * across, across) as leader:
                    part = self.builder.load(shared(leader * size + column))
                    total.set(self.builder.fadd(total.get(), part))
                    count.value += code.integer(self.builder.load(left_out(leader)))
                finish(first * size + column, total.get(), count.value)
            code.call("llvm.nvvm.barrier0", VOID)

    def _sum_share(
        self, feature: Feature, unit: Int, edges: tuple[Int, ...], team: Int, teams: Int
    ) -> None:
        code, sums = self.code, self.sums
        with code.range(0, 2) as side:
            begin, end = (code.choose(side == 0, *edges[edge::2]) for edge in range(2))
            run = _divmod(code, (end - begin).min(teams * _LONGEST_RUN) + teams - 1, teams)[0]
            with code.range(begin + team * run, end, teams * run) as start:
                sums.add_rows(feature, unit, start, end.min(start + run))
        first, stop = (edge >> self.piece_shift for edge in edges[1:3])
        with code.range(first + team, stop, teams) as number:
            sums.add_stored(self._piece(number) + _HEADER, unit)
            sums.left_out.value += code.word(self._piece(number), _LEFT_OUT)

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

    def _activate(self, known: Known) -> ir.Value:
        program = self.kernel.program
        self.math.evaluate(program.nodes(), known)
        return known[program.outputs[0]]
