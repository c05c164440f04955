"""A thread's piece of a summed output, kept in float64 registers while its rows go by."""

from llvmlite import ir

from actop.codegen.builder import F64, I32, Int, Variable
from actop.launch.cuda.units import WARP_SHIFT, Elements, Team, lanes_of
from actop.launch.job import Task

_EXCHANGE = (
    "{ .reg .b32 low, high; mov.b64 {low, high}, $1; "
    "shfl.sync.bfly.b32 low, low, $2, 31, -1; shfl.sync.bfly.b32 high, high, $2, 31, -1; "
    "mov.b64 $0, {low, high}; }"
)


class _Sum:
    def __init__(self, task: Task, index: int, team: Team, doubles: Elements) -> None:
        self.task, self.index, self.team, self.doubles = task, index, team, doubles
        self.job, self.code, self.builder = task.job, task.job.code, task.job.code.builder

    def _add(self, total: Variable, value: ir.Value) -> None:
        total.set(self.builder.fadd(total.get(), self.doubles.math.convert(value)))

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
        self.total = Variable(self.code, F64(0))

    def add(self, lane: int, value: ir.Value) -> None:
        self._add(self.total, value)

    def finish(self, has_task: Int) -> None:
        total = self._over_team(self.total.get())  # every thread of the warp must get here
        with self.code.when(has_task & (self.team.member == 0)):
            self._store(self.task.sum_address(self.index), total)

    def _over_team(self, total: ir.Value) -> ir.Value:
        for distance in (1 << shift for shift in range(WARP_SHIFT)):
            pair = [total, I32(distance)]
            other = self.code.assembly(_EXCHANGE, "=d,d,r", F64, pair, ordered=True)
            in_team = (self.team.size > distance).ir
            total = self.builder.select(in_team, self.builder.fadd(total, other), total)
        return total


class ColumnSums(_Sum):
    """One number for each column of the thread's unit."""

    def __init__(self, task: Task, index: int, team: Team, doubles: Elements) -> None:
        super().__init__(task, index, team, doubles)
        self.totals = [Variable(self.code, F64(0)) for _ in range(lanes_of(self.job.kernel))]

    def add(self, lane: int, value: ir.Value) -> None:
        self._add(self.totals[lane], value)

    def finish(self, has_task: Int) -> None:
        begin, end = self.task.columns()
        start, stride = self.task.sum_address(self.index), self.job.stride(self.index)
        for lane, total in enumerate(self.totals):
            column = begin + self.team.member * len(self.totals) + lane
            with self.code.when(has_task & (column < end)):
                self._store(start + column * stride, total.get())
