"""A task's partial sums for a summed output, kept in float64 while its rows go by."""

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.builder import F64, WORD, Int, Variable
from actop.functor.precision import DOUBLE
from actop.functor.stages import Total
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import Simd, Vectors
from actop.launch.cpu.processor import processor
from actop.launch.job import Task

MAX_COLUMN_TILE = 2048
_MOST_ON_STACK = 2**16  # bytes, which spares up to three summed outputs a call to malloc


class _Sum:
    def __init__(self, task: Task, index: int) -> None:
        self.task, self.index, self.job, self.code = task, index, task.job, task.job.code
        kernel = self.job.kernel
        # A maximum needs no wider type, and nor does a task's count of where a condition holds.
        total = Total(kernel.outputs[index], kernel.is_max)
        precision = kernel.precision if total.is_max or total.counted is not None else DOUBLE
        self.lanes, self.is_max = processor().lanes(kernel.precision), kernel.is_max
        self.math = Simd(self.code, precision, self.lanes)
        self.combine = totals.combiner(self.code.builder, self.is_max)


class RowSum(_Sum):
    """One sum for the whole task, which stays in a vector register until the end."""

    def __init__(self, task: Task, index: int) -> None:
        super().__init__(task, index)
        self.total = Variable(self.code, totals.nothing(self.math.type, self.is_max))

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        if vectors.mask is not None:
            nothing = totals.nothing(value.type, self.is_max)
            value = self.code.builder.select(vectors.mask, value, nothing)
        self.total.set(self.combine(self.total.get(), self.math.convert(value)))

    def finish(self) -> None:
        operand, address = self.job.kernel.operands[self.index], self.task.sum_address(self.index)
        lanes = self.math.convert(self.total.get(), self.math.of(F64))
        total = totals.across(self.code.builder, self.combine, lanes)
        Simd(self.code, DOUBLE).store(address, total, operand.dtype, adds=operand.accumulated)


def column_rooms(thread: CpuThread[None]) -> dict[int, Int]:
    """Allocates scratch for a tile's column sums, for each summed output."""
    size, summed = MAX_COLUMN_TILE * WORD, thread.kernel.summed
    start = thread.scratch(thread.code.integer(size * len(summed)), _MOST_ON_STACK)
    return {index: start + size * place for place, index in enumerate(summed)}


class ColumnSums(_Sum):
    """One sum for each column of the tile, kept in the scratch at `room`."""

    def __init__(self, task: Task, index: int, room: Int) -> None:
        super().__init__(task, index)
        self.room, (self.begin, self.end) = room, task.columns()
        with self.code.range(self.begin, self.end, self.lanes) as column:
            nothing = totals.nothing(self.math.type, self.is_max)
            self.code.builder.store(nothing, self._place(column), align=1)

    def _place(self, column: Int) -> ir.Value:
        return self.math.at(self.room, (column - self.begin) * self.math.size)

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        builder, place = self.code.builder, self._place(vectors.column)
        total = self.combine(builder.load(place, align=1), self.math.convert(value))
        builder.store(total, place, align=1)

    def finish(self) -> None:
        with self.code.range(self.begin, self.end, self.lanes) as column:
            sums = self.code.builder.load(self._place(column), align=1)
            vectors = Vectors(self.job, column, self.end)
            vectors.store(self.index, self.task.sum_address(self.index), sums, self.math)
