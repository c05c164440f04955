"""A thread's piece of a summed output, kept in float64 registers while its rows go by."""

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.builder import F64, I32, Code, Int, Variable
from actop.kernels.toolkit.gpu_units import WARP_SHIFT, Elements, Team, lanes_of
from actop.launch.job import Task

_EXCHANGE = (
    "{ .reg .b32 low, high; mov.b64 {low, high}, $1; "
    "shfl.sync.bfly.b32 low, low, $2, 31, -1; shfl.sync.bfly.b32 high, high, $2, 31, -1; "
    "mov.b64 $0, {low, high}; }"
)
_EXCHANGE_SINGLE = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"


def exchange(code: Code, value: ir.Value, distance: int) -> ir.Value:
    """The value of the thread whose number in the warp differs in the bits of `distance`."""
    text, constraints = (_EXCHANGE, "=d,d,r") if value.type == F64 else (_EXCHANGE_SINGLE, "=f,f,r")
    return code.assembly(text, constraints, value.type, [value, I32(distance)], ordered=True)


class _Sum:
    def __init__(self, task: Task, index: int, team: Team, doubles: Elements) -> None:
        self.task, self.index, self.team, self.doubles = task, index, team, doubles
        self.job, self.code, self.builder = task.job, task.job.code, task.job.code.builder
        self.is_max = self.job.kernel.is_max

    def _start(self) -> Variable:
        return Variable(self.code, totals.nothing(F64, self.is_max))

    def _add(self, total: Variable, value: ir.Value) -> None:
        term = self.doubles.math.convert(value)
        total.set(totals.combiner(self.builder, self.is_max)(total.get(), term))

    def _store(self, address: Int, total: ir.Value) -> None:
        operand = self.job.kernel.operands[self.index]
        if operand.accumulated:
            total = self.builder.fadd(self.doubles.load(address, operand.dtype), total)
        stored = self.doubles.narrow(total, operand.dtype)
        self.builder.store(stored, self.code.pointer(address, stored.type))


class RowSum(_Sum):
    """One number, which the team adds up at the end."""

    def __init__(self, task: Task, index: int, team: Team, doubles: Elements) -> None:
        super().__init__(task, index, team, doubles)
        self.total = self._start()

    def add(self, lane: int, value: ir.Value) -> None:
        self._add(self.total, value)

    def finish(self, has_task: Int) -> None:
        total = self._over_team(self.total.get())  # every thread of the warp must get here
        with self.code.when(has_task & (self.team.member == 0)):
            self._store(self.task.sum_address(self.index), total)

    def _over_team(self, total: ir.Value) -> ir.Value:
        for distance in (1 << shift for shift in range(WARP_SHIFT)):
            both = totals.combiner(self.builder, self.is_max)(
                total, exchange(self.code, total, distance)
            )
            total = self.builder.select((self.team.size > distance).ir, both, total)
        return total


class ColumnSums(_Sum):
    """One number for each column of the thread's unit."""

    def __init__(self, task: Task, index: int, team: Team, doubles: Elements) -> None:
        super().__init__(task, index, team, doubles)
        self.totals = [self._start() for _ in range(lanes_of(self.job.kernel))]

    def add(self, lane: int, value: ir.Value) -> None:
        self._add(self.totals[lane], value)

    def finish(self, has_task: Int) -> None:
        begin, end = self.task.columns()
        start, stride = self.task.sum_address(self.index), self.job.stride(self.index)
        for lane, total in enumerate(self.totals):
            column = begin + self.team.member * len(self.totals) + lane
            with self.code.when(has_task & (column < end)):
                self._store(start + column * stride, total.get())
