"""The CPU's kernels for bags.

A task is a run of bags of about equal cost, by their lengths. A bag too long for one task is
shared out first: `SumChunks` sums each chunk of the indices that lies within one bag, and `Pool`
then adds up those sums. Chunks follow from the count of indices alone, so threads change no bit.
"""

from typing import Any

from actop.codegen.builder import WORD, Code, Int
from actop.kernels.embedding.cpu_sums import AHEAD, Run
from actop.kernels.embedding.work import INDICES, WEIGHTS, BagWork, Chunks, Pooling
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.epilogue import finish_row
from actop.launch.cpu.processor import CACHE_LINE
from actop.launch.kernel import Access, Kernel

BAG_COST = 2  # indices' worth of time to start and finish a bag
_OWNER, _COUNT = range(2)  # the words of a chunk's first cache line. Its sums follow.
_RUN = 24  # rows at a time; beyond AHEAD, a pass would meet rows that are not yet prefetched
_BAGS_AHEAD = 4  # between the prefetch of a result and its store
_MOST_ON_STACK = 2**14  # bytes, which spares tables of up to a thousand columns a call to malloc


def sums_bytes(widest: Any) -> Any:
    """Gives the bytes for a bag's sums in either precision, padded to two vectors."""
    return (widest * WORD + 2 * CACHE_LINE - 1) & -2 * CACHE_LINE


class _Bags(CpuThread[Pooling]):
    def __init__(self, code: Code, kernel: Kernel, scheme: Pooling) -> None:
        super().__init__(code, kernel, scheme)
        self.work = BagWork(self.job, self.words)
        self.bags, self.chunks = self.work.bags, words.read(Chunks, self.words)
        self.sources = code.words(
            *(w for i in (INDICES, WEIGHTS) for w in (self.job.addresses[i], self.job.stride(i)))
        )
        size = sums_bytes(self.bags.widest)
        self.zeros = self.scratch(size * 2, _MOST_ON_STACK)
        self.sums = self.zeros + size
        with code.range(0, size // WORD) as place:
            code.set_word(self.zeros, place, 0)

    def _first_bag(self, task: Int) -> Int:
        work, mark = self.work, task * self.bags.per_task
        return work.search(work.bag_count, lambda bag: work.offset(bag) + bag * BAG_COST >= mark)

    def _chunk(self, number: Int) -> Int:
        return self.chunks.address + number * (sums_bytes(self.bags.widest) + CACHE_LINE)

    def _start_feature(self, number: Int, begin: Int, end: Int) -> None:
        """Selects a feature, and prefetches the first rows at its positions [begin, end)."""
        code, feature = self.code, self.work.feature(number)
        self.feature_address, self.horizon = self.work.feature_address(number), (end - 1).max(0)
        self.feature = feature
        with code.range(begin, end.min(begin + AHEAD)) as position:
            index = self.work.index(position)
            code.prefetch(feature.affine + index * feature.affine_stride)
            self._prefetch(feature.codes + index * feature.codes_stride, feature.code_bytes)

    def _sum(self, bag: Int, begin: Int, end: Int, sums: Int) -> Int:
        """Sums a range of a bag's rows, and gives their count for a mean."""
        code, length = self.code, self.code.integer(1) << self.chunks.shift
        is_long = end - begin >= length
        position, onto, count = code.variable(begin), code.variable(self.zeros), code.variable(0)
        with code.loop_while(lambda: (position.value < end) | (onto.value != sums)):
            start, is_done = position.value, code.variable(0)
            chunk, boundary = self._chunk(start >> self.chunks.shift), (start | length - 1) + 1
            with code.when((boundary - start == length) & (boundary <= end), likely=False):
                is_done.value = code.flag(code.word(chunk, _OWNER) == bag)
            with code.either(is_done.value == 0, likely=True) as (rows, whole_chunk):
                with rows:
                    position.value = end.min(start + _RUN).min(code.choose(is_long, boundary, end))
                    count.value += self._sum_run(start, position.value, onto.value, sums)
                with whole_chunk:
                    self._add(onto.value, chunk + CACHE_LINE, sums)
                    position.value = boundary
                    count.value += code.word(chunk, _COUNT)
            onto.value = sums
        return count.value

    def _sum_run(self, begin: Int, end: Int, onto: Int, sums: Int) -> Int:
        run = Run(self.feature_address, self.sources, begin, end, self.horizon, onto, sums)
        return self.code.call_word(self.feature.reader, *run)

    def _add(self, first: Int, second: Int, target: Int) -> None:
        builder = self.builder
        with self.code.range(0, self.feature.width, self.lanes) as column:
            a, b, total = (self.math.at(at, column * self.size) for at in (first, second, target))
            builder.store(builder.fadd(builder.load(a), builder.load(b)), total)

    def _divide(self, count: Int) -> None:
        code, builder, math = self.code, self.builder, self.math
        divisor = math.spread(builder.sitofp(count.ir, math.element))
        with code.range(0, self.feature.width, self.lanes) as column:
            place = math.at(self.sums, column * self.size)
            builder.store(builder.fdiv(builder.load(place), divisor), place)

    def _finish(self, number: Int, first: Int) -> None:
        """Applies the epilogue to the sums, into this row of the result from column `first` on."""
        finish_row(self, self.sums, self.work.row(number), first, first + self.feature.width)

    def _prefetch_result(self, number: Int) -> None:
        """Prefetches a feature's columns, too short a stream for the processor to foresee."""
        result, feature = self.job.kernel.operands[-1], self.feature
        if result.access is Access.CONTIGUOUS:
            start = self.work.row(number)[-1] + feature.column * result.itemsize
            self._prefetch(start, feature.width * result.itemsize)

    def _prefetch(self, start: Int, size: Int) -> None:
        with self.code.range(start & -CACHE_LINE, start + size, CACHE_LINE) as line:
            self.code.prefetch(line)


class Pool(_Bags):
    """Sums or averages each bag."""

    def emit(self) -> None:
        code, work, batch = self.code, self.work, self.bags.batch
        next_bag = code.variable(self._first_bag(self.first_task))
        last = self._first_bag(self.last_task)
        with code.loop_while(lambda: next_bag.value < last):
            first, number = next_bag.value, next_bag.value // batch
            next_bag.value = stop = last.min((number + 1) * batch)
            self._start_feature(number, work.offset(first), work.offset(stop))
            with code.range(first, stop) as bag:
                sample = bag - number * batch
                self._prefetch_result(sample + _BAGS_AHEAD)
                count = self._sum(bag, *work.span(bag), self.sums)
                if self.scheme.mode == "mean":
                    self._divide(count.max(1))
                self._finish(sample, self.feature.column)


class Unpool(_Bags):
    """Looks up a run of indices. Those before and after all bags count as two more features."""

    def emit(self) -> None:
        code, work, bags = self.code, self.work, self.bags
        edge = code.variable(self.first_task * bags.per_task)
        last = (self.last_task * bags.per_task).min(work.index_count)
        with code.range(-1, bags.feature_count + 1) as number:
            begin, end = edge.value, work.offset((number + 1) * bags.batch)
            edge.value = code.choose(number < bags.feature_count, end.max(begin).min(last), last)
            length = code.flag(number.is_below(bags.feature_count))
            self._start_feature(number * length, begin, edge.value)
            with code.range(begin, edge.value) as position:
                self._sum_run(position, position + length, self.zeros, self.sums)
                self._finish(position, code.integer(0))


class SumChunks(_Bags):
    """Sums a chunk for each task. Its owner starts as -1, so `_sum` does not take it for done."""

    def emit(self) -> None:
        code, work = self.code, self.work
        with code.range(self.first_task, self.last_task) as number:
            begin, end = (edge << self.chunks.shift for edge in (number, number + 1))
            chunk = self._chunk(number)
            code.set_word(chunk, _OWNER, -1)
            bag, is_within = work.bag_around(begin, end)
            with code.when(is_within):
                self._start_feature(bag // self.bags.batch, begin, end)
                code.set_word(chunk, _COUNT, self._sum(bag, begin, end, chunk + CACHE_LINE))
                code.set_word(chunk, _OWNER, bag)
