"""A task's piece of a summed output, kept in float64 while its rows go by."""

from collections.abc import Sequence

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, WORD, Code, Int, Variable
from actop.functor.precision import DOUBLE, Precision
from actop.functor.stages import Total
from actop.kernels.toolkit import cpu_scratch
from actop.kernels.toolkit.cpu_vectors import Vectors, store_scalar
from actop.launch.job import Task
from actop.launch.kernel import Kernel

MAX_COLUMN_TILE = 2048
_MOST_ON_STACK = 2**16  # bytes, which spares up to three summed outputs a call to malloc


def _precision(kernel: Kernel, index: int) -> Precision:
    """A maximum needs no wider type, and nor does a task's count of where a condition holds."""
    total = Total(kernel.outputs[index], kernel.is_max)
    return kernel.precision if total.is_max or total.counted is not None else DOUBLE


class RowSum:
    """One number for the whole task, in a vector register until the end."""

    def __init__(self, task: Task, index: int, lanes: int) -> None:
        self.task, self.index = task, index
        self.builder, self.is_max = task.job.code.builder, task.job.kernel.is_max
        self.math = Arithmetic(task.job.code, _precision(task.job.kernel, index), lanes)
        self.total = Variable(task.job.code, totals.nothing(self.math.type, self.is_max))

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        if vectors.mask is not None:
            value = self.builder.select(
                vectors.mask, value, totals.nothing(value.type, self.is_max)
            )
        terms = self.math.convert(value)
        self.total.set(totals.combiner(self.builder, self.is_max)(self.total.get(), terms))

    def finish(self) -> None:
        job, address = self.task.job, self.task.sum_address(self.index)
        lanes = self.math.convert(self.total.get(), self.math.of(F64))
        total = totals.across(self.builder, totals.combiner(self.builder, self.is_max), lanes)
        store_scalar(Arithmetic(job.code, DOUBLE), job.kernel.operands[self.index], address, total)


def column_rooms(code: Code, summed: Sequence[int]) -> dict[int, Int]:
    """The address of a tile's totals, for each of these outputs."""
    size = MAX_COLUMN_TILE * WORD
    start = cpu_scratch.take(code, code.integer(size * len(summed)), _MOST_ON_STACK)
    return {index: start + size * place for place, index in enumerate(summed)}


class ColumnSums:
    """One number for each column of the tile."""

    def __init__(self, task: Task, index: int, lanes: int, room: Int) -> None:
        """The numbers are kept at `room`."""
        self.task, self.index, self.lanes = task, index, lanes
        code, kernel = task.job.code, task.job.kernel
        self.math = Arithmetic(code, _precision(kernel, index), lanes)
        self.combine = totals.combiner(code.builder, kernel.is_max)
        self.begin, self.end = task.columns()
        self.totals = room
        with code.range(self.begin, self.end, lanes) as column:
            nothing = totals.nothing(self.math.type, kernel.is_max)
            code.builder.store(nothing, self._place(column), align=1)

    def _place(self, column: Int) -> ir.Value:
        offset = (column - self.begin) * (self.math.precision.bits // 8)
        return self.math.code.pointer(self.totals, self.math.type, offset)

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        builder, place = vectors.builder, self._place(vectors.column)
        total = self.combine(builder.load(place, align=1), self.math.convert(value))
        builder.store(total, place, align=1)

    def finish(self) -> None:
        job = self.task.job
        with job.code.range(self.begin, self.end, self.lanes) as column:
            sums = job.code.builder.load(self._place(column), align=1)
            vectors = Vectors(job, self.lanes, column, self.end)
            vectors.store(self.index, self.task.sum_address(self.index), sums, self.math)
