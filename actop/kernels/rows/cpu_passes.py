"""The CPU's kernel for a program with reductions. A row takes all its passes while it is cached.

The lanes of a vector run along a long contiguous row. Otherwise they run across neighbouring rows,
and a value per row is a vector too.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise, product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import I32, Code, Int, IntLike
from actop.codegen.storage import POSITION
from actop.functor.expression import FALSE, Value
from actop.functor.stages import Stage, Total
from actop.kernels.rows.cpu_running import Running, RunningCount, RunningMax, RunningSum
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import LOCKSTEP, Simd, Vectors
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Task
from actop.launch.kernel import Course, Kernel, RowScheme

MOST_IN_BATCH = 8  # rows in a batch, which take each pass together
_LONG_PASS, _LONGEST_PASS = 100, 240  # operations, from which fewer vectors are in flight


class _Shelf:
    """Stack memory that carries the values per row of a batch of rows from pass to pass."""

    def __init__(self, code: Code) -> None:
        self._code, self._arrays = code, Known()

    def _place(self, value: Value, current: Int) -> ir.Value:
        return self._code.builder.gep(self._arrays[value], [I32(0), current.ir])

    def put(self, current: Int, known: Known) -> None:
        for value in [value for value in known if value not in self._arrays]:
            self._arrays[value] = self._code.reserve(ir.ArrayType(known[value].type, MOST_IN_BATCH))
            self._code.builder.store(known[value], self._place(value, current))

    def take(self, current: Int) -> Known:
        return {
            value: self._code.builder.load(self._place(value, current)) for value in self._arrays
        }


class Passes(CpuThread[RowScheme]):
    """The loops over a row's passes. A position is a column, and a vector covers `step` of them."""

    step: int
    row_math: Simd  # for values per row

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.usual, self.alarm, self.general = kernel.courses()
        self.stages = self.usual.stages
        self.inputs = [i for i in kernel.program.used_inputs() if i not in scheme.per_row]
        self.outputs = [i for i in kernel.outputs if i not in scheme.per_row]
        self.current = code.integer(0)  # the row's place in its batch
        self.buffers: dict[object, Int] = {}  # a row of vectors each, for nodes and for outputs

    def emit(self) -> None:
        code, first, last = self.code, self.first_task, self.last_task
        self.kept = set(self._kept())
        kept, positions = self._buffered(), self._length().ceil_div(self.lanes) * self.lanes
        # The extra line keeps the buffers out of each other's sets in the cache.
        self.buffer_bytes = positions * (self.math.nbytes // self.step) + CACHE_LINE
        size = self.buffer_bytes * self._batch_size()
        if kept:
            memory = self.scratch(size * len(kept))
            self.buffers |= {key: memory + size * place for place, key in enumerate(kept)}
        with code.range(first, last) as index:
            self.is_last_task = index + 1 == last
            self._task(Task(self.job, index))

    def _passes(self, loaded: set[Value]) -> None:
        """Emits all the passes. `loaded` are the inputs that already lie in their buffers."""
        ready, shelf = set(loaded), _Shelf(self.code)
        stages = list(self.stages)
        with self._each_row():
            shelf.put(self.current, self._per_row(stages[0], Known()))
        for stage, following in pairwise(stages):
            with self._each_row():
                known = self._take(self.usual, stage, shelf.take(self.current), ready)
                shelf.put(self.current, self._per_row(following, known))
            ready.update([v for v in self.stages.per_element(stage.roots, ready) if v in self.kept])
        with self._each_row():
            known = shelf.take(self.current)
            with self._unless_alarmed(known, loaded):
                self._take(self.usual, stages[-1], known, ready)

    @contextmanager
    def _unless_alarmed(self, known: Known, loaded: set[Value]) -> Iterator[None]:
        """Guards the last pass. An unusual row starts again instead, as do the other lanes."""
        if self.alarm is FALSE:
            yield
            return
        is_unusual = self.row_math.any(known[self.alarm])
        with self.code.either(is_unusual, likely=False) as (then, otherwise):
            with then:
                own = Known()
                for stage in self.general.stages:
                    self._take(self.general, stage, self._per_row(stage, own), loaded)
            with otherwise:
                yield

    def _take(self, course: Course, stage: Stage, known: Known, ready: set[Value]) -> Known:
        """Takes a row through a stage, and adds the reductions to its values per row."""
        running = {total: self._running(course, total) for total in stage.totals}
        if stage.roots:
            constants = {value: self._widened(each) for value, each in known.items()}
            self._pass(course, stage, constants, ready, running)
        whole = {total: each.result(self.row_math) for total, each in running.items()}
        for value in stage.reductions:
            total, count = whole[Total.of(value)], self.job.parameters[-2:]
            known[value] = totals.result(self.row_math, value, total, *count)
        for index, value in course.outputs.items():
            if index not in self.outputs and not stage.reductions:
                self._store_per_row(index, known[value])
        return known

    def _per_row(self, stage: Stage, known: Known) -> Known:
        known |= {v: self._leaf(v) for v in stage.per_row if v.op in ("input", "parameter")}
        self.row_math.evaluate(stage.per_row, known)
        return known

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        """Loops over the rows of a batch, and sets `current`."""
        yield

    def _batch_size(self) -> IntLike:
        return 1

    def _running(self, course: Course, total: Total) -> Running:
        if total.is_max:
            return RunningMax(self.math)
        if total.counted is not None:
            return RunningCount(self.math)
        return RunningSum(self.math, is_exact=course.stages.is_exact(total))

    def _pass(
        self,
        course: Course,
        stage: Stage,
        constants: Known,
        ready: set[Value],
        running: dict[Total, Running],
    ) -> None:
        nodes = course.stages.per_element(stage.roots, ready)
        computed = [value for value in nodes if value not in ready]
        kept = [value for value in computed if value in self.kept]
        in_lockstep = len(nodes) >= LOCKSTEP and processor().gains_by_lockstep

        def step(positions: list[Int], mask: Vectors | None) -> None:
            tracks = [dict(constants) for _ in positions]
            for value in (value for value in nodes if value in ready or value.op == "input"):
                for known, own in zip(
                    tracks, self._read(value, ready, positions, mask), strict=True
                ):
                    known[value] = own
            self.math.interleave(computed, tracks, in_lockstep=in_lockstep)
            for value, (position, known) in product(kept, zip(positions, tracks, strict=True)):
                self._keep(value, position, mask, known[value])
            for total, each in running.items():
                term = total.term if total.counted is None else total.counted
                each.add([known[term] for known in tracks], mask and mask.mask)
            for index in self.outputs if stage.writes else ():
                for position, known in zip(positions, tracks, strict=True):
                    self._store(index, position, mask, known[course.outputs[index]])

        group = 1 if len(nodes) > _LONGEST_PASS else 2 if len(nodes) > _LONG_PASS else 4
        # Short code suits a rare row, unless others share its lanes: their bits must not change.
        is_alone = course is self.general and not self.scheme.lanes_cross_rows
        self._sweep(stage, step, 1 if is_alone else group)

    def _read(
        self, value: Value, ready: set[Value], positions: list[Int], mask: Vectors | None
    ) -> list[ir.Value]:
        """Gives an input, or a value that an earlier pass has kept, at neighbouring positions."""
        if value in ready:
            return [self._recall(value, position, mask) for position in positions]
        if self.kernel.operands[value.payload].dtype != POSITION:
            return [self._load(value.payload, position, mask) for position in positions]
        first, math = self._load(value.payload, positions[0], mask), self.math
        steps = (math.constant(math.element, k * self.step) for k in range(len(positions)))
        return [self.builder.fadd(first, step) for step in steps]

    def _sweep(
        self, stage: Stage, step: Callable[[list[Int], Vectors | None], None], group: int
    ) -> None:
        """Loops over a row in groups of vectors wherever they fit, and then one at a time."""
        code, length, position = self.code, self._length(), self.code.variable(0)
        with code.loop_while(lambda: position.value + group * self.step <= length):
            self._prefetch(stage, position.value, group)
            step([position.value + k * self.step for k in range(group)], None)
            position.value += group * self.step
        with code.loop_while(lambda: position.value < length):
            self._prefetch(stage, position.value, 1)
            step([position.value], self._mask(position.value))
            position.value += self.step

    def _slot(self, key: object, position: IntLike) -> ir.Value:
        offset = self.current * self.buffer_bytes + position * (self.math.nbytes // self.step)
        return self.math.at(self.buffers[key], offset)

    def _buffered(self) -> list[object]:
        return self._kept()

    def _keep(self, value: Value, position: Int, mask: Vectors | None, vector: ir.Value) -> None:
        self.builder.store(vector, self._slot(value, position))

    def _recall(self, value: Value, position: Int, mask: Vectors | None) -> ir.Value:
        return self.builder.load(self._slot(value, position))

    def _widened(self, value: ir.Value) -> ir.Value:
        """Converts a value per row to a vector."""
        return value

    def _mask(self, position: Int) -> Vectors | None:
        return None

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:
        pass

    @abstractmethod
    def _kept(self) -> list[object]:
        """Lists the nodes, and the places of the outputs, that get a buffer."""

    @abstractmethod
    def _length(self) -> Int: ...

    @abstractmethod
    def _task(self, task: Task) -> None: ...

    @abstractmethod
    def _leaf(self, value: Value) -> ir.Value:
        """Loads a parameter, or an input that is the same along a row."""

    @abstractmethod
    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value: ...

    @abstractmethod
    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None: ...

    @abstractmethod
    def _store_per_row(self, index: int, value: ir.Value) -> None: ...
