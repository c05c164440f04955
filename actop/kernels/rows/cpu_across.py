"""The CPU's row kernel for a first axis and for short rows, whose lanes run across rows."""

from collections.abc import Callable

from llvmlite import ir

from actop.codegen.builder import Code, Int, IntLike
from actop.functor.expression import Value, input_at
from actop.kernels.rows.cpu_passes import Passes
from actop.kernels.toolkit.cpu_vectors import Vectors
from actop.launch.job import Task
from actop.launch.kernel import Access, Kernel, RowScheme

_AHEAD = 4096  # bytes to prefetch, where short rows lie end to end


class AcrossRows(Passes):
    """Passes in which the job's columns are neighbouring rows, and its summed axis is a row.

    Inputs are first copied to buffers: their lines lie far apart, often in one set of the cache.
    An operand that is contiguous along the row is transposed on its way, a square at a time.
    """

    def __init__(self, code: Code, kernel: Kernel, scheme: RowScheme) -> None:
        super().__init__(code, kernel, scheme)
        self.step, self.row_math = 1, self.math
        self.copied = [i for i in self.inputs if kernel.operands[i].access is not Access.CONSTANT]
        self.lengthwise = self.job.as_contiguous()

    def _kept(self) -> list[object]:
        copies = {input_at(i): None for i in self.copied}
        transposed = [index for index in self.outputs if index in self.scheme.transposed]
        return [*(copies | dict.fromkeys(self.stages.worth_keeping())), *transposed]

    def _length(self) -> Int:
        return self.job.summed[0][0]

    def _address(self, index: int, position: IntLike) -> Int:
        return self.addresses[index] + self.job.summed[0][1 + index] * position

    def _task(self, task: Task) -> None:
        self.addresses, (begin, self.end) = task.addresses, task.columns()
        with self.code.range(begin, self.end, self.lanes) as first:
            self.vectors = Vectors(self.job, first, self.end)
            for index in self.copied:
                copy = self._transpose_in if index in self.scheme.transposed else self._copy_in
                copy(index)
            self._passes({input_at(index) for index in self.copied})
            for index in self.outputs:
                if index in self.scheme.transposed:
                    self._transpose_out(index)

    def _copy_in(self, index: int) -> None:
        with self.code.range(0, self._length()) as position:
            self._prefetch_later_rows(index, position)
            value = self.vectors.load(index, self._address(index, position))
            self.builder.store(value, self._slot(input_at(index), position))

    def _prefetch_later_rows(self, index: int, position: Int) -> None:
        later = (self.vectors.column + 2 * self.lanes) * self.job.stride(index)
        self.code.prefetch(self._address(index, position) + later)

    def _row(self, index: int, lane: int) -> Int:
        """Gives the start of a lane's row. Spare lanes repeat the last row."""
        row = (self.vectors.column + lane).min(self.end - 1)
        return self.addresses[index] + row * self.job.stride(index)

    def _prefetch_row(self, index: int, lane: int, position: Int) -> None:
        start = self._row(index, lane)
        self.code.prefetch(start + position * self.lengthwise.stride(index) + _AHEAD)

    def _squares(self, move: Callable[[Int, Vectors], None], *, may_overlap: bool) -> None:
        """Loops over a row's squares. The last one overlaps if it can, since masks may be slow."""
        code, length = self.code, self._length()
        whole = code.choose(length >= self.lanes, length, 0) if may_overlap else code.integer(0)
        with code.range(0, whole, self.lanes) as position:
            first = position.min(length - self.lanes)
            move(first, Vectors(self.lengthwise, first))
        with code.range(whole, length, self.lanes) as position:
            move(position, Vectors(self.lengthwise, position, length))

    def _transpose_in(self, index: int) -> None:
        def move(position: Int, square: Vectors) -> None:
            for lane in range(self.lanes):
                self._prefetch_row(index, lane, position)
            rows = [square.load(index, self._row(index, lane)) for lane in range(self.lanes)]
            for offset, vector in enumerate(self.math.transposed(rows)):
                self.builder.store(vector, self._slot(input_at(index), position + offset))

        self._squares(move, may_overlap=True)

    def _transpose_out(self, index: int) -> None:
        def move(position: Int, square: Vectors) -> None:
            slots = (self._slot(index, position + k) for k in range(self.lanes))
            columns = list(map(self.builder.load, slots))
            for lane, vector in enumerate(self.math.transposed(columns)):
                with self.code.when(self.vectors.column + lane < self.end, likely=True):
                    self._prefetch_row(index, lane, position)
                    square.store(index, self._row(index, lane), vector)

        self._squares(move, may_overlap=not self.kernel.operands[index].accumulated)

    def _leaf(self, value: Value) -> ir.Value:
        is_input, operands = value.op == "input", self.kernel.operands
        if is_input and operands[value.payload].access is not Access.CONSTANT:
            return self.vectors.load(value.payload, self.addresses[value.payload])
        return self.math.spread(self.job.leaf(self.math.scalar, value, self.addresses))

    def _load(self, index: int, position: Int, mask: Vectors | None) -> ir.Value:
        """Broadcasts an element of an input that all rows share. Other inputs have a copy."""
        dtype = self.kernel.operands[index].dtype
        return self.math.spread(self.math.scalar.load(self._address(index, position), dtype))

    def _store(self, index: int, position: Int, mask: Vectors | None, value: ir.Value) -> None:
        if index in self.scheme.transposed:
            self.builder.store(value, self._slot(index, position))
        else:
            self._prefetch_later_rows(index, position)
            self.vectors.store(index, self._address(index, position), value)

    def _store_per_row(self, index: int, value: ir.Value) -> None:
        self.vectors.store(index, self.addresses[index], value)
