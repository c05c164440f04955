"""Lanes along a row."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from typing import cast

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import Code, Int
from actop.functor.expression import FALSE, Value, input_at
from actop.functor.stages import Stage
from actop.kernels.elementwise.cpu_sums import ColumnSums
from actop.kernels.rows.cpu_passes import MOST_AT_ONCE, Passes
from actop.kernels.toolkit.cpu_vectors import Vectors, load_scalar, store_scalar
from actop.launch.cpu.processor import CACHE_LINE
from actop.launch.job import Field, Task
from actop.launch.kernel import Access, Kernel, Operand, RowScheme

_AT_ONCE = 2048  # elements, in the rows that take a pass together
_BUSY = 10  # operations for each element


class AlongRows(Passes):
    """The job's columns are the row."""

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.step, self.row_math = self.lanes, Arithmetic(code, kernel.precision)
        # A long pass has time to wait for both. Short ones share the waiting.
        passes = self.stages.passes
        busiest = max(passes, key=self.stages.new_work)
        pair = [busiest] * 2 if self.stages.new_work(busiest) >= _BUSY else [*passes, *passes][:2]
        self.fetches_outputs, self.fetches_inputs = pair

    def _kept(self) -> list[object]:
        strided = (i for i in self.inputs if self.kernel.operands[i].access is Access.STRIDED)
        return [*self.stages.worth_keeping({input_at(i) for i in strided})]

    @cached_property
    def _lodger(self) -> Value | None:
        """A kept value that waits in the lone output, which saves a buffer's room in the cache."""
        kept, plain = self._kept(), [Operand(self.kernel.precision.name, Access.CONTIGUOUS)]
        outputs = [self.kernel.operands[index] for index in self.outputs]
        if len(kept) != 1 or outputs != plain or self.alarm is not FALSE:
            return None
        value = cast(Value, kept[0])
        needs = [set(self.stages.per_element(stage.roots, {value})) for stage in self.stages]
        later = needs[[value in nodes for nodes in needs].index(True) + 1 :]
        # The output may be an input too, so no later pass may read one.
        return None if any(each.op == "input" for nodes in later for each in nodes) else value

    def _buffered(self) -> list[object]:
        # A sum is in float64, and so takes two buffers that lie end to end.
        sums = product(self.kernel.summed, ("first", "second"))
        return [*self._kept(), *sums] if self._lodger is None else []

    def _keep(self, value: Value, position: Int, mask: Vectors | None, vector: ir.Value) -> None:
        if value is not self._lodger:
            return super()._keep(value, position, mask, vector)
        return self._store(min(self.outputs), position, mask, vector)

    def _recall(self, value: Value, position: Int, mask: Vectors | None) -> ir.Value:
        if value is not self._lodger:
            return super()._recall(value, position, mask)
        return self._load(min(self.outputs), position, mask)

    def _length(self) -> Int:
        return self.job[Field.COLUMNS]

    def _task(self, task: Task) -> None:
        """A few short rows take each pass in turn, so that none waits for its totals."""
        code, (first, last) = self.code, task.row_range()
        self.starts = [code.stack(MOST_AT_ONCE) for _ in task.addresses]
        self.sums = {
            index: ColumnSums(task, index, self.lanes, self.buffers[index, "first"])
            for index in self.kernel.summed
        }
        with code.range(first, last, self._most_at_once()) as row:
            self.count = (last - row).min(self._most_at_once())
            # After a call's last row there is nothing of this thread's to prefetch.
            is_last = (row + self.count >= last) & self.is_last_task
            self.ahead = code.choose(is_last, 0, self.count)
            with code.range(0, self.count) as turn:
                addresses = self.job.advance(task.addresses, self.job.summed, row + turn)
                for starts, address in zip(self.starts, addresses, strict=True):
                    code.set_word(starts, turn, address)
            self._passes(set())
        for total in self.sums.values():
            total.finish()

    def _most_at_once(self) -> Int:
        return (self.code.integer(_AT_ONCE) // self._length()).min(MOST_AT_ONCE).max(1)

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        with self.code.range(0, self.count) as self.turn:
            self.addresses = [self.code.word(starts, self.turn) for starts in self.starts]
            yield

    def _leaf(self, value: Value) -> ir.Value:
        return self.job.leaf(
            self.row_math, value, self.addresses, partial(load_scalar, self.row_math)
        )

    def _widened(self, value: ir.Value) -> ir.Value:
        return self.math.spread(value)

    def _mask(self, position: Int) -> Vectors:
        return Vectors(self.job, self.lanes, position, self._length())

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:
        """The next rows' inputs and these rows' outputs, so that memory is busy in every pass."""
        inputs = self.inputs if stage is self.fetches_inputs else ()
        for index in (*inputs, *(self.outputs if stage is self.fetches_outputs else ())):
            operand = self.kernel.operands[index]
            if operand.access is Access.CONTIGUOUS and not operand.summed:
                is_next = index in self.inputs or not stage.reductions
                ahead = self.job.summed[0][1 + index] * self.ahead if is_next else 0
                start = self.addresses[index] + ahead + position * operand.itemsize
                for line in range(0, vectors * self.lanes * operand.itemsize, CACHE_LINE):
                    self.code.prefetch(start + line)

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        return (mask or Vectors(self.job, self.lanes, position)).load(index, self.addresses[index])

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        vectors = mask or Vectors(self.job, self.lanes, position)
        if index in self.sums:
            self.sums[index].add(vectors, value)
        else:
            vectors.store(index, self.addresses[index], value)

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        store_scalar(self.row_math, self.kernel.operands[index], self.addresses[index], value)
