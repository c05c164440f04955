"""The CPU's kernels for bags: `status kernel(words, first_task, last_task)`.

A task is a run of bags of about equal cost, by their lengths. A bag too long for one task is
shared out first: `sum_pieces` sums each *piece* of the indices that lies within one bag, and `pool`
then adds up those sums. Pieces follow from the count of indices alone, so threads change no bit.
"""

from functools import partial
from typing import Any

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import WORD, Code, Int
from actop.kernels.embedding.cpu_sums import AHEAD, Run
from actop.kernels.embedding.work import INDICES, WEIGHTS, BagWork, Pooling
from actop.kernels.toolkit import cpu_function, cpu_scratch
from actop.kernels.toolkit.epilogue import emit_row
from actop.launch import jit
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.status import DONE
from actop.launch.kernel import Access, Kernel

BAG_COST = 2  # indices' worth of time to start and finish a bag
_OWNER, _COUNT = range(2)  # the words of a piece's first cache line. Its sums follow.
# Rows summed at a time. With more than AHEAD, a pass would meet rows that later passes have yet to
# prefetch, and long bags took 60% longer.
_RUN = 24
_BAGS_AHEAD = 4  # between the prefetch of a result and its store
_MOST_ON_STACK = 2**14  # bytes, which spares tables of up to a thousand columns a call to malloc


def sums_bytes(widest: Any) -> Any:
    """Room for a bag's sums in either precision, padded to two vectors."""
    return (widest * WORD + 2 * CACHE_LINE - 1) & -2 * CACHE_LINE


def address(kernel: Kernel, pooling: Pooling, role: str) -> int:
    """`role` is "pool", "unpool" or "sum_pieces".

    Each takes two extra words: the shift that gives a piece's length, and the pieces' address.
    """

    def emit(code: Code) -> None:
        getattr(_Bags(code, kernel, pooling), role)(*code.arguments[1:])
        code.give(DONE)

    define = partial(cpu_function.define, emit, flushes=kernel.flushes)
    return jit.function((kernel.key, pooling, role), define)


class _Bags:
    def __init__(self, code: Code, kernel: Kernel, pooling: Pooling) -> None:
        self.code, self.builder, self.pooling = code, code.builder, pooling
        self.work = work = BagWork(code, kernel, partial(code.word, code.arguments[0]))
        self.job, self.bags = work.job, work.bags
        self.itemsize = kernel.precision.bits // 8
        self.lanes = processor().vector_bytes // self.itemsize
        self.math = Arithmetic(code, kernel.precision, self.lanes)
        self.piece_shift, self.pieces = work.extra(0), work.extra(1)
        self.sources = code.words(
            *(w for i in (INDICES, WEIGHTS) for w in (self.job.addresses[i], self.job.stride(i)))
        )
        size = sums_bytes(self.bags.widest)
        self.zeros = cpu_scratch.take(code, size * 2, _MOST_ON_STACK)
        self.sums = self.zeros + size
        with code.range(0, size // WORD) as place:
            code.set_word(self.zeros, place, 0)

    def pool(self, first_task: Int, last_task: Int) -> None:
        code, work, batch = self.code, self.work, self.bags.batch
        next_bag, last = code.variable(self._first_bag(first_task)), self._first_bag(last_task)
        with code.loop_while(lambda: next_bag.value < last):
            first, number = next_bag.value, next_bag.value // batch
            next_bag.value = stop = last.min((number + 1) * batch)
            self._start_feature(number, work.offset(first), work.offset(stop))
            with code.range(first, stop) as bag:
                sample = bag - number * batch
                self._prefetch_result(sample + _BAGS_AHEAD)
                count = self._sum(bag, *work.span(bag), self.sums)
                if self.pooling.mode == "mean":
                    self._divide(count.max(1))
                self._finish(sample, self.feature.column)

    def unpool(self, first_task: Int, last_task: Int) -> None:
        """A task is a run of indices. Those before and after all bags are two more features."""
        code, work, bags = self.code, self.work, self.bags
        edge = code.variable(first_task * bags.per_task)
        last = (last_task * bags.per_task).min(work.index_count)
        with code.range(-1, bags.feature_count + 1) as number:
            begin, end = edge.value, work.offset((number + 1) * bags.batch)
            edge.value = code.choose(number < bags.feature_count, end.max(begin).min(last), last)
            length = code.flag(number.is_below(bags.feature_count))
            self._start_feature(number * length, begin, edge.value)
            with code.range(begin, edge.value) as position:
                self._sum_run(position, position + length, self.zeros, self.sums)
                self._finish(position, code.integer(0))

    def sum_pieces(self, first_task: Int, last_task: Int) -> None:
        """A task is a piece. Its owner starts as -1, so `_sum` does not take it for done."""
        code, work = self.code, self.work
        with code.range(first_task, last_task) as number:
            begin, end = (edge << self.piece_shift for edge in (number, number + 1))
            piece = self._piece(number)
            code.set_word(piece, _OWNER, -1)
            bag, is_within = work.bag_around(begin, end)
            with code.when(is_within):
                self._start_feature(bag // self.bags.batch, begin, end)
                code.set_word(piece, _COUNT, self._sum(bag, begin, end, piece + CACHE_LINE))
                code.set_word(piece, _OWNER, bag)

    def _first_bag(self, task: Int) -> Int:
        work, mark = self.work, task * self.bags.per_task
        return work.search(work.bag_count, lambda bag: work.offset(bag) + bag * BAG_COST >= mark)

    def _piece(self, number: Int) -> Int:
        return self.pieces + number * (sums_bytes(self.bags.widest) + CACHE_LINE)

    def _start_feature(self, number: Int, begin: Int, end: Int) -> None:
        """Before summing its rows at these positions. The first few have had no prefetch yet."""
        code, feature = self.code, self.work.feature(number)
        self.feature_address, self.horizon = self.work.feature_address(number), (end - 1).max(0)
        self.feature = feature
        with code.range(begin, end.min(begin + AHEAD)) as position:
            index = self.work.index(position)
            code.prefetch(feature.affine + index * feature.affine_stride)
            self._prefetch(feature.codes + index * feature.codes_stride, feature.code_bytes)

    def _sum(self, bag: Int, begin: Int, end: Int, sums: Int) -> Int:
        """Gives the count for a mean."""
        code, length = self.code, self.code.integer(1) << self.piece_shift
        is_long = end - begin >= length
        position, onto, count = code.variable(begin), code.variable(self.zeros), code.variable(0)
        with code.loop_while(lambda: (position.value < end) | (onto.value != sums)):
            start, is_done = position.value, code.variable(0)
            piece, boundary = self._piece(start >> self.piece_shift), (start | length - 1) + 1
            with code.when((boundary - start == length) & (boundary <= end), likely=False):
                is_done.value = code.flag(code.word(piece, _OWNER) == bag)
            with code.either(is_done.value == 0, likely=True) as (rows, whole_piece):
                with rows:
                    position.value = end.min(start + _RUN).min(code.choose(is_long, boundary, end))
                    count.value += self._sum_run(start, position.value, onto.value, sums)
                with whole_piece:
                    self._add(onto.value, piece + CACHE_LINE, sums)
                    position.value = boundary
                    count.value += code.word(piece, _COUNT)
            onto.value = sums
        return count.value

    def _sum_run(self, begin: Int, end: Int, onto: Int, sums: Int) -> Int:
        run = Run(self.feature_address, self.sources, begin, end, self.horizon, onto, sums)
        return self.code.call_word(self.feature.reader, *run)

    def _add(self, first: Int, second: Int, target: Int) -> None:
        code, builder = self.code, self.builder
        with code.range(0, self.feature.width, self.lanes) as column:
            a, b, total = (
                code.pointer(start, self.math.type, column * self.itemsize)
                for start in (first, second, target)
            )
            builder.store(builder.fadd(builder.load(a), builder.load(b)), total)

    def _divide(self, count: Int) -> None:
        code, builder, math = self.code, self.builder, self.math
        divisor = math.spread(builder.sitofp(count.ir, math.type.element))
        with code.range(0, self.feature.width, self.lanes) as column:
            place = code.pointer(self.sums, math.type, column * self.itemsize)
            builder.store(builder.fdiv(builder.load(place), divisor), place)

    def _finish(self, number: Int, first: Int) -> None:
        """From the sums to this row of the result, from its column `first` on."""
        row, end = self.work.row(number), first + self.feature.width
        emit_row(self.job, self.math, self.sums, row, first, end)

    def _prefetch_result(self, number: Int) -> None:
        """A feature's columns are too short a stream for the processor's own prefetch."""
        result, feature = self.job.kernel.operands[-1], self.feature
        if result.access is Access.CONTIGUOUS:
            start = self.work.row(number)[-1] + feature.column * result.itemsize
            self._prefetch(start, feature.width * result.itemsize)

    def _prefetch(self, start: Int, size: Int) -> None:
        with self.code.range(start & -CACHE_LINE, start + size, CACHE_LINE) as line:
            self.code.prefetch(line)
