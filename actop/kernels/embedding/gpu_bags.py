"""The GPU's kernels for bags.

A block takes some bags of one feature, and a thread a unit of columns of one bag. The block puts
off any long bag until the rest are done, and then shares it among all its threads. A bag too long
for one block is shared out first: `SumChunks` sums each chunk of the indices that lies within
one bag, and `Pool` then adds up those sums.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import WORD, Code, Int, Variable
from actop.functor.expression import input_at
from actop.functor.precision import Precision
from actop.kernels.embedding.gpu_sums import BagSums, Scheme
from actop.kernels.embedding.work import FURTHER, Bags, BagWork, Chunks, Feature, Scan
from actop.kernels.toolkit import words
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.epilogue import finish_element
from actop.kernels.toolkit.gpu_thread import GpuThread
from actop.kernels.toolkit.gpu_units import RaggedUnit, lanes_of
from actop.launch.kernel import BLOCK

CHUNK_BLOCKS = 1024  # the most blocks that take chunks: about as many as a large GPU runs at once
_LONG = 64  # indices in a bag, beyond which a block shares it
_LONGEST_RUN = 64  # indices of a long bag that a thread takes at a time
_OWNER, _LEFT_OUT = range(2)  # the words that start a chunk. Its sums follow.
_HEADER = 2 * WORD


def chunk_bytes(widest: Any, unit: int, precision: Precision) -> Any:
    return (widest + unit - 1 & -unit) * (precision.bits // 8) + _HEADER


class ScanThread(GpuThread[None]):
    """Checks one offset and one index, and notes a bad one in a `Report`."""

    own_words = (Bags, int)

    def emit(self) -> None:
        code, work = self.code, Scan(self.job, self.words)
        position, count = self.block * BLOCK + self.thread, work.bags.feature_count
        with code.when(position < work.bags.offset_count), code.when(work.is_bad_offset(position)):
            work.note("bad_offset", position)
        with code.when(position == 0):
            work.check_ends()
        number = work.feature_at(position)
        with code.when(number.is_below(count)):
            is_bad = work.is_bad_index(position, work.feature(number).rows)
            with code.when(is_bad):
                work.note("bad_index", position * count + number)


def _divmod(code: Code, dividend: Int, divisor: Int) -> tuple[Int, Int]:
    """Divides in 32 bits, which a GPU does several times as fast as in 64."""
    quotient = code.integer(code.builder.udiv(code.c_int(dividend), code.c_int(divisor)))
    return quotient, dividend - quotient * divisor


class BagThread(GpuThread[Scheme]):
    """What the threads of the three kernels that sum rows share. Their tasks are blocks."""

    own_words = (Bags, Chunks)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.work = BagWork(self.job, self.words)
        self.bags, self.chunks = self.work.bags, words.read(Chunks, self.words)
        self.sums = BagSums(self.work, self.scheme, self.math)

    def _units(self, width: Int) -> Int:
        return width.ceil_div(self.scheme.unit)

    def _chunk(self, number: Int) -> Int:
        size = chunk_bytes(self.bags.widest, self.scheme.unit, self.kernel.precision)
        return self.chunks.address + number * size

    def _any(self, flag: Variable) -> Int:
        """Tells whether a flag is set in any of the block's threads, which must all ask."""
        return self.code.integer(self.vote(self.code.c_int(flag.value))) != 0

    def _summed_part(self, bag: Int, begin: Int, end: Int) -> tuple[Int, Int]:
        """Gives the span of a bag's summed chunks: none, if bad offsets gave one to another."""
        code, shift = self.code, self.chunks.shift
        first, stop = (begin + (code.integer(1) << shift) - 1) >> shift, end >> shift
        is_unusable = code.variable(code.flag(first >= stop))
        with code.range(first + self.thread, stop, BLOCK) as number:
            is_unusable.value |= code.flag(code.word(self._chunk(number), _OWNER) != bag)
        has_none = self._any(is_unusable)
        return code.choose(has_none, end, first << shift), code.choose(has_none, end, stop << shift)

    def _share(
        self, feature: Feature, edges: tuple[Int, ...], finish: Callable[[Int, ir.Value, Int], None]
    ) -> None:
        """Teams of threads sum parts of a span, and then a thread totals each column.

        `edges` bound the span's three stretches, of which the middle one is whole chunks.
        `finish` gets a column, its total, and the count of indices that were padding.
        """
        code, size, units = self.code, self.scheme.unit, self._units(feature.width)
        across = units.min(BLOCK)
        team, place = _divmod(code, self.thread, across)
        teams = _divmod(code, code.integer(BLOCK), across)[0]
        shared = self.shared_array(self.math.type, BLOCK * size)
        left_out = self.shared_array(self.sums.left_out.get().type, BLOCK)
        with code.range(0, units, BLOCK) as first:
            self.sums.clear()
            with code.when((team < teams) & (first + place < units)):
                self._sum_share(feature, first + place, edges, team, teams)
            for lane, value in enumerate(self.sums.totals.get()):
                self.builder.store(value, shared(self.thread * size + lane))
            self.builder.store(self.sums.left_out.get(), left_out(self.thread))
            self.barrier()
            columns = (across * size).min(feature.width - first * size)
            with code.range(self.thread, columns, BLOCK) as column:
                total, count = Accumulators(self.math, 1), code.variable(0)
                with code.range(0, teams * across, across) as leader:
                    total.add([self.builder.load(shared(leader * size + column))])
                    count.value += code.integer(self.builder.load(left_out(leader)))
                finish(first * size + column, total.get()[0], count.value)
            self.barrier()

    def _sum_share(
        self, feature: Feature, unit: Int, edges: tuple[Int, ...], team: Int, teams: Int
    ) -> None:
        code, sums = self.code, self.sums
        with code.range(0, 2) as side:
            begin, end = (code.choose(side == 0, *edges[edge::2]) for edge in range(2))
            run = _divmod(code, (end - begin).min(teams * _LONGEST_RUN) + teams - 1, teams)[0]
            with code.range(begin + team * run, end, teams * run) as start:
                sums.add_rows(feature, unit, start, end.min(start + run))
        first, stop = (edge >> self.chunks.shift for edge in edges[1:3])
        with code.range(first + team, stop, teams) as number:
            sums.add_stored(self._chunk(number) + _HEADER, unit)
            sums.left_out.value += code.word(self._chunk(number), _LEFT_OUT)

    def _pooled(self, sums: list[ir.Value], count: Int) -> list[ir.Value]:
        if self.scheme.pooling.mode != "mean":
            return sums
        kind = self.math.type
        share = self.builder.fdiv(kind(1), self.builder.sitofp(count.max(1).ir, kind))
        return [self.builder.fmul(total, share) for total in sums]

    def _finish_unit(
        self, sums: list[ir.Value], number: Int, first: Int, width: Int, unit: Int
    ) -> None:
        """Applies the epilogue to a unit, in a row where the table's columns start at `first`."""
        kernel, row, lanes = self.kernel, self.work.row(number), lanes_of(self.kernel)
        further = [index for index in kernel.varying_inputs() if index >= FURTHER]
        constants = self.job.row_constants(self.math, row)
        (place,), end = kernel.outputs, first + width
        for start in range(0, len(sums), lanes):
            column = first + unit * self.scheme.unit + start
            with self.code.when(column < end):
                part = RaggedUnit(self, row, column, end)
                loaded = {0: sums[start : start + lanes], **part.load(further)}
                inputs = [{input_at(i): loaded[i][k] for i in loaded} for k in range(lanes)]
                part.store({place: [self._activate(constants | own) for own in inputs]})

    def _activate(self, known: Known) -> ir.Value:
        program = self.kernel.program
        self.math.evaluate(program.nodes(), known)
        return known[program.outputs[0]]


class Pool(BagThread):
    """Sums or averages each bag."""

    def emit(self) -> None:
        code, work, bags, sums = self.code, self.work, self.bags, self.sums
        blocks = _divmod(code, bags.batch + bags.per_task - 1, bags.per_task)[0]
        number, part = _divmod(code, self.block, blocks)
        feature, first = work.feature(number), part * bags.per_task
        samples, units = bags.per_task.min(bags.batch - first), self._units(feature.width)
        first_bag, has_long = number * bags.batch + first, code.variable(0)
        with code.range(self.thread, samples * units, BLOCK) as item:
            sample, unit = _divmod(code, item, units)
            begin, end = work.span(first_bag + sample)
            with code.either(end - begin <= _LONG, likely=True) as (short, long):
                with short:
                    sums.clear()
                    sums.add_rows(feature, unit, begin, end)
                    pooled = self._pooled(sums.totals.get(), end - begin - sums.left_out.value)
                    self._finish_unit(pooled, first + sample, feature.column, feature.width, unit)
                with long:
                    has_long.value = code.integer(1)
        with code.when(self._any(has_long), likely=False), code.range(0, samples) as sample:
            begin, end = work.span(first_bag + sample)

            def finish(column: Int, total: ir.Value, left_out: Int) -> None:
                (value,) = self._pooled([total], end - begin - left_out)
                row = work.row(first + sample)
                finish_element(self, value, row, feature.column + column)

            with code.when(end - begin > _LONG):
                summed = self._summed_part(first_bag + sample, begin, end)
                self._share(feature, (begin, *summed, end), finish)


class Unpool(BagThread):
    """Looks up each index into a row of its own."""

    def emit(self) -> None:
        code, work, bags, sums = self.code, self.work, self.bags, self.sums
        first, units = self.block * bags.per_task, self._units(bags.widest)
        rows = bags.per_task.min(work.index_count - first)
        with code.range(self.thread, rows * units, BLOCK) as item:
            row, unit = _divmod(code, item, units)
            position, number = first + row, work.feature_at(first + row)
            sums.clear()
            with code.when(number.is_below(bags.feature_count)):
                sums.add_rows(work.feature(number), unit, position, position + 1)
            self._finish_unit(sums.totals.get(), position, code.integer(0), bags.widest, unit)


class SumChunks(BagThread):
    """Finds the bag that owns each of the block's chunks, usually none, and sums the owned."""

    def emit(self) -> None:
        code, work, shift = self.code, self.work, self.chunks.shift
        count, has_owner = work.index_count >> shift, code.variable(0)
        with code.range(self.block + self.thread * CHUNK_BLOCKS, count, BLOCK * CHUNK_BLOCKS) as n:
            bag, is_within = work.bag_around(n << shift, n + 1 << shift)
            code.set_word(self._chunk(n), _OWNER, code.choose(is_within, bag, -1))
            has_owner.value |= code.flag(is_within)
        with code.when(self._any(has_owner)), code.range(self.block, count, CHUNK_BLOCKS) as n:
            chunk, end = self._chunk(n), n + 1 << shift

            def keep(column: Int, total: ir.Value, left_out: Int) -> None:
                code.store(chunk, total, column * self.math.size + _HEADER)
                with code.when(column == 0):
                    code.set_word(chunk, _LEFT_OUT, left_out)

            with code.when((bag := code.word(chunk, _OWNER)) >= 0):
                self._share(work.feature(bag // self.bags.batch), (n << shift, *[end] * 3), keep)
