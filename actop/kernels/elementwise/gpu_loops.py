"""The GPU's element-wise kernel. A team of up to a warp shares a task, in units of columns."""

from typing import Any

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, Int, Variables
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at
from actop.functor.precision import DOUBLE
from actop.kernels.toolkit.gpu_thread import WARP_SHIFT, GpuThread
from actop.kernels.toolkit.gpu_units import RaggedUnit, Unit, lanes_of
from actop.launch.job import Field, Row, Task, ceil_div
from actop.launch.kernel import BLOCK, REGISTERS, Access, Kernel, Sums

_SPARE_REGISTERS = 24  # for addresses and bounds
_THREADS_AHEAD = 2**16  # a megabyte of input; eight would outrun an H200's cache


def is_one_unit_per_thread(kernel: Kernel) -> bool:
    used = (*kernel.program.used_inputs(), *kernel.outputs)
    return kernel.is_flat and all(kernel.operands[i].access is Access.CONTIGUOUS for i in used)


def blocks_for(kernel: Kernel) -> int | None:
    """Gives the number of blocks that must fit in a multiprocessor's registers, if it matters.

    The assembler would give every thread the registers that a rescued slope takes.
    """
    nodes = kernel.program.nodes()
    if not any(value.op == "rarely" for value in nodes):
        return None
    held = lanes_of(kernel) * (len(kernel.operands) + len(kernel.summed))
    operations = sum(bool(value.args) for value in nodes)
    registers = _SPARE_REGISTERS + (held + operations // 4) * kernel.precision.bits // 32
    return REGISTERS // (ceil_div(registers, 8) * 8 * BLOCK) or None  # they come in eights


class Thread(GpuThread[None]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        code, kernel, self.lanes = self.code, self.kernel, lanes_of(self.kernel)
        shift = code.integer(WARP_SHIFT) if kernel.is_flat else self.job[Field.TEAM_SHIFT]
        self.number, self.team = self.block * BLOCK + self.thread, code.integer(1) << shift
        self.member, self.index = self.number & (self.team - 1), self.number >> shift
        self.task = Task(self.job, self.index)
        # A summed output has a float64 partial sum for each column of the unit, or just one.
        self.doubles = PtxArithmetic(code, DOUBLE, self.math.capability)
        self.combine = totals.combiner(self.builder, kernel.is_max)
        count = self.lanes if kernel.sums is Sums.COLUMNS else 1
        nothing = [totals.nothing(F64, kernel.is_max)] * count
        self.sums = {index: Variables(code, nothing).each for index in kernel.summed}

    def emit(self) -> None:
        if not is_one_unit_per_thread(self.kernel):
            self._task()
            return
        # Nearly every thread of the commonest kernel can skip the bookkeeping of tasks, which
        # takes as many instructions as a half-precision activation.
        job, row, column = self.job, self.job.addresses, self.number * self.lanes
        has_no_skew = self.code.integer(self.task.skew(row, self.lanes)) == 0
        is_whole = has_no_skew & (column + self.lanes <= job[Field.COLUMNS])
        if len(self.kernel.varying_inputs()) == 1:  # two keep enough loads under way as they are
            self._prefetch(row, column + _THREADS_AHEAD * self.lanes, job[Field.COLUMNS])
        with self.code.either(is_whole, likely=True) as (whole, otherwise):
            with whole:
                self._step(RaggedUnit(self, row, column), job.row_constants(self.math, row))
            with otherwise:
                self._task()

    def _task(self) -> None:
        code, task = self.code, self.task
        has_task = self.index < self.job[Field.TASKS]
        with code.when(has_task), task.rows() as row:
            constants = self.job.row_constants(self.math, row.addresses)
            begin, end = task.columns(task.skew(row.addresses, self.lanes))
            with code.range(begin, end, self.team * self.lanes) as first:
                self._sweep(row, first, end, constants)
        for index in self.sums:
            finish = self._finish_columns if self.kernel.sums is Sums.COLUMNS else self._finish_rows
            finish(index, has_task)

    def _finish_rows(self, index: int, has_task: Int) -> None:
        """Adds up the team's partial sums by shuffles, so every thread of the warp must come."""
        total = self.sums[index][0].get()
        for distance in (1 << shift for shift in range(WARP_SHIFT)):
            both = self.combine(total, self.shuffle_xor(total, distance))
            total = self.builder.select((self.team > distance).ir, both, total)
        with self.code.when(has_task & (self.member == 0)):
            self._store_sum(index, self.task.sum_address(index), total)

    def _finish_columns(self, index: int, has_task: Int) -> None:
        (begin, end), start = self.task.columns(), self.task.sum_address(index)
        for lane, total in enumerate(self.sums[index]):
            column = begin + self.member * self.lanes + lane
            with self.code.when(has_task & (column < end)):
                self._store_sum(index, start + column * self.job.stride(index), total.get())

    def _store_sum(self, index: int, address: Int, total: ir.Value) -> None:
        operand = self.kernel.operands[index]
        self.doubles.store(address, total, operand.dtype, adds=operand.accumulated)

    def _sweep(self, row: Row, first: Int, end: Int, constants: Known) -> None:
        """Processes the team's units from column `first` on, all by one branch: none diverges."""
        code, width = self.code, self.team * self.lanes
        column = first + self.member * self.lanes

        def ragged_step() -> None:
            with code.when(column < end):
                self._step(RaggedUnit(self, row.addresses, column, end), constants)

        if is_one_unit_per_thread(self.kernel):  # `emit` has dealt with the whole units
            ragged_step()
            return
        if self.kernel.sums is Sums.COLUMNS:
            self._prefetch(row.following, column, end)
        else:
            self._prefetch(row.addresses, column + width, end)
        unit = Unit(self, row.addresses, column)
        is_whole = (first >= 0) & (first + width <= end)
        with code.either(is_whole & unit.is_aligned(), likely=True) as (plain, ragged):
            with plain:
                self._step(unit, constants)
            with ragged:
                ragged_step()

    def _prefetch(self, row: list[Int], column: Int, end: Int) -> None:
        """Prefetches the inputs, since a thread has no load under way while it computes."""
        for index in self.kernel.varying_inputs():
            with self.code.when((column < end) & ~self.job.is_broadcast(index)):
                self.prefetch(index, row, column)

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
                    nothing = totals.nothing(value.type, kernel.is_max)
                    term = self.builder.select(unit.has(lane).ir, value, nothing)
                    total = self.sums[index][lane if kernel.sums is Sums.COLUMNS else 0]
                    total.set(self.combine(total.get(), self.doubles.convert(term)))
                    continue
                if index in added_to:
                    value = self.builder.fadd(loaded[index][lane], value)
                if kernel.precision is DOUBLE:  # the GPU's float32 arithmetic has only one NaN
                    value = self.math.settle_nan(value)
                results[index].append(value)
        unit.store(results)
