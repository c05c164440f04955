"""The CPU's pooling kernel. A task is one row of the result, for a span of channels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from actop.codegen.builder import I32, Int
from actop.codegen.storage import STORED
from actop.kernels.pooling.windows import IMAGE, Pixel, Problem, Reader, Scheme, Site
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import Simd, Vectors
from actop.launch.cpu.processor import processor
from actop.launch.job import ceil_div
from actop.launch.kernel import Access

_AHEAD = 4096  # bytes to prefetch, since some processors do not for masked loads
_UNROLLED = 5  # taps
_IN_FLIGHT = 4  # vectors of channels, which share the loops over a window


class PoolThread(CpuThread[Scheme]):
    def emit(self) -> None:
        code, problem = self.code, words.read(Problem, self.words)
        self.problem, (height, self.width) = problem, problem.plane(self.scheme.is_backward)
        spans, task = problem.channels.ceil_div(problem.span), code.variable(self.first_task)
        with code.loop_while(lambda: task.value < self.last_task):
            plane, first = code.divmod(task.value, height)
            image, span = code.divmod(plane, spans)
            channel, count = span * problem.span, (height - first).min(self.last_task - task.value)
            starts = problem.starts(self.job.addresses, image, channel)
            with code.range(first, first + count) as row:
                if self.scheme.lanes_are_columns:
                    self._by_columns(starts, row)
                else:
                    self._by_channels(starts, row, problem.span.min(problem.channels - channel))
            task.value += count

    def _by_columns(self, starts: list[Int], row: Int) -> None:
        last = (self.width - self.lanes).max(0)  # the last two vectors overlap, which needs no mask
        with self.code.range(0, self.width, self.lanes) as column:
            _Columns(self, starts).emit(row, column.min(last))

    def _by_channels(self, starts: list[Int], row: Int, count: Int) -> None:
        code, lanes = self.code, self.lanes
        is_dense = all(each.access is Access.CONTIGUOUS for each in self.kernel.operands)
        widest = lanes * _IN_FLIGHT if is_dense else lanes
        chosen = code.choose(count >= widest, widest, lanes)
        for wide in dict.fromkeys((widest, lanes)):
            with (
                code.when((chosen == wide) & (count >= wide)),
                code.range(0, self.width) as column,
                code.range(0, count, wide) as first,
            ):
                vectors = Vectors(self.job, first.min(count - wide), lanes=wide)
                _Channels(self, starts, vectors).emit(row, column)
        with code.when(count < lanes), code.range(0, self.width) as column:
            _Channels(self, starts, Vectors(self.job, code.integer(0), count)).emit(row, column)


class _Channels(Pixel):
    """Lanes run along the channels."""

    def __init__(self, thread: PoolThread, starts: list[Int], vectors: Vectors) -> None:
        super().__init__(vectors.math, thread.scheme, thread.problem, starts)
        self.vectors = vectors

    def load(self, operand: int, address: Int) -> ir.Value:
        return self.vectors.load(operand, address)

    def store(self, operand: int, row: Int, column: Int, value: ir.Value) -> None:
        self.vectors.store(operand, self.address(operand, row, column), value)


class _Columns(Site):
    """Lanes run along a row of the result. In the backward, `dy` has contiguous rows."""

    math: Simd

    def __init__(self, thread: PoolThread, starts: list[Int]) -> None:
        super().__init__(thread.math, thread.scheme, thread.problem, starts)
        self.job, self.count, self.length = thread.job, thread.lanes, thread.width

    def lanes(self, column: Int) -> Int:
        return self.each(column) + Int(self.builder, self.math.of(I32)(list(range(self.count))))

    def _run(self, operand: int, row: Int, first: Int, size: Int) -> ir.Value:
        """Loads neighbouring columns, with zeros for those outside the row."""
        dtype = self.job.kernel.operands[operand].dtype
        place = self.code.pointer(self.address(operand, row, first), self.math.of(STORED[dtype]))
        return self.math.load_masked(place, dtype, self.lanes(first).is_below(self.each(size)).ir)

    def _steps(self, count: int, begin: Int, end: Int) -> AbstractContextManager[Int]:
        """Loops over steps below `count`, of which those outside [begin, end) are all masked."""
        if count <= _UNROLLED:
            return self.code.range(0, count)
        return self.code.range(begin.max(0), end.min(count))

    @contextmanager
    def taps(self, row: Int, window: Int) -> Iterator[tuple[Int, ir.Value]]:
        columns, stride, count = self.columns, self.stride, self.count
        left, own = window * stride - columns.before, self.lanes(window)
        for part in range(min(stride, 4)):
            self.code.prefetch(self.address(IMAGE, row, left + count * part) + _AHEAD)
        with self._steps(self.width, left * -1 - (count - 1) * stride, columns.size - left) as tap:
            taken = own * stride + self.each(tap - columns.before)
            is_inside = taken.is_below(self.each(columns.size))
            if stride <= 2 and self.job.kernel.operands[IMAGE].access is Access.CONTIGUOUS:
                firsts = (left + tap + count * part for part in range(stride))
                runs = [self._run(IMAGE, row, first, columns.size) for first in firsts]
                value = self.code.shuffle(runs[0], runs[-1], range(0, count * stride, stride))
            else:
                is_inside &= own < self.each(self.length)
                step = self.strides[IMAGE].column * stride
                dtype = self.job.kernel.operands[IMAGE].dtype
                places = self.math.spaced(self.address(IMAGE, row, left + tap), step, dtype)
                value = self.math.load_masked(places, dtype, is_inside.ir)
            yield tap, self.builder.select(is_inside.ir, value, self.nothing)

    @contextmanager
    def windows(self, row: Int, column: Int) -> Iterator[tuple[Int, Int, Reader]]:
        """Each lane is a fixed number of windows after the first, so it permutes a plain load."""
        columns, stride = self.columns, self.stride
        last, padded = (column + columns.before) // stride, self.lanes(column + columns.before)
        ahead = padded // stride - self.each(last)
        count = ceil_div(self.width, stride)
        start = last - count + 1
        with self._steps(count, start * -1 - self.count + 1, columns.outputs - start) as step:
            first = start + step
            own = ahead + self.each(first)
            covers = padded - own * stride < self.each(columns.taps)

            def read(operand: int) -> ir.Value:
                run = self._run(operand, row, first, columns.outputs)
                return processor().permuted(self.code, run, ahead.ir) if stride > 1 else run

            yield own, covers & own.is_below(self.each(columns.outputs)), read

    def store(self, operand: int, row: Int, column: Int, value: ir.Value) -> None:
        start = self.address(operand, row, column * 0)
        with self.code.either(column + self.count <= self.length) as (whole, ragged):
            with whole:
                Vectors(self.job, column).store(operand, start, value)
            with ragged:
                Vectors(self.job, column, self.length).store(operand, start, value)
