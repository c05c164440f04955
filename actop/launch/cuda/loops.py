"""The GPU kernel. A team of up to one warp shares a task, a unit of columns per thread."""

from collections.abc import Callable

from llvmlite import ir

from actop.codegen.builder import F64, I32, Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import Value, input_at
from actop.functor.precision import DOUBLE
from actop.launch.cuda.units import Elements, Unit, lanes_of
from actop.launch.job import Field, Job, Task
from actop.launch.kernel import Access, Kernel, Sums

BLOCK = 128
WARP_SHIFT = 5
GLOBAL_MEMORY = 1  # the address space

_EXCHANGE = (
    "{ .reg .b32 low, high; mov.b64 {low, high}, $1; "
    "shfl.sync.bfly.b32 low, low, $2, 31, -1; shfl.sync.bfly.b32 high, high, $2, 31, -1; "
    "mov.b64 $0, {low, high}; }"
)


def is_one_unit_per_thread(kernel: Kernel) -> bool:
    used = (*kernel.program.used_inputs(), *kernel.outputs)
    return kernel.is_flat and all(kernel.operands[i].access is Access.CONTIGUOUS for i in used)


class Thread:
    """What one GPU thread does."""

    def __init__(
        self, code: Code, kernel: Kernel, word: Callable[[int], Int], capability: tuple[int, int]
    ) -> None:
        self.code, self.builder, self.kernel = code, code.builder, kernel
        self.job, self.lanes = Job(code, kernel, word), lanes_of(kernel)
        self.math = PtxArithmetic(code, kernel.precision, capability)
        self.elements, self.doubles = (
            Elements(self.math),
            Elements(PtxArithmetic(code, DOUBLE, capability)),
        )
        shift = code.integer(WARP_SHIFT) if kernel.is_flat else self.job[Field.TEAM_SHIFT]
        block, inside = (code.call_int(f"llvm.nvvm.read.ptx.sreg.{r}.x") for r in ("ctaid", "tid"))
        self.thread = thread = block * BLOCK + inside
        self.team = code.integer(1) << shift
        self.member, self.index = thread & (self.team - 1), thread >> shift
        self.task = Task(self.job, self.index)
        totals = self.lanes if kernel.sums is Sums.COLUMNS else 1
        self.totals = {i: [Variable(code, F64(0)) for _ in range(totals)] for i in kernel.summed}

    def emit(self) -> None:
        if not is_one_unit_per_thread(self.kernel):
            self._task()
            return
        # Nearly every thread of the commonest kernel can skip the bookkeeping of tasks, which
        # takes as many instructions as a half-precision activation.
        job, column = self.job, self.thread * self.lanes
        has_no_skew = self.code.integer(self.task.skew(job.addresses, self.lanes)) == 0
        is_plain = has_no_skew & (column + self.lanes <= job[Field.COLUMNS])
        with self.code.either(is_plain, likely=True) as (plain, otherwise):
            with plain:
                unit = Unit(job, self.elements, job.addresses, column, end=None)
                self._step(unit, self._row_constants(job.addresses))
            with otherwise:
                self._task()

    def _task(self) -> None:
        code, task = self.code, self.task
        has_task = self.index < self.job[Field.TASKS]
        with code.when(has_task), task.rows() as row:
            constants = self._row_constants(row)
            begin, end = task.columns(task.skew(row, self.lanes))
            with code.range(
                begin + self.member * self.lanes, end, self.team * self.lanes
            ) as column:
                self._step(Unit(self.job, self.elements, row, column, end), constants)
        for index, totals in self.totals.items():
            if self.kernel.sums is Sums.ROWS:
                total = self._over_team(totals[0].get())  # every thread of the warp must get here
                with code.when(has_task & (self.member == 0)):
                    self._store_sum(index, task.sum_address(index), total)
            else:
                begin, end = task.columns()
                for lane, variable in enumerate(totals):
                    column = begin + self.member * self.lanes + lane
                    with code.when(has_task & (column < end)):
                        address = task.sum_address(index) + column * self.job.stride(index)
                        self._store_sum(index, address, variable.get())

    def _row_constants(self, row: list[Int]) -> dict[Value, ir.Value]:
        nodes, known = self.kernel.row_constants(), {}
        for value in nodes:
            if value.op == "parameter":
                known[value] = self.math.convert(self.job.parameters[value.payload])
            elif value.op == "input":
                dtype = self.kernel.operands[value.payload].dtype
                known[value] = self.elements.load(row[value.payload], dtype)
        self.math.evaluate(nodes, known)
        return known

    def _step(self, unit: Unit, constants: dict[Value, ir.Value]) -> None:
        kernel, inputs, nodes = (
            self.kernel,
            self.kernel.varying_inputs(),
            self.kernel.program.nodes(),
        )
        results: dict[int, list[ir.Value]] = {i: [] for i in kernel.outputs if i not in self.totals}
        added_to = [i for i in results if kernel.operands[i].accumulated]
        loaded = unit.load(inputs + added_to)
        for lane in range(self.lanes):
            known = constants | {input_at(i): loaded[i][lane] for i in inputs}
            self.math.evaluate(nodes, known)
            for index, output in kernel.outputs.items():
                value = known[output]
                if index in self.totals:
                    self._add_term(index, lane, value, unit.has(lane))
                    continue
                if index in added_to:
                    value = self.builder.fadd(loaded[index][lane], value)
                # The GPU's float32 arithmetic has only one NaN anyway.
                results[index].append(
                    self.math.settle_nan(value) if kernel.precision is DOUBLE else value
                )
        unit.store(results)

    def _add_term(self, index: int, lane: int, value: ir.Value, counts: Int) -> None:
        total = self.totals[index][lane if self.kernel.sums is Sums.COLUMNS else 0]
        term = self.math.convert(self.builder.select(counts.ir, value, value.type(0)), F64)
        total.set(self.builder.fadd(total.get(), term))

    def _over_team(self, total: ir.Value) -> ir.Value:
        signature = ir.FunctionType(F64, [F64, I32])
        for distance in (1 << shift for shift in range(WARP_SHIFT)):
            arguments = [total, I32(distance)]
            other = self.builder.asm(signature, _EXCHANGE, "=d,d,r", arguments, side_effect=True)
            in_team = (self.team > distance).ir
            total = self.builder.select(in_team, self.builder.fadd(total, other), total)
        return total

    def _store_sum(self, index: int, address: Int, total: ir.Value) -> None:
        operand = self.kernel.operands[index]
        if operand.accumulated:
            total = self.builder.fadd(self.doubles.load(address, operand.dtype), total)
        stored = self.doubles.narrow(total, operand.dtype)
        self.builder.store(stored, self.code.pointer(address, stored.type))
