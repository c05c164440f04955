"""The passes over a row, whichever way the lanes run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise, product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Arithmetic, Known
from actop.codegen.builder import I32, Code, Int, IntLike
from actop.functor.expression import FALSE, Value
from actop.functor.stages import Stage, Total
from actop.kernels.rows.cpu_running import Running, RunningCount, RunningMax, RunningSum
from actop.kernels.toolkit import cpu_scratch
from actop.kernels.toolkit.cpu_vectors import Vectors
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.status import DONE
from actop.launch.job import Job, Task
from actop.launch.kernel import Course, Kernel, RowScheme

MOST_AT_ONCE = 8  # rows that take a pass together
_LONG_PASS = 60  # operations, from which fewer vectors are in flight


class _Shelf:
    """The values per row of the rows that are taken together, from one pass to the next."""

    def __init__(self, code: Code) -> None:
        self._code, self._arrays = code, Known()

    def _place(self, value: Value, turn: Int) -> ir.Value:
        return self._code.builder.gep(self._arrays[value], [I32(0), turn.ir])

    def put(self, turn: Int, known: Known) -> None:
        for value in [value for value in known if value not in self._arrays]:
            self._arrays[value] = self._code.reserve(ir.ArrayType(known[value].type, MOST_AT_ONCE))
            self._code.builder.store(known[value], self._place(value, turn))

    def take(self, turn: Int) -> Known:
        return {value: self._code.builder.load(self._place(value, turn)) for value in self._arrays}


class Passes(ABC):
    """A position is a column of a row. One vector is `self.step` positions."""

    step: int
    row_math: Arithmetic  # for values per row

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        self.code, self.builder, self.kernel, self.scheme = code, code.builder, kernel, scheme
        self.job = Job(code, kernel, lambda index: code.word(code.arguments[0], index))
        self.lanes = processor().vector_bytes * 8 // kernel.precision.bits
        self.usual, self.alarm, self.general = kernel.courses()
        self.stages = self.usual.stages
        self.math = Arithmetic(code, kernel.precision, self.lanes)
        self.inputs = [i for i in kernel.program.used_inputs() if i not in scheme.per_row]
        self.outputs = [i for i in kernel.outputs if i not in scheme.per_row]
        self.kept: set[object] = set()
        self.turn = code.integer(0)  # which of the rows that are taken together
        self.buffers: dict[object, Int] = {}  # a row of vectors each, for nodes and for outputs

    def emit(self) -> None:
        code, (_, first, last) = self.code, self.code.arguments
        self.kept = set(self._kept())
        kept, positions = self._buffered(), self._length().ceil_div(self.lanes) * self.lanes
        # The extra line keeps the buffers out of each other's sets in the cache.
        self.buffer_bytes = positions * (processor().vector_bytes // self.step) + CACHE_LINE
        size = self.buffer_bytes * self._most_at_once()
        if kept:
            memory = cpu_scratch.take(code, size * len(kept))
            self.buffers |= {key: memory + size * place for place, key in enumerate(kept)}
        with code.range(first, last) as index:
            self.is_last_task = index + 1 == last
            self._task(Task(self.job, index))
        code.give(DONE)

    def _passes(self, loaded: set[Value]) -> None:
        """`loaded` are the inputs that already lie in their buffers."""
        ready, shelf = set(loaded), _Shelf(self.code)
        stages = list(self.stages)
        with self._each_row():
            shelf.put(self.turn, self._per_row(stages[0], Known()))
        for stage, following in pairwise(stages):
            with self._each_row():
                known = self._take(self.usual, stage, shelf.take(self.turn), ready)
                shelf.put(self.turn, self._per_row(following, known))
            ready.update([v for v in self.stages.per_element(stage.roots, ready) if v in self.kept])
        with self._each_row():
            known = shelf.take(self.turn)
            with self._unless_alarmed(known, loaded):
                self._take(self.usual, stages[-1], known, ready)

    @contextmanager
    def _unless_alarmed(self, known: Known, loaded: set[Value]) -> Iterator[None]:
        """Around the last pass. An unusual row starts again instead, with those in other lanes."""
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
        """Loops over the rows that are taken together, setting `turn`."""
        yield

    def _most_at_once(self) -> IntLike:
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

        def step(positions: list[Int], mask: Vectors | None) -> None:
            tracks = [dict(constants) for _ in positions]
            for value, (position, known) in product(nodes, zip(positions, tracks, strict=True)):
                if value in ready:
                    known[value] = self._recall(value, position, mask)
                    continue
                if value.op == "input":
                    known[value] = self._load(value.payload, position, mask)
                self.math.evaluate([value], known)
                if value in self.kept:
                    self._keep(value, position, mask, known[value])
            for total, each in running.items():
                term = total.term if total.counted is None else total.counted
                each.add([known[term] for known in tracks], mask and mask.mask)
            for index in () if stage.reductions else self.outputs:
                for position, known in zip(positions, tracks, strict=True):
                    self._store(index, position, mask, known[course.outputs[index]])

        group = 1 if len(nodes) > 4 * _LONG_PASS else 2 if len(nodes) > _LONG_PASS else 4
        # Short code suits a rare row, unless others share its lanes: their bits must not change.
        is_alone = course is self.general and not self.scheme.lanes_cross_rows
        self._sweep(stage, step, 1 if is_alone else group)

    def _sweep(
        self, stage: Stage, step: Callable[[list[Int], Vectors | None], None], group: int
    ) -> None:
        """Groups of vectors wherever they fit, and then one at a time."""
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
        offset = self.turn * self.buffer_bytes + position * (processor().vector_bytes // self.step)
        return self.code.pointer(self.buffers[key], self.math.type, offset)

    def _buffered(self) -> list[object]:
        return self._kept()

    def _keep(self, value: Value, position: Int, mask: Vectors | None, vector: ir.Value) -> None:
        self.builder.store(vector, self._slot(value, position))

    def _recall(self, value: Value, position: Int, mask: Vectors | None) -> ir.Value:
        return self.builder.load(self._slot(value, position))

    def _widened(self, value: ir.Value) -> ir.Value:
        """A value per row, as a vector."""
        return value

    def _mask(self, position: Int) -> Vectors | None:
        return None

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _kept(self) -> list[object]:
        """The nodes, and the places of the outputs, that get a buffer."""

    @abstractmethod
    def _length(self) -> Int: ...

    @abstractmethod
    def _task(self, task: Task) -> None: ...

    @abstractmethod
    def _leaf(self, value: Value) -> ir.Value:
        """A parameter, or an input that is the same along a row."""

    @abstractmethod
    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value: ...

    @abstractmethod
    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None: ...

    @abstractmethod
    def _store_per_row(self, index: int, value: ir.Value) -> None: ...
