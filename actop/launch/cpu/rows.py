"""The CPU kernel for a program with reductions: each row goes through all its passes while cached.

The lanes of a vector run along a long contiguous row. Otherwise they run across neighbouring rows,
and a value per row is a vector too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Arithmetic, Known
from actop.codegen.builder import I32, VOID, Code, Int, IntLike
from actop.functor.expression import Value, input_at
from actop.functor.stages import Stage, Total
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.running import Running, RunningMax, RunningSum
from actop.launch.cpu.vectors import Vectors, load_scalar, store_scalar
from actop.launch.job import Field, Job, Task
from actop.launch.kernel import Access, Kernel, RowScheme

_AT_ONCE, _MOST_AT_ONCE = 2048, 8  # elements and rows that take a pass together
_AHEAD = 4096  # bytes to prefetch, where short rows lie end to end
_LONG_PASS = 60  # operations, from which fewer vectors are in flight


def lanes_of(kernel: Kernel) -> int:
    return processor().vector_bytes * 8 // kernel.precision.bits


def emit(code: Code, kernel: Kernel) -> None:
    assert kernel.scheme
    (_Across if kernel.scheme.lanes_cross_rows else _Along)(code, kernel, kernel.scheme).emit()


class _Shelf:
    """The values per row of the rows that are taken together, from one pass to the next."""

    def __init__(self, code: Code) -> None:
        self._code, self._arrays = code, Known()

    def _place(self, value: Value, turn: Int) -> ir.Value:
        return self._code.builder.gep(self._arrays[value], [I32(0), turn.ir])

    def put(self, turn: Int, known: Known) -> None:
        for value in [value for value in known if value not in self._arrays]:
            self._arrays[value] = self._code.reserve(ir.ArrayType(known[value].type, _MOST_AT_ONCE))
            self._code.builder.store(known[value], self._place(value, turn))

    def take(self, turn: Int) -> Known:
        return {value: self._code.builder.load(self._place(value, turn)) for value in self._arrays}


class _Rows(ABC):
    """A position is a column of a row. One vector is `self.step` positions."""

    step: int
    row_math: Arithmetic  # for values per row

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        self.code, self.builder, self.kernel, self.scheme = code, code.builder, kernel, scheme
        self.job = Job(code, kernel, lambda index: code.word(code.arguments[0], index))
        self.lanes, self.stages = lanes_of(kernel), kernel.stages()
        self.math = Arithmetic(code, kernel.precision, self.lanes)
        self.inputs = [i for i in kernel.program.used_inputs() if i not in scheme.per_row]
        self.outputs = {i: value for i, value in kernel.outputs.items() if i not in scheme.per_row}
        self.turn = code.integer(0)  # which of the rows that are taken together
        self.buffers: dict[object, Int] = {}  # a row of vectors each, for nodes and for outputs

    def emit(self) -> None:
        code, (_, first, last) = self.code, self.code.arguments
        kept, positions = self._kept(), self._length().ceil_div(self.lanes) * self.lanes
        # The extra line keeps the buffers out of each other's sets in the cache.
        self.buffer_bytes = positions * (processor().vector_bytes // self.step) + CACHE_LINE
        size = self.buffer_bytes * self._most_at_once()
        memory = code.call_word("malloc", size * len(kept) + CACHE_LINE) if kept else None
        for place, key in enumerate(kept):
            assert memory is not None
            self.buffers[key] = ((memory + CACHE_LINE) & -CACHE_LINE) + size * place
        with code.range(first, last) as index:
            self._task(Task(self.job, index))
        if memory is not None:
            code.call("free", VOID, memory)
        self.builder.ret_void()

    def _passes(self, loaded: set[Value]) -> None:
        """`loaded` are the inputs that already lie in their buffers."""
        ready, shelf = set(loaded), _Shelf(self.code)
        stages = list(self.stages)
        with self._each_row():
            shelf.put(self.turn, self._per_row(stages[0], Known()))
        for stage, following in zip(stages, [*stages[1:], None], strict=True):
            nodes = self.stages.per_element(stage.roots, ready)
            with self._each_row():
                known = shelf.take(self.turn)
                running = {total: self._running(total) for total in stage.totals}
                if stage.roots:
                    constants = {value: self._widened(each) for value, each in known.items()}
                    self._pass(stage, nodes, constants, ready, running)
                whole = {total: each.result(self.row_math) for total, each in running.items()}
                for value in stage.reductions:
                    total, count = whole[Total.of(value)], self.job.parameters[-2:]
                    known[value] = totals.result(self.row_math, value, total, *count)
                if following:
                    shelf.put(self.turn, self._per_row(following, known))
                for index, value in self.kernel.outputs.items():
                    if index not in self.outputs and not following:
                        self._store_per_row(index, known[value])
            ready.update(value for value in nodes if value in self.buffers)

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

    def _running(self, total: Total) -> Running:
        if total.is_max:
            return RunningMax(self.math)
        return RunningSum(self.math, is_exact=self.stages.is_exact(total))

    def _pass(
        self,
        stage: Stage,
        nodes: list[Value],
        constants: Known,
        ready: set[Value],
        running: dict[Total, Running],
    ) -> None:
        def step(positions: list[Int], mask: Vectors | None) -> None:
            tracks = [dict(constants) for _ in positions]
            for value, (position, known) in product(nodes, zip(positions, tracks, strict=True)):
                if value in ready:
                    known[value] = self.builder.load(self._slot(value, position))
                    continue
                if value.op == "input":
                    known[value] = self._load(value.payload, position, mask)
                self.math.evaluate([value], known)
                if value in self.buffers:
                    self.builder.store(known[value], self._slot(value, position))
            for total, each in running.items():
                each.add([known[total.term] for known in tracks], mask and mask.mask)
            for index, value in self.outputs.items() if not stage.reductions else ():
                for position, known in zip(positions, tracks, strict=True):
                    self._store(index, position, mask, known[value])

        self._sweep(
            stage,
            step,
            1 if len(nodes) > 4 * _LONG_PASS else 2 if len(nodes) > _LONG_PASS else 4,
        )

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

    def _widened(self, value: ir.Value) -> ir.Value:
        return value

    def _mask(self, position: Int) -> Vectors | None:
        return None

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _kept(self) -> list[object]: ...

    @abstractmethod
    def _length(self) -> Int: ...

    @abstractmethod
    def _task(self, task: Task) -> None: ...

    @abstractmethod
    def _leaf(self, value: Value) -> ir.Value: ...

    @abstractmethod
    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value: ...

    @abstractmethod
    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None: ...

    @abstractmethod
    def _store_per_row(self, index: int, value: ir.Value) -> None: ...


class _Along(_Rows):
    """The job's columns are the row."""

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.step, self.row_math = self.lanes, Arithmetic(code, kernel.precision)
        self.busiest = max(self.stages, key=lambda stage: self.stages.new_work(stage))

    def _kept(self) -> list[object]:
        strided = (i for i in self.inputs if self.kernel.operands[i].access is Access.STRIDED)
        return [*self.stages.worth_keeping({input_at(i) for i in strided})]

    def _length(self) -> Int:
        return self.job[Field.COLUMNS]

    def _task(self, task: Task) -> None:
        """A few short rows take each pass in turn, so that none waits for its totals."""
        code, (first, last) = self.code, task.row_range()
        self.starts = [code.stack(_MOST_AT_ONCE) for _ in task.addresses]
        with code.range(first, last, self._most_at_once()) as row:
            self.count = (last - row).min(self._most_at_once())
            with code.range(0, self.count) as turn:
                addresses = self.job.advance(task.addresses, self.job.summed, row + turn)
                for starts, address in zip(self.starts, addresses, strict=True):
                    code.set_word(starts, turn, address)
            self._passes(set())

    def _most_at_once(self) -> Int:
        return (self.code.integer(_AT_ONCE) // self._length()).min(_MOST_AT_ONCE).max(1)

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
        """The busiest pass touches no new memory, so it fetches for those that do little else."""
        for index in (*self.inputs, *self.outputs) if stage is self.busiest else ():
            operand = self.kernel.operands[index]
            if operand.access is Access.CONTIGUOUS:
                is_next = index in self.inputs or not stage.reductions
                ahead = self.job.summed[0][1 + index] * self.count if is_next else 0
                start = self.addresses[index] + ahead + position * operand.itemsize
                for line in range(0, vectors * self.lanes * operand.itemsize, CACHE_LINE):
                    self.code.prefetch(start + line)

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        return (mask or Vectors(self.job, self.lanes, position)).load(index, self.addresses[index])

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        (mask or Vectors(self.job, self.lanes, position)).store(index, self.addresses[index], value)

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        store_scalar(self.row_math, self.kernel.operands[index], self.addresses[index], value)


class _Across(_Rows):
    """The job's columns are neighbouring rows, and its one summed axis runs along them.

    Inputs are first copied to buffers: their lines lie far apart, often in one set of the cache.
    An operand that is contiguous along the row is transposed on its way, a square at a time.
    """

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.step, self.row_math = 1, self.math
        self.copied = [i for i in self.inputs if kernel.operands[i].access is not Access.CONSTANT]
        operands = tuple(each._replace(access=Access.CONTIGUOUS) for each in kernel.operands)
        self.lengthwise = self.job.for_kernel(replace(kernel, operands=operands))

    def _kept(self) -> list[object]:
        copies = {input_at(i): None for i in self.copied}
        turned = [index for index in self.outputs if index in self.scheme.transposed]
        return [*(copies | dict.fromkeys(self.stages.worth_keeping())), *turned]

    def _length(self) -> Int:
        return self.job.summed[0][0]

    def _address(self, index: int, position: IntLike) -> Int:
        return self.addresses[index] + self.job.summed[0][1 + index] * position

    def _task(self, task: Task) -> None:
        self.addresses, (begin, self.end) = task.addresses, task.columns()
        with self.code.range(begin, self.end, self.lanes) as first:
            self.vectors = Vectors(self.job, self.lanes, first, self.end)
            for index in self.copied:
                (self._turn_in if index in self.scheme.transposed else self._copy_in)(index)
            self._passes({input_at(index) for index in self.copied})
            for index in self.outputs:
                if index in self.scheme.transposed:
                    self._turn_out(index)

    def _copy_in(self, index: int) -> None:
        with self.code.range(0, self._length()) as position:
            self._prefetch_later_rows(index, position)
            value = self.vectors.load(index, self._address(index, position))
            self.builder.store(value, self._slot(input_at(index), position))

    def _prefetch_later_rows(self, index: int, position: Int) -> None:
        later = (self.vectors.column + 2 * self.lanes) * self.job.stride(index)
        self.code.prefetch(self._address(index, position) + later)

    def _row(self, index: int, lane: int) -> Int:
        """The start of a lane's row, or of the last if there are fewer."""
        row = (self.vectors.column + lane).min(self.end - 1)
        return self.addresses[index] + row * self.job.stride(index)

    def _turn_in(self, index: int) -> None:
        with self.code.range(0, self._length(), self.lanes) as position:
            square = Vectors(self.lengthwise, self.lanes, position, self._length())
            for lane in range(self.lanes):
                self.code.prefetch(
                    self._row(index, lane) + position * square.job.stride(index) + _AHEAD
                )
            rows = [square.load(index, self._row(index, lane)) for lane in range(self.lanes)]
            for offset, vector in enumerate(self._transposed(rows)):
                self.builder.store(vector, self._slot(input_at(index), position + offset))

    def _turn_out(self, index: int) -> None:
        with self.code.range(0, self._length(), self.lanes) as position:
            square = Vectors(self.lengthwise, self.lanes, position, self._length())
            columns = [
                self.builder.load(self._slot(index, position + k)) for k in range(self.lanes)
            ]
            for lane, vector in enumerate(self._transposed(columns)):
                with self.code.when(self.vectors.column + lane < self.end, likely=True):
                    self.code.prefetch(
                        self._row(index, lane) + position * square.job.stride(index) + _AHEAD
                    )
                    square.store(index, self._row(index, lane), vector)

    def _transposed(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """Each round swaps the off-diagonal blocks of squares half as large as the last."""
        size = self.lanes
        while size := size // 2:
            for low in (lane for lane in range(self.lanes) if not lane & size):
                picks = [k - size + self.lanes if k & size else k for k in range(self.lanes)]
                masks = (self.math.of(I32)([k + shift for k in picks]) for shift in (0, size))
                pair = vectors[low], vectors[low + size]
                vectors[low], vectors[low + size] = (
                    self.builder.shuffle_vector(*pair, m) for m in masks
                )
        return vectors

    def _leaf(self, value: Value) -> ir.Value:
        if (
            value.op == "input"
            and self.kernel.operands[value.payload].access is not Access.CONSTANT
        ):
            return self.vectors.load(value.payload, self.addresses[value.payload])
        scalar = Arithmetic(self.code, self.kernel.precision)
        return self.math.spread(
            self.job.leaf(scalar, value, self.addresses, partial(load_scalar, scalar))
        )

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        """Only an input that all rows share has no copy."""
        scalar, dtype = (
            Arithmetic(self.code, self.kernel.precision),
            self.kernel.operands[index].dtype,
        )
        return self.math.spread(load_scalar(scalar, self._address(index, position), dtype))

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        if index in self.scheme.transposed:
            self.builder.store(value, self._slot(index, position))
        else:
            self._prefetch_later_rows(index, position)
            self.vectors.store(index, self._address(index, position), value)

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        self.vectors.store(index, self.addresses[index], value)
