"""The GPU kernel. A team of up to one warp shares a task, a unit of columns per thread."""

from collections.abc import Callable

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import Code, Int
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at
from actop.functor.precision import DOUBLE
from actop.kernels.elementwise.gpu_sums import ColumnSums, RowSum
from actop.kernels.toolkit.gpu_units import (
    WARP_SHIFT,
    Elements,
    RaggedUnit,
    Team,
    Unit,
    lanes_of,
    prefetch,
)
from actop.launch.job import Field, Job, Row, Task, ceil_div
from actop.launch.kernel import BLOCK, REGISTERS, Access, Kernel, Sums

_SPARE_REGISTERS = 24  # for addresses and bounds
_THREADS_AHEAD = 2**16  # a megabyte of input; eight would outrun an H200's cache


def is_one_unit_per_thread(kernel: Kernel) -> bool:
    used = (*kernel.program.used_inputs(), *kernel.outputs)
    return kernel.is_flat and all(kernel.operands[i].access is Access.CONTIGUOUS for i in used)


def blocks_for(kernel: Kernel) -> int | None:
    """How many blocks must fit a multiprocessor's registers, if the assembler needs telling.

    It would give every thread the registers that a rescued slope takes, and fewer would fit.
    """
    nodes = kernel.program.nodes()
    if not any(value.op == "rarely" for value in nodes):
        return None
    held = lanes_of(kernel) * (len(kernel.operands) + len(kernel.summed))
    operations = sum(bool(value.args) for value in nodes)
    registers = _SPARE_REGISTERS + (held + operations // 4) * kernel.precision.bits // 32
    return REGISTERS // (ceil_div(registers, 8) * 8 * BLOCK) or None  # they come in eights


class Thread:
    """What one GPU thread does."""

    def __init__(
        self, code: Code, kernel: Kernel, word: Callable[[int], Int], capability: tuple[int, int]
    ) -> None:
        self.code, self.builder, self.kernel = code, code.builder, kernel
        self.job, self.lanes = Job(code, kernel, word), lanes_of(kernel)
        self.math = PtxArithmetic(code, kernel.precision, capability)
        self.elements = Elements(self.math)
        shift = code.integer(WARP_SHIFT) if kernel.is_flat else self.job[Field.TEAM_SHIFT]
        block, inside = (code.call_int(f"llvm.nvvm.read.ptx.sreg.{r}.x") for r in ("ctaid", "tid"))
        self.thread, size = block * BLOCK + inside, code.integer(1) << shift
        self.team, self.index = Team(size, self.thread & (size - 1)), self.thread >> shift
        self.task = Task(self.job, self.index)
        accumulator = RowSum if kernel.sums is Sums.ROWS else ColumnSums
        doubles = Elements(PtxArithmetic(code, DOUBLE, capability))
        self.sums = {i: accumulator(self.task, i, self.team, doubles) for i in kernel.summed}

    def emit(self) -> None:
        if not is_one_unit_per_thread(self.kernel):
            self._task()
            return
        # Nearly every thread of the commonest kernel can skip the bookkeeping of tasks, which
        # takes as many instructions as a half-precision activation.
        job, row, column = self.job, self.job.addresses, self.thread * self.lanes
        has_no_skew = self.code.integer(self.task.skew(row, self.lanes)) == 0
        is_whole = has_no_skew & (column + self.lanes <= job[Field.COLUMNS])
        if len(self.kernel.varying_inputs()) == 1:  # two keep enough loads under way as they are
            self._prefetch(row, column + _THREADS_AHEAD * self.lanes, job[Field.COLUMNS])
        with self.code.either(is_whole, likely=True) as (whole, otherwise):
            with whole:
                self._step(RaggedUnit(job, self.elements, row, column), self._row_constants(row))
            with otherwise:
                self._task()

    def _task(self) -> None:
        code, task = self.code, self.task
        has_task = self.index < self.job[Field.TASKS]
        with code.when(has_task), task.rows() as row:
            constants = self._row_constants(row.addresses)
            begin, end = task.columns(task.skew(row.addresses, self.lanes))
            with code.range(begin, end, self.team.size * self.lanes) as first:
                self._sweep(row, first, end, constants)
        for total in self.sums.values():
            total.finish(has_task)

    def _sweep(self, row: Row, first: Int, end: Int, constants: Known) -> None:
        """The team's units from column `first` on. All go one way, or the warp would run both."""
        code, job, width = self.code, self.job, self.team.size * self.lanes
        column = first + self.team.member * self.lanes

        def ragged_step() -> None:
            with code.when(column < end):
                self._step(RaggedUnit(job, self.elements, row.addresses, column, end), constants)

        if is_one_unit_per_thread(self.kernel):  # `emit` has dealt with the whole units
            ragged_step()
            return
        if self.kernel.sums is Sums.COLUMNS:
            self._prefetch(row.following, column, end)
        else:
            self._prefetch(row.addresses, column + width, end)
        unit = Unit(job, self.elements, row.addresses, column)
        is_whole = (first >= 0) & (first + width <= end)
        with code.either(is_whole & unit.is_aligned(), likely=True) as (plain, ragged):
            with plain:
                self._step(unit, constants)
            with ragged:
                ragged_step()

    def _prefetch(self, row: list[Int], column: Int, end: Int) -> None:
        """While a thread computes it has no load under way, and the memory would stand idle."""
        for index in self.kernel.varying_inputs():
            with self.code.when((column < end) & ~self.job.is_broadcast(index)):
                prefetch(self.code, row[index] + column * self.job.stride(index))

    def _row_constants(self, row: list[Int]) -> Known:
        return self.job.row_constants(self.math, row, self.elements.load)

    def _step(self, unit: Unit, constants: Known) -> None:
        kernel, inputs = self.kernel, self.kernel.varying_inputs()
        results: dict[int, list[ir.Value]] = {i: [] for i in kernel.outputs if i not in self.sums}
        added_to = [i for i in results if kernel.operands[i].accumulated]
        loaded, nodes = unit.load(inputs + added_to), kernel.program.nodes()
        for lane in range(self.lanes):
            known = constants | {input_at(i): loaded[i][lane] for i in inputs}
            self.math.evaluate(nodes, known)
            for index, output in kernel.outputs.items():
                value = known[output]
                if index in self.sums:
                    term = self.builder.select(
                        unit.has(lane).ir, value, totals.nothing(value.type, kernel.is_max)
                    )
                    self.sums[index].add(lane, term)
                    continue
                if index in added_to:
                    value = self.builder.fadd(loaded[index][lane], value)
                if kernel.precision is DOUBLE:  # the GPU's float32 arithmetic has only one NaN
                    value = self.math.settle_nan(value)
                results[index].append(value)
        unit.store(results)
