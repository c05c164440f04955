"""A task's piece of a summed output, kept in float64 while its rows go by."""

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, I32, WORD, Variable
from actop.functor.precision import DOUBLE
from actop.launch.cpu.vectors import Vectors, load_scalar, storage
from actop.launch.job import Task

MAX_COLUMN_TILE = 2048


class RowSum:
    """One number for the whole task, in a vector register until the end."""

    def __init__(self, task: Task, index: int, lanes: int) -> None:
        self.task, self.index = task, index
        self.builder = task.job.code.builder
        self.total = Variable(task.job.code, ir.VectorType(F64, lanes)(None))

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        if vectors.mask is not None:
            value = self.builder.select(vectors.mask, value, value.type(None))
        terms = vectors.math.convert(value, vectors.math.of(F64))
        self.total.set(self.builder.fadd(self.total.get(), terms))

    def finish(self) -> None:
        job, address = self.task.job, self.task.sum_address(self.index)
        operand, doubles = job.kernel.operands[self.index], Arithmetic(job.code, DOUBLE)
        total = self._across(self.total.get())
        if operand.accumulated:
            total = self.builder.fadd(load_scalar(doubles, address, operand.dtype), total)
        stored = storage(doubles).narrow(total, operand.dtype)
        self.builder.store(stored, job.code.pointer(address, stored.type), align=1)

    def _across(self, vector: ir.Value) -> ir.Value:
        """The sum of the lanes, by adding halves."""
        while half := vector.type.count // 2:
            picks = (ir.VectorType(I32, half)(list(range(s, s + half))) for s in (0, half))
            halves = [self.builder.shuffle_vector(vector, vector, pick) for pick in picks]
            vector = self.builder.fadd(*halves)
        return self.builder.extract_element(vector, I32(0))


class ColumnSums:
    """One number for each column of the tile, on the stack."""

    def __init__(self, task: Task, index: int, lanes: int) -> None:
        self.task, self.index, self.lanes = task, index, lanes
        code = task.job.code
        self.begin, self.end = task.columns()
        self.totals = code.stack(MAX_COLUMN_TILE)
        with code.range(self.begin, self.end, lanes) as column:
            place = self._place(Vectors(task.job, lanes, column))
            code.builder.store(ir.VectorType(F64, lanes)(None), place, align=WORD)

    def _place(self, vectors: Vectors) -> ir.Value:
        offset = (vectors.column - self.begin) * WORD
        return vectors.code.pointer(self.totals, vectors.math.of(F64), offset)

    def add(self, vectors: Vectors, value: ir.Value) -> None:
        builder, place = vectors.builder, self._place(vectors)
        terms = vectors.math.convert(value, vectors.math.of(F64))
        builder.store(builder.fadd(builder.load(place, align=WORD), terms), place, align=WORD)

    def finish(self) -> None:
        job = self.task.job
        doubles = Arithmetic(job.code, DOUBLE, self.lanes)
        with job.code.range(self.begin, self.end, self.lanes) as column:
            vectors = Vectors(job, self.lanes, column, self.end)
            totals = job.code.builder.load(self._place(vectors), align=WORD)
            vectors.store(self.index, self.task.sum_address(self.index), totals, doubles)
