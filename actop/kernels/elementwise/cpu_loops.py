"""The CPU's element-wise kernel, as explicit vector code."""

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import Int, IntLike
from actop.functor.expression import input_at
from actop.kernels.elementwise.cpu_sums import ColumnSums, RowSum, column_rooms
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import LOCKSTEP, Vectors, prefetch_lines
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Field, Task
from actop.launch.kernel import Access, Kernel, Sums

_WORTH_ALIGNING = 256  # columns; aligning a shorter row costs more than it saves
_SHORT_LOOP = 10  # operations per element, up to which the processor's own prefetch keeps up
_AHEAD = 4096  # bytes; a quarter of this gains half as much
_SHORT_ROW, _ROWS_AHEAD = 128, 4  # columns; how far ahead such rows are prefetched
FLAT_TILE = 64  # threads divide a single row at multiples of this many columns


def build(kernel: Kernel, module: ir.Module, symbol: str) -> None:
    Loops.define(kernel, None, module, symbol)


def _unrolling(kernel: Kernel, operations: int) -> tuple[int, bool]:
    """Chooses the number of vectors in flight, and whether to force them into lockstep.

    Independent chains hide latency, until their values spill. To save registers LLVM runs long
    chains one after another, which costs softplus a fifth. Six in lockstep win that back, but
    divide short rows badly.
    """
    is_strided = any(operand.access is Access.STRIDED for operand in kernel.operands)
    stores_apart = any(kernel.operands[i].access is Access.STRIDED for i in kernel.outputs)
    if stores_apart or (is_strided and operations < LOCKSTEP) or operations > 400:
        return 1, False
    is_one_row = not (kernel.kept_axes or kernel.summed_axes or kernel.sums is Sums.COLUMNS)
    if operations >= 150:
        return 4 if is_one_row and kernel.summed else 2, False
    if operations >= LOCKSTEP and not processor().gains_by_lockstep:
        return 2, False  # Arm keeps a polynomial's coefficients in registers too
    if operations >= LOCKSTEP and is_one_row and not is_strided:
        return 6, True
    return 4, False


class Loops(CpuThread[None]):
    def emit(self) -> None:
        kernel, first, last = self.kernel, self.first_task, self.last_task
        constants = set(kernel.row_constants())
        self.varying = [value for value in kernel.program.nodes() if value not in constants]
        vectors, self.in_lockstep = _unrolling(kernel, len(self.varying))
        self.wide = self.lanes * vectors
        self.rooms = column_rooms(self) if kernel.sums is Sums.COLUMNS else {}
        if kernel.is_flat:
            with self.code.when(first < last):
                self._task(first, tiles=last - first)
        else:
            with self.code.range(first, last) as index:
                self._task(index, tiles=1)

    def _task(self, index: Int, tiles: IntLike) -> None:
        task = Task(self.job, index)
        self.sums = {
            i: ColumnSums(task, i, self.rooms[i]) if self.rooms else RowSum(task, i)
            for i in self.kernel.summed
        }
        with task.rows() as (row, following):
            self._prefetch_short_row(row, following)
            # A streaming store faults unless it is aligned.
            is_long = self.job[Field.COLUMNS] >= (0 if self.kernel.streaming else _WORTH_ALIGNING)
            skew = self.code.choose(is_long, task.skew(row, self.lanes), 0)
            self._row(row, *task.columns(skew, tiles))
        for total in self.sums.values():
            total.finish()

    def _prefetch_short_row(self, row: list[Int], following: list[Int]) -> None:
        """Prefetches a later row of a sum, if rows are too short for the processor to foresee."""
        if self.kernel.sums is not Sums.ROWS or not self.kernel.summed_axes:
            return
        with self.code.when(self.job[Field.COLUMNS] < _SHORT_ROW):
            for index in self.kernel.varying_inputs():
                if (operand := self.kernel.operands[index]).is_worth_prefetching:
                    start = row[index] + (following[index] - row[index]) * _ROWS_AHEAD
                    size = self.job[Field.COLUMNS] * operand.itemsize
                    with self.code.range(0, size + CACHE_LINE, CACHE_LINE) as offset:
                        self.code.prefetch(start + offset)

    def _row(self, row: list[Int], begin: Int, end: Int) -> None:
        """Emits unrolled steps wherever they fit, and masked steps at either end of the row."""
        code, constants = self.code, self.job.row_constants(self.math.scalar, row)
        column = code.variable(begin)
        with code.loop_while(lambda: column.value < end):
            last_wide = code.choose(column.value >= 0, end - self.wide, -self.wide)
            with code.loop_while(lambda: column.value <= last_wide):
                if len(self.varying) > _SHORT_LOOP:
                    self._prefetch(row, column.value, end)
                offsets = range(0, self.wide, self.lanes)
                group = [Vectors(self.job, column.value + k) for k in offsets]
                self._step(group, row, constants)
                column.value += self.wide
            if len(self.varying) < LOCKSTEP and not self.kernel.is_flat:  # masks would cost as much
                with code.loop_while(lambda: column.value.is_below((end - self.lanes + 1).max(0))):
                    self._step([Vectors(self.job, column.value)], row, constants)
                    column.value += self.lanes
            with code.when(column.value < end):
                self._step([Vectors(self.job, column.value, end)], row, constants)
                column.value += self.lanes

    def _prefetch(self, row: list[Int], column: Int, end: Int) -> None:
        """Prefetches the inputs of a later step, but none past the end of the row."""
        for index in self.kernel.varying_inputs():
            operand = self.kernel.operands[index]
            if operand.is_worth_prefetching:
                later = (column + _AHEAD // operand.itemsize).min(end - self.wide)
                start = row[index] + later * operand.itemsize
                prefetch_lines(self.code, start, self.wide * operand.itemsize)

    def _step(self, group: list[Vectors], row: list[Int], constants: Known) -> None:
        math, inputs = self.math, self.kernel.varying_inputs()
        spread = {value: math.spread(scalar) for value, scalar in constants.items()}
        tracks = [spread | {input_at(i): each.load(i, row[i]) for i in inputs} for each in group]
        math.interleave(self.varying, tracks, in_lockstep=self.in_lockstep)
        for index, output in self.kernel.outputs.items():
            for vectors, known in zip(group, tracks, strict=True):
                if index in self.sums:
                    self.sums[index].add(vectors, known[output])
                else:
                    vectors.store(index, row[index], known[output])
