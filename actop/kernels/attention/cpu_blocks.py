"""What the CPU's forward and backward share: blocks of keys, strips of rows, and their scores.

The heads that share their keys form a *group*. A *row* is one query of one head, and a *strip* is
the rows of some neighbouring queries, for all the heads of a group. The scores of a strip and a
*block* of keys lie in scratch, with lanes along the keys. The job's summed axes are the group's
heads, the queries, and any axes of the batch that a task goes through in turn.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, Int, IntLike, Variable
from actop.functor.expression import Value, input_at, walk
from actop.kernels.attention import cpu_products
from actop.kernels.attention.cpu_products import HIDDEN, Matrix
from actop.kernels.attention.work import Sizes, exponential
from actop.kernels.toolkit import cpu_copy, words
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import Vectors
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import moved
from actop.launch.kernel import Access

Q = 0
UNROLLED = 4  # vectors of scores in flight


class Scheme(NamedTuple):
    inputs: int  # of the score's program, which `k` and `v` follow
    hiding: float | None  # as in `Problem`
    may_hide: bool


class Blocking(NamedTuple):
    """The words that follow the job, before each kernel's own."""

    sizes: Sizes
    unit: Any  # as the bits of a float64
    block: Any  # keys
    strip: Any  # queries


class Reading(NamedTuple):
    """How `k` or `v` becomes the right factor of a product."""

    copy: Any  # the subroutine that packs a block, or zero if it is read where it lies
    multiply: Any
    stride: Any  # between the elements of a head


class Row(NamedTuple):
    number: Int  # counted from the first of its strip
    addresses: list[Int]  # of each operand, at key zero
    first: Int  # the range of the keys that it sees
    last: Int


class Span(NamedTuple):
    """The keys of a block that a strip sees. `first` starts a vector of the block's scores."""

    origin: Int  # the block's first key
    first: Int
    last: Int

    @property
    def offset(self) -> Int:
        return self.first - self.origin

    @property
    def length(self) -> Int:
        return self.last - self.first


class Factor:
    """The current block of `k` or `v`, as a matrix with a row for each key."""

    def __init__(self, thread: "BlockThread", operand: int, head: Int, *, of_scores: bool) -> None:
        """With `of_scores`, its products sum over the head. Otherwise they sum over the keys."""
        self.thread, self.operand, self.head, self.of_scores = thread, operand, head, of_scores
        self.reading = words.read(Reading, thread.words)
        self.is_packed = self.reading.copy != 0
        lines, self.pitch = (
            (head, thread.pitch) if of_scores else (thread.block, thread.padded(head))
        )
        self.nbytes = thread.code.choose(self.is_packed, lines * self.pitch, 0)
        self.scratch: Int

    def _source(self, addresses: list[Int], origin: Int) -> Matrix:
        stride = self.thread.job.stride(self.operand)
        return Matrix(addresses[self.operand], stride, self.reading.stride).at(origin)

    def _packed(self) -> Matrix:
        lines = Matrix(self.scratch, self.pitch, self.thread.code.integer(self.thread.size))
        return lines.transposed() if self.of_scores else lines

    def pack(self, addresses: list[Int], origin: Int, count: Int) -> None:
        source, target = self._source(addresses, origin), self._packed()
        strides = ((0, 0, each.down, each.across) for each in (source, target))
        call = cpu_copy.Call(source.address, target.address, (1, 1, count, self.head), *strides)
        with self.thread.code.when(self.is_packed):
            words.call(self.thread.code, self.reading.copy, call)

    def multiply(self, addresses: list[Int], span: Span, a: Matrix, c: Matrix, rows: Int) -> None:
        """Multiplies rows by these keys, to give scores, or their weights by them, to add to C."""
        thread, choices = self.thread, (self._packed(), self._source(addresses, span.origin))
        chosen = (thread.code.choose(self.is_packed, *each) for each in zip(*choices, strict=True))
        b = Matrix(*chosen).at(span.offset)
        call = cpu_products.Call(a, b, c, rows, self.head, span.length)
        if self.of_scores:  # whole vectors are quicker, and the extra scores are never used
            whole = (span.length + (thread.lanes - 1)) & -thread.lanes
            columns = whole.min(thread.sizes.keys - span.first)
            call = cpu_products.Call(a, b.transposed(), c, rows, columns, self.head)
        words.call(thread.code, self.reading.multiply, call)


class BlockThread(CpuThread[Scheme]):
    reads_subnormals = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sizes, unit, block, self.strip = words.read(Blocking, self.words)
        self.k, self.v = self.scheme.inputs, self.scheme.inputs + 1
        self.block, self.group = block.min(self.sizes.keys), self.job.summed[0][0]
        self.pitch = self.padded(self.block)  # of a row of scores
        scale = self.builder.fmul(self.job.parameters[-1], self.builder.bitcast(unit.ir, F64))
        self.scale = self.math.spread(self.math.scalar.convert(scale))
        self.lengthwise = self.job.as_contiguous()
        self.score = self.kernel.program.outputs[0]

    def padded(self, count: Int) -> Int:
        """Gives the pitch of rows of so many elements. An odd count of lines uses all L1's sets."""
        return ((count * self.size).ceil_div(CACHE_LINE) | 1) * CACHE_LINE

    def carve(self, factors: Sequence[Factor], *shapes: tuple[Int, Int]) -> list[Matrix]:
        """Allocates the factors' scratch, and a matrix for each (rows, pitch)."""
        sizes = [*(rows * pitch for rows, pitch in shapes), *(each.nbytes for each in factors)]
        *offsets, total = itertools.accumulate(sizes, initial=self.code.integer(0))
        start, size = self.scratch(total), self.code.integer(self.size)
        for factor, offset in zip(factors, offsets[len(shapes) :], strict=True):
            factor.scratch = start + offset
        pairs = zip(offsets, shapes, strict=False)
        return [Matrix(start + offset, pitch, size) for offset, (_, pitch) in pairs]

    def constant(self, value: float) -> ir.Value:
        return self.math.constant(self.math.element, value)

    def load(self, row: Matrix, column: IntLike = 0) -> ir.Value:
        return self.code.load(row.address, self.math.type, column * self.size, align=1)

    def store(self, row: Matrix, column: IntLike, vector: ir.Value) -> None:
        self.code.store(row.address, vector, column * self.size, align=1)

    @contextmanager
    def each_row(self, addresses: list[Int], first: Int, last: Int) -> Iterator[Row]:
        """Loops over the rows of the queries in [first, last)."""
        (_, *to_head), (_, *to_query) = self.job.summed[:2]
        with self.code.range(first, last) as query, self.code.range(0, self.group) as head:
            own = moved(moved(addresses, to_query, query), to_head, head)
            yield Row((query - first) * self.group + head, own, *self.sizes.band(query, query + 1))

    def along_head(self, count: Int, visit: Callable[[Vectors], None]) -> None:
        """Visits the vectors of a row of `q`, `y` or the like, whose elements are contiguous."""
        whole = count & -self.lanes
        with self.code.range(0, whole, self.lanes) as column:
            visit(Vectors(self.lengthwise, column))
        with self.code.when(whole < count):
            visit(Vectors(self.lengthwise, whole, count))

    def pack_query(self, row: Row, target: Matrix) -> None:
        """Scales a query first, so that no product overflows where its score would not."""

        def copy(part: Vectors) -> None:
            scaled = self.builder.fmul(part.load(Q, row.addresses[Q]), self.scale)
            self.store(target, part.column, scaled)

        self.along_head(self.sizes.head, copy)

    def span(self, addresses: list[Int], first: Int, last: Int, origin: Int, keys: Any) -> Span:
        """Finds which of a block's `keys`, a range, are seen by the queries in [first, last)."""
        low, high = self.sizes.band(first, last)
        whole = Span(origin, low.max(keys[0]) & -self.lanes, high.min(keys[1]))
        mask = self.scheme.inputs - 1
        if self.scheme.hiding is None or self.kernel.operands[mask].access is Access.CONSTANT:
            return whole
        return self._unmasked(addresses, first, last, whole)

    def _unmasked(self, addresses: list[Int], first: Int, last: Int, whole: Span) -> Span:
        """Narrows a span to what the mask shows. Each row is read only outside what others show."""
        code, mask = self.code, self.scheme.inputs - 1
        low, high = code.variable(whole.last), code.variable(whole.first)
        (_, *to_head), (_, *to_query) = self.job.summed[:2]
        is_shared = (to_head[mask] == 0) & (to_query[mask] == 0)

        def is_shown(row: Row, column: Int) -> Int:
            part = Vectors(self.job, column, whole.last)
            values, hiding = part.load(mask, row.addresses[mask]), self.scheme.hiding
            shown = self.builder.fcmp_unordered("!=", values, self.constant(hiding or 0.0))
            return self.math.any(self.builder.and_(shown, part.mask))

        def is_open() -> Int:
            return (low.value > whole.first) | (high.value < whole.last)

        end = code.choose(is_shared, first + 1, last)
        with self.each_row(addresses, first, end) as row, code.when(is_open()):
            column = code.variable(whole.first)
            with code.loop_while(lambda: column.value < low.value):
                low.value = code.choose(is_shown(row, column.value), column.value, low.value)
                column.value += self.lanes
            column.value = (whole.last - 1) & -self.lanes
            with code.loop_while(lambda: column.value >= high.value.max(low.value)):
                shown = is_shown(row, column.value)
                high.value = code.choose(shown, column.value + self.lanes, high.value)
                column.value -= self.lanes
        return Span(whole.origin, low.value, high.value.min(whole.last))

    def pack_once(
        self, is_packed: Variable, factors: Sequence[Factor], addresses: list[Int], origin: Int
    ) -> None:
        """Packs a block when a strip first needs it, so that a hidden block costs nothing."""
        with self.code.when(is_packed.value == 0):
            is_packed.value += 1
            for factor in factors:
                factor.pack(addresses, origin, self.block.min(self.sizes.keys - origin))

    def sweep(self, row: Row, span: Span, visit: Callable[[list[Vectors]], None]) -> None:
        """Visits a row's vectors in a span: several at a time, or one that is masked to the row."""
        code, wide = self.code, UNROLLED * self.lanes
        column, last = code.variable(span.first), row.last.min(span.last)
        with code.loop_while(lambda: column.value < span.last):
            with code.loop_while(
                lambda: (column.value >= row.first) & (column.value + wide <= last)
            ):
                visit([Vectors(self.job, column.value + at) for at in range(0, wide, self.lanes)])
                column.value += wide
            with code.when(column.value < span.last):
                visit([Vectors(self.job, column.value, last, row.first)])
                column.value += self.lanes

    def row_constants(self, row: Row) -> Known:
        constants = self.job.row_constants(self.math.scalar, row.addresses)
        return {value: self.math.spread(scalar) for value, scalar in constants.items()}

    def scored(
        self, row: Row, constants: Known, parts: list[Vectors], products: list[ir.Value]
    ) -> tuple[list[ir.Value], list[Known]]:
        """Gives the scores of some scaled products, -inf outside the row, and all their nodes."""
        inputs = [v for v in self.kernel.program.nodes() if v.op == "input" and v not in constants]
        further = [value for value in inputs if Q < value.payload < self.scheme.inputs]
        knowns = [
            {v: part.load(v.payload, row.addresses[v.payload]) for v in further}
            | {**constants, input_at(Q): product}
            for part, product in zip(parts, products, strict=True)
        ]
        self.evaluate([self.score], knowns)
        scores = [known[self.score] for known in knowns]
        if (mask := parts[0].mask) is not None:
            scores = [self.builder.select(mask, scores[0], self.constant(-math.inf))]
        return scores, knowns

    def exponentials(self, scores: list[ir.Value], top: ir.Value) -> list[ir.Value]:
        result = exponential(self.kernel.precision)
        knowns: list[Known] = [{input_at(0): score, input_at(1): top} for score in scores]
        self.evaluate([result], knowns)
        return [known[result] for known in knowns]

    def evaluate(self, roots: Sequence[Value], knowns: list[Known]) -> None:
        """Computes several vectors in lockstep, since one alone would wait for its own results."""
        nodes = [value for value in walk(roots) if value not in knowns[0]]
        self.math.interleave(nodes, knowns, in_lockstep=processor().gains_by_lockstep)

    def unless_hidden(self, score: ir.Value, weight: ir.Value) -> ir.Value:
        is_hidden = self.builder.fcmp_ordered("==", score, self.constant(-math.inf))
        return self.builder.select(is_hidden, self.constant(HIDDEN), weight)
