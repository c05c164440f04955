"""The CPU kernel for a program with reductions: each row goes through all its passes while cached.

The lanes of a vector run along a long contiguous row. Otherwise they run across neighbouring rows,
and a value per row is a vector too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Arithmetic, Known
from actop.codegen.builder import F64, I32, VOID, Code, Int, IntLike, Variable
from actop.functor.expression import Value, input_at
from actop.functor.stages import Stage, Total
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.vectors import Vectors, load_scalar, store_scalar
from actop.launch.job import Field, Job, Task
from actop.launch.kernel import Access, Kernel, RowScheme

_LONG_PASS = 60  # operations, from which fewer vectors are in flight


def lanes_of(kernel: Kernel) -> int:
    return processor().vector_bytes * 8 // kernel.precision.bits


def emit(code: Code, kernel: Kernel) -> None:
    assert kernel.scheme
    (_Across if kernel.scheme.lanes_cross_rows else _Along)(code, kernel, kernel.scheme).emit()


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
        self.buffers: dict[object, Int] = {}  # a row of vectors each, for nodes and for outputs

    def emit(self) -> None:
        code, (_, first, last) = self.code, self.code.arguments
        kept, size = self._kept(), self._length().ceil_div(self.lanes) * self.lanes
        size = (size * (processor().vector_bytes // self.step) + CACHE_LINE) & -CACHE_LINE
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
        known, ready = Known(), set(loaded)
        for stage in self.stages:
            for value in stage.per_row:
                if value.op in ("input", "parameter"):
                    known[value] = self._leaf(value)
            self.row_math.evaluate(stage.per_row, known)
            if not stage.roots:
                continue
            running = {total: self._running(total) for total in stage.totals}
            nodes = self.stages.per_element(stage.roots, ready)
            self._pass(
                stage, nodes, {v: self._widened(k) for v, k in known.items()}, ready, running
            )
            ready.update(value for value in nodes if value in self.buffers)
            whole = {total: self._whole(total, each.get()) for total, each in running.items()}
            for value in stage.reductions:
                count = self.job.parameters[-1]
                known[value] = totals.result(self.row_math, value, whole[Total.of(value)], count)
        for index, value in self.kernel.outputs.items():
            if index not in self.outputs:
                self._store_per_row(index, known[value])

    def _running(self, total: Total) -> Variable:
        kind = self.math.type if total.is_max else self.math.of(F64)
        return Variable(self.code, totals.nothing(kind, total.is_max))

    def _pass(
        self,
        stage: Stage,
        nodes: list[Value],
        constants: Known,
        ready: set[Value],
        running: dict[Total, Variable],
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
            for total, variable in running.items():
                self._add(total, variable, [known[total.term] for known in tracks], mask)
            for index, value in self.outputs.items() if not stage.reductions else ():
                for position, known in zip(positions, tracks, strict=True):
                    self._store(index, position, mask, known[value])

        self._sweep(
            stage, step, 1 if len(nodes) > 4 * _LONG_PASS else 2 if len(nodes) > _LONG_PASS else 4
        )

    def _add(
        self, total: Total, running: Variable, terms: list[ir.Value], mask: Vectors | None
    ) -> None:
        if mask is not None:
            nothing = totals.nothing(self.math.type, total.is_max)
            terms = [self.builder.select(mask.mask, term, nothing) for term in terms]
        if not total.is_max and not self.stages.is_exact(total):
            terms = [totals.in_pairs(self.builder, False, terms)]
        if not total.is_max:
            terms = [self.math.convert(term, self.math.of(F64)) for term in terms]
        term = totals.in_pairs(self.builder, total.is_max, terms)
        running.set(totals.combine(self.builder, total.is_max, running.get(), term))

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
        offset = position * (processor().vector_bytes // self.step)
        return self.code.pointer(self.buffers[key], self.math.type, offset)

    def _widened(self, value: ir.Value) -> ir.Value:
        return value

    def _whole(self, total: Total, running: ir.Value) -> ir.Value:
        return running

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
        with task.rows() as self.row:
            self._passes(set())

    def _leaf(self, value: Value) -> ir.Value:
        return self.job.leaf(
            self.row_math, value, self.row.addresses, partial(load_scalar, self.row_math)
        )

    def _widened(self, value: ir.Value) -> ir.Value:
        return self.math.spread(value)

    def _whole(self, total: Total, running: ir.Value) -> ir.Value:
        return totals.across(self.builder, total.is_max, running)

    def _mask(self, position: Int) -> Vectors:
        return Vectors(self.job, self.lanes, position, self._length())

    def _prefetch(self, stage: Stage, position: Int, vectors: int) -> None:
        """The busiest pass touches no new memory, so it fetches for those that do little else."""
        for index in (*self.inputs, *self.outputs) if stage is self.busiest else ():
            operand = self.kernel.operands[index]
            if operand.access is Access.CONTIGUOUS:
                row = (
                    self.row.addresses
                    if index in self.outputs and stage.reductions
                    else self.row.following
                )
                for line in range(0, vectors * self.lanes * operand.itemsize, CACHE_LINE):
                    self.code.prefetch(row[index] + position * operand.itemsize + line)

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        return (mask or Vectors(self.job, self.lanes, position)).load(
            index, self.row.addresses[index]
        )

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        (mask or Vectors(self.job, self.lanes, position)).store(
            index, self.row.addresses[index], value
        )

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        store_scalar(self.row_math, self.kernel.operands[index], self.row.addresses[index], value)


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
