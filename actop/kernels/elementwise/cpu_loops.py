"""The CPU kernel, `status kernel(job, first_task, last_task)`, as explicit vector code."""

from functools import partial

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, Known
from actop.codegen.builder import Code, Int, IntLike
from actop.functor.expression import input_at
from actop.kernels.elementwise.cpu_sums import ColumnSums, RowSum, column_rooms
from actop.kernels.toolkit.cpu_function import define
from actop.kernels.toolkit.cpu_vectors import Vectors, evaluate_together, load_scalar
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.status import DONE
from actop.launch.job import Field, Job, Task
from actop.launch.kernel import Access, Kernel, Sums

_WORTH_ALIGNING = 256  # columns; aligning a shorter row costs more than it saves
_SHORT_LOOP = 10  # operations per element, up to which the processor's own prefetch keeps up
_AHEAD = 4096  # bytes; a quarter of this gains half as much
FLAT_TILE = 64  # threads divide a single row at multiples of this many columns


def build(kernel: Kernel, module: ir.Module, symbol: str) -> None:
    def emit(code: Code) -> None:
        _Loops(code, kernel).emit()

    define(emit, module, symbol, flushes=kernel.flushes, is_streaming=kernel.streaming)


def _unrolling(kernel: Kernel, operations: int) -> tuple[int, bool]:
    """(vectors in flight, whether to force them into lockstep).

    Independent chains hide latency, until their values spill. To save registers LLVM runs long
    chains one after another, which costs softplus a fifth. Six in lockstep win that back, but
    divide short rows badly.
    """
    if any(operand.access is Access.STRIDED for operand in kernel.operands) or operations > 400:
        return 1, False
    if operations >= 150:
        return 2, False
    if operations >= 25 and kernel.is_flat and processor().is_x86:
        return 6, True
    return 4, False


class _Loops:
    def __init__(self, code: Code, kernel: Kernel) -> None:
        self.code, self.kernel = code, kernel
        self.job = Job(code, kernel, lambda index: code.word(code.arguments[0], index))
        constants = set(kernel.row_constants())
        self.varying = [value for value in kernel.program.nodes() if value not in constants]
        self.lanes = processor().vector_bytes * 8 // kernel.precision.bits
        vectors, self.in_lockstep = _unrolling(kernel, len(self.varying))
        self.wide = self.lanes * vectors
        self.sums: dict[int, RowSum | ColumnSums] = {}
        self.rooms = column_rooms(code, kernel.summed) if kernel.sums is Sums.COLUMNS else {}

    def emit(self) -> None:
        _, first, last = self.code.arguments
        if self.kernel.is_flat:
            with self.code.when(first < last):
                self._task(first, tiles=last - first)
        else:
            with self.code.range(first, last) as index:
                self._task(index, tiles=1)
        self.code.give(DONE)

    def _task(self, index: Int, tiles: IntLike) -> None:
        task = Task(self.job, index)
        self.sums = {i: ColumnSums(task, i, self.lanes, room) for i, room in self.rooms.items()}
        if self.kernel.sums is Sums.ROWS:
            self.sums = {i: RowSum(task, i, self.lanes) for i in self.kernel.summed}
        with task.rows() as (row, _):
            # A streaming store faults unless it is aligned.
            is_long = self.job[Field.COLUMNS] >= (0 if self.kernel.streaming else _WORTH_ALIGNING)
            skew = self.code.choose(is_long, task.skew(row, self.lanes), 0)
            self._row(row, *task.columns(skew, tiles))
        for total in self.sums.values():
            total.finish()

    def _row(self, row: list[Int], begin: Int, end: Int) -> None:
        """Wide steps wherever they fit, and the same arithmetic under a mask at either end."""
        code, constants, column = self.code, self._row_constants(row), self.code.variable(begin)
        with code.loop_while(lambda: column.value < end):
            last_wide = code.choose(column.value >= 0, end - self.wide, -self.wide)
            with code.loop_while(lambda: column.value <= last_wide):
                if len(self.varying) > _SHORT_LOOP:
                    self._prefetch(row, column.value, end)
                offsets = range(0, self.wide, self.lanes)
                group = [Vectors(self.job, self.lanes, column.value + k) for k in offsets]
                self._step(group, row, constants)
                column.value += self.wide
            with code.when(column.value < end):
                self._step([Vectors(self.job, self.lanes, column.value, end)], row, constants)
                column.value += self.lanes

    def _prefetch(self, row: list[Int], column: Int, end: Int) -> None:
        """Asks for the inputs of a later wide step, or near the end for the row's last ones."""
        for index in self.kernel.varying_inputs():
            operand = self.kernel.operands[index]
            if operand.access is Access.CONTIGUOUS:
                later = (column + _AHEAD // operand.itemsize).min(end - self.wide)
                for line in range(0, self.wide * operand.itemsize, CACHE_LINE):
                    self.code.prefetch(row[index] + later * operand.itemsize + line)

    def _row_constants(self, row: list[Int]) -> Known:
        math = Arithmetic(self.code, self.kernel.precision)
        return self.job.row_constants(math, row, partial(load_scalar, math))

    def _step(self, group: list[Vectors], row: list[Int], constants: Known) -> None:
        math, inputs = group[0].math, self.kernel.varying_inputs()
        spread = {value: math.spread(scalar) for value, scalar in constants.items()}
        tracks = [spread | {input_at(i): each.load(i, row[i]) for i in inputs} for each in group]
        evaluate_together(math, self.varying, tracks, in_lockstep=self.in_lockstep)
        for index, output in self.kernel.outputs.items():
            for vectors, known in zip(group, tracks, strict=True):
                if index in self.sums:
                    self.sums[index].add(vectors, known[output])
                else:
                    vectors.store(index, row[index], known[output])
