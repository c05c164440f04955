"""The CPU's row kernel for long contiguous rows, whose lanes run along the row."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from typing import cast

from llvmlite import ir

from actop.codegen.builder import Code, Int
from actop.functor.expression import FALSE, Value, input_at
from actop.functor.stages import Stage
from actop.kernels.elementwise.cpu_sums import ColumnSums
from actop.kernels.rows.cpu_passes import MOST_IN_BATCH, Passes
from actop.kernels.toolkit.cpu_vectors import Vectors, prefetch_lines
from actop.launch.job import Field, Task
from actop.launch.kernel import Access, Kernel, Operand, RowScheme

_BATCH = 2048  # elements in a batch of rows
_BUSY = 10  # operations for each element


class AlongRows(Passes):
    """Passes in which the job's columns are the row."""

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.step, self.row_math = self.lanes, self.math.scalar
        # A long pass hides the prefetches of both inputs and outputs. Short passes take one each.
        passes = self.stages.passes
        busiest = max(passes, key=self.stages.new_work)
        pair = [busiest] * 2 if self.stages.new_work(busiest) >= _BUSY else [*passes, *passes][:2]
        self.fetches_outputs, self.fetches_inputs = pair

    def _kept(self) -> list[object]:
        strided = (i for i in self.inputs if self.kernel.operands[i].access is Access.STRIDED)
        return [*self.stages.worth_keeping({input_at(i) for i in strided})]

    @cached_property
    def _kept_in_output(self) -> Value | None:
        """A kept value that waits in the lone output, which saves a buffer's room in the cache."""
        kept, plain = self._kept(), [Operand(self.kernel.precision.name, Access.CONTIGUOUS)]
        outputs = [self.kernel.operands[index] for index in self.outputs]
        is_last = self.stages.passes[-1].writes and self.alarm is FALSE
        if len(kept) != 1 or outputs != plain or not is_last:
            return None
        value = cast(Value, kept[0])
        needs = [set(self.stages.per_element(stage.roots, {value})) for stage in self.stages]
        later = needs[[value in nodes for nodes in needs].index(True) + 1 :]
        # The output may be an input too, so no later pass may read one.
        return None if any(each.op == "input" for nodes in later for each in nodes) else value

    def _buffered(self) -> list[object]:
        # A sum is in float64, and so takes two buffers that lie end to end.
        sums = product(self.kernel.summed, ("first", "second"))
        return [*self._kept(), *sums] if self._kept_in_output is None else []

    def _keep(self, value: Value, position: Int, mask: Vectors | None, vector: ir.Value) -> None:
        if value is not self._kept_in_output:
            return super()._keep(value, position, mask, vector)
        return self._store(min(self.outputs), position, mask, vector)

    def _recall(self, value: Value, position: Int, mask: Vectors | None) -> ir.Value:
        if value is not self._kept_in_output:
            return super()._recall(value, position, mask)
        return self._load(min(self.outputs), position, mask)

    def _length(self) -> Int:
        return self.job[Field.COLUMNS]

    def _task(self, task: Task) -> None:
        """Takes batches of short rows through each pass, to hide the latency of their totals."""
        code, (first, last) = self.code, task.row_range()
        self.starts = [code.stack(MOST_IN_BATCH) for _ in task.addresses]
        self.sums = {
            index: ColumnSums(task, index, self.buffers[index, "first"])
            for index in self.kernel.summed
        }
        with code.range(first, last, self._batch_size()) as row:
            self.count = (last - row).min(self._batch_size())
            # After a call's last row there is nothing of this thread's to prefetch.
            is_last = (row + self.count >= last) & self.is_last_task
            self.ahead = code.choose(is_last, 0, self.count)
            with code.range(0, self.count) as current:
                addresses = self.job.advance(task.addresses, self.job.summed, row + current)
                for starts, address in zip(self.starts, addresses, strict=True):
                    code.set_word(starts, current, address)
            self._passes(set())
        for total in self.sums.values():
            total.finish()

    def _batch_size(self) -> Int:
        return (self.code.integer(_BATCH) // self._length()).min(MOST_IN_BATCH).max(1)

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        with self.code.range(0, self.count) as self.current:
            self.addresses = [self.code.word(starts, self.current) for starts in self.starts]
            yield

    def _leaf(self, value: Value) -> ir.Value:
        return self.job.leaf(self.row_math, value, self.addresses)

    def _widened(self, value: ir.Value) -> ir.Value:
        return self.math.spread(value)

    def _mask(self, position: Int) -> Vectors:
        return Vectors(self.job, position, self._length())

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:
        """Prefetches later inputs and these rows' outputs, to keep memory busy in every pass."""
        inputs = self.inputs if stage is self.fetches_inputs else ()
        for index in (*inputs, *(self.outputs if stage is self.fetches_outputs else ())):
            operand = self.kernel.operands[index]
            if operand.is_worth_prefetching and not operand.summed:
                is_next = index in self.inputs or stage.writes
                ahead = self.job.summed[0][1 + index] * self.ahead if is_next else 0
                start = self.addresses[index] + ahead + position * operand.itemsize
                prefetch_lines(self.code, start, vectors * self.lanes * operand.itemsize)

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        return (mask or Vectors(self.job, position)).load(index, self.addresses[index])

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        vectors = mask or Vectors(self.job, position)
        if index in self.sums:
            self.sums[index].add(vectors, value)
        else:
            vectors.store(index, self.addresses[index], value)

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        operand = self.kernel.operands[index]
        self.row_math.store(self.addresses[index], value, operand.dtype, adds=operand.accumulated)
