"""Attention on a GPU: blocks of queries go through the library's products and one fused pass.

A block is some queries of a box of the batch, with all the keys that they see. Its scores fill a
bounded scratch, which the next block uses again.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from actop.arrays.draft import Draft
from actop.arrays.library import HALVES
from actop.codegen.storage import NUMBER, POSITION
from actop.functor.axis import Along
from actop.functor.expression import Value, input_at, node, parameter_at, substitute, where
from actop.functor.functions import LARGEST, clip, exp, nonpositive
from actop.functor.program import Program
from actop.kernels.attention.work import Problem
from actop.launch.job import ceil_div, float_word
from actop.launch.layout import Layout
from actop.launch.plan import NOWHERE
from actop.launch.planner import Buffer, Loop
from actop.launch.reducing import plan_rows
from actop.ops.attention.score import Score
from actop.ops.product.matrices import leading_dimension, transposed
from actop.ops.product.steps import add_multiplication

_MOST_SCORES = 2**26  # in a block; one of fewer would wait for the host's launches
_LEAST_QUERIES = 256  # in a block, however narrow its band
_ENOUGH_QUERIES = 2048  # to repay the passes over a block's keys; the batch is cut first
_ALIGNED = 8  # keys: 16 bytes of halves, which tensor cores need
Box = Sequence[range]  # on each axis of the scores


class _Sum(NamedTuple):
    """Where the blocks' products go, and whether each is added to what is there."""

    buffer: Buffer
    adds: bool


class Blocks:
    """`inputs` are those of the score's program, with `q` first, and then `k` and `v`."""

    def __init__(
        self, draft: Draft, problem: Problem, score: Score, dtype: str, inputs: Sequence[Buffer]
    ) -> None:
        self.draft, self.planner, self.problem, self.score = draft, draft.planner, problem, score
        self.q, *self.further, self.k, self.v = inputs
        self.working = problem.precision.name
        self.factors = dtype if dtype in HALVES and self.working == "float32" else self.working
        # The weights of a long row would be subnormal in float16.
        self.lift = 2.0**14 if self.factors == "float16" else 1.0
        # The last axes of the batch that share their keys join the rows of each product.
        pairs = zip(self.k.layout.shape[-3::-1], self.v.layout.shape[-3::-1], strict=True)
        self.outer = len(problem.batch) - len(list(itertools.takewhile((1, 1).__eq__, pairs)))

    def add_forward(self, y: Buffer) -> None:
        if self._first_query() > 0:
            self.draft.add_zeros(y)
        program = _weights(self.score, self.problem.hiding, self.lift)
        for box in self._boxes():
            with self.planner.temporarily():
                products = self._scores(_rows(self.q, box), _keys(self.k, box), box)
                weights = self._reserve(self.factors, box)
                self._add_pass(program, box, [products], [weights])
                self._over_keys(weights, _keys(self.v, box), box, _Sum(y, adds=False), self.lift)

    def add_backward(
        self, dy: Buffer, targets: Sequence[Buffer | None], further: dict[int, Buffer]
    ) -> None:
        """Adds the steps to any of `dq`, `dk` and `dv`, and to further gradients, by place."""
        boxes, parts = list(self._boxes()), (_rows, _keys, _keys)
        pairs = zip(targets, parts, strict=True)
        sums = [target and self._sum(target, part, boxes) for target, part in pairs]
        of_further = {place: self._running(target) for place, target in further.items()}
        for box in boxes:
            with self.planner.temporarily():
                self._add_gradients(box, dy, sums, of_further)
        wanted = filter(None, [*targets, *further.values()])
        for own, target in zip(filter(None, [*sums, *of_further.values()]), wanted, strict=True):
            self.draft.add_copy(own.buffer, target)

    def _sum(self, target: Buffer, part: Callable[..., Buffer], boxes: Sequence[Box]) -> _Sum:
        """Gives a gradient itself if the blocks write each element once, or else a running sum."""
        written, head = [part(target, box) for box in boxes], target.layout.shape[-1]
        made = [
            self._for_keys(b, head) if part is _keys else self._for_rows(b, head) for b in boxes
        ]
        is_once = (
            made == [each.layout.shape for each in written]
            and len({each.offset for each in written}) == len(written)
            and sum(map(math.prod, made)) == target.layout.size
            and (part is _rows or len(boxes[0][-2]) == self.problem.sizes.queries)
        )
        return _Sum(target, adds=False) if is_once else self._running(target)

    def _running(self, target: Buffer) -> _Sum:
        self.draft.add_zeros(own := self.draft.stand_in(target, self.working))
        return _Sum(own, adds=True)

    def _add_gradients(
        self, box: Box, dy: Buffer, sums: Sequence[_Sum | None], further: dict[int, _Sum]
    ) -> None:
        q, k, dy = _rows(self.q, box), _keys(self.k, box), _rows(dy, box)
        products, of_weights = self._scores(q, k, box), self._scores(dy, _keys(self.v, box), box)
        outputs = [self._reserve(self.factors, box), self._reserve(self.factors, box)]
        outputs += [self._reserve(self.working, box)] if further else []
        program = _slopes(self.score, self.problem.hiding, self.lift).only(range(len(outputs)))
        self._add_pass(program, box, [products, of_weights], outputs)
        (weights, slopes, *of_scores), (dq, dk, dv) = outputs, sums
        if further:
            program = _further(self.score, self.problem.hiding, tuple(further))
            targets = [_part(each.buffer, box) for each in further.values()]
            loop = self._loop(program, box, [products, *of_scores], targets)
            self.planner.add(loop._replace(accumulate=True))
        if dq:
            self._over_keys(slopes, self._finite(k), box, dq)
        if dk:
            self._over_rows(slopes, self._finite(q), box, dk)
        if dv:
            self._over_rows(weights, dy, box, dv, self.lift)

    def _first_query(self) -> int:
        """The first that sees a key: with more queries than keys, the earliest may see none."""
        sizes = self.problem.sizes
        return int(max(sizes.queries - sizes.keys - sizes.ahead, 0))

    def _boxes(self) -> Iterator[Box]:
        sizes, batch = self.problem.sizes, self.problem.batch
        reach = min(sizes.behind + sizes.ahead, sizes.keys)
        # A block also computes the corners that its band hides, so it should be a small part.
        most = max(reach // 4, _LEAST_QUERIES) if self.problem.has_band else sizes.queries
        keys = min(sizes.keys, reach + most + 2 * _ALIGNED)
        room = max(_MOST_SCORES // max(keys, sizes.head, sizes.value_head), 1)  # for rows
        queries = min(most, room, max(room // math.prod(batch), _ENOUGH_QUERIES))
        room //= min(queries, sizes.queries)
        cuts: list[list[range]] = []
        for extent in reversed(batch):
            cuts.insert(0, _cut(0, extent, max(room, 1)))
            room //= extent
        for *box, rows in itertools.product(
            *cuts, _cut(self._first_query(), sizes.queries, queries)
        ):
            low, high = sizes.band(rows.start, rows.stop)
            high = min(ceil_div(high, _ALIGNED) * _ALIGNED, sizes.keys)
            yield [*box, rows, range(low // _ALIGNED * _ALIGNED, high)]

    def _reserve(self, dtype: str, box: Box) -> Buffer:
        return self.planner.reserve(Layout.dense(dtype, tuple(map(len, box))))

    def _of_rows(self, buffer: Buffer, box: Box) -> Buffer:
        """Views an array with a row for each of a block's queries as a batch of matrices."""
        return self._matrices(buffer, self._for_rows(box, buffer.layout.shape[-1]))

    def _of_keys(self, buffer: Buffer, box: Box) -> Buffer:
        return self._matrices(buffer, self._for_keys(box, buffer.layout.shape[-1]))

    def _for_rows(self, box: Box, head: int) -> tuple[int, ...]:
        return *map(len, box[:-1]), head

    def _for_keys(self, box: Box, head: int) -> tuple[int, ...]:
        folded = [1] * (len(self.problem.batch) - self.outer)
        return *map(len, box[: self.outer]), *folded, len(box[-1]), head

    def _matrices(self, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
        """Broadcasts a buffer and merges its axes into three, after a copy if BLAS needs one."""
        whole = buffer.viewed(shape, buffer.layout.strides_over(len(shape)))
        view = _merged(whole, self.outer) if whole.layout.dtype == self.factors else None
        view = view or _merged(self.draft.copied(whole, self.factors), self.outer)
        assert view
        return view

    def _scores(self, rows: Buffer, keys: Buffer, box: Box) -> Buffer:
        """Multiplies each of a block's rows by each of its keys."""
        products = self._reserve(self.working, box)
        self._multiply(self._of_rows(rows, box), transposed(self._of_keys(keys, box)), products)
        return products

    def _over_keys(self, a: Buffer, keys: Buffer, box: Box, to: _Sum, lift: float = 1) -> None:
        factors = self._of_rows(a, box), self._of_keys(keys, box)
        shape = self._for_rows(box, keys.layout.shape[-1])
        self._put(*factors, shape, to._replace(buffer=_rows(to.buffer, box)), lift)

    def _over_rows(self, a: Buffer, rows: Buffer, box: Box, to: _Sum, lift: float = 1) -> None:
        factors = transposed(self._of_rows(a, box)), self._of_rows(rows, box)
        shape = self._for_keys(box, rows.layout.shape[-1])
        self._put(*factors, shape, to._replace(buffer=_keys(to.buffer, box)), lift)

    def _put(self, a: Buffer, b: Buffer, shape: tuple[int, ...], to: _Sum, lift: float) -> None:
        """Takes a @ b / lift, which has this shape, to a sum: directly, if BLAS can do that."""
        dtype = to.buffer.layout.dtype
        is_fit = Layout.dense(dtype, shape).has_order_of(to.buffer.layout)
        if is_fit and dtype in (self.factors, self.working) and lift == 1 and not to.adds:
            self._multiply(a, b, to.buffer)
            return
        self._multiply(a, b, c := self.planner.reserve(Layout.dense(self.working, shape)))
        program = Program(1, self.draft.parameters, (input_at(0) * (1 / lift),))
        loop = self._lowered_loop(program, shape, [c], [to.buffer])
        self.planner.add(loop._replace(accumulate=to.adds))

    def _multiply(self, a: Buffer, b: Buffer, c: Buffer) -> None:
        dense = Layout.dense(c.layout.dtype, (*a.layout.shape[:2], b.layout.shape[2]))
        if not a.layout.size:
            self.draft.add_zeros(c)
        elif dense.size:
            add_multiplication(self.draft, [a, b, c._replace(layout=dense)], is_scaled=False)

    def _finite(self, buffer: Buffer) -> Buffer:
        """Zeroes the NaNs of `q` or `k`, which reach the pairs that see them through the scores."""
        if not self.problem.may_hide:
            return buffer
        x, copy = input_at(0), self.planner.reserve(Layout.dense(self.factors, buffer.layout.shape))
        program = Program(1, self.draft.parameters, (where(abs(x) < math.inf, x, 0),))
        self.planner.add(self._lowered_loop(program, buffer.layout.shape, [buffer], [copy]))
        return copy

    def _add_pass(
        self, program: Program, box: Box, inputs: list[Buffer], outputs: list[Buffer]
    ) -> None:
        plan_rows(
            self.planner, self._loop(program, box, inputs, outputs), Along((-1,)), in_place=False
        )

    def _loop(
        self, program: Program, box: Box, inputs: list[Buffer], outputs: list[Buffer]
    ) -> Loop:
        """Makes a loop over a block's scores, with the inputs that `_scored` lists."""
        (rows, keys), sizes, (products, *own) = box[-2:], self.problem.sizes, inputs
        lead = keys.start - (rows.start + sizes.keys - sizes.queries)  # of the first key
        layout = Layout(POSITION, (len(rows), len(keys)), (-1, 1))
        edges = [Buffer(NOWHERE, layout, lead + each) for each in (sizes.behind, -sizes.ahead)]
        if not self.problem.has_band or len(keys) == 1:
            edges = [_number(0.0)] * 2
        further, unit = (_part(each, box) for each in self.further), _number(self.problem.unit)
        buffers = [products, *further, unit, *edges, *own]
        return self._lowered_loop(program, products.layout.shape, buffers, outputs)

    def _lowered_loop(
        self, program: Program, shape: tuple[int, ...], inputs: list[Buffer], outputs: list[Buffer]
    ) -> Loop:
        precision, on_tensors = self.problem.precision, self.draft.library.is_torch
        lowered = self.score.lowered(program, precision, on_tensors=on_tensors)
        return Loop(lowered, precision, shape, inputs, outputs)


def _number(value: float) -> Buffer:
    return Buffer(NOWHERE, Layout(NUMBER, (), ()), float_word(value))


def _cut(start: int, stop: int, most: int) -> list[range]:
    """Cuts a range into equal parts of at most so many."""
    size = ceil_div(stop - start, ceil_div(stop - start, most))
    size = min(ceil_div(size, _ALIGNED) * _ALIGNED, most)
    return [range(first, min(first + size, stop)) for first in range(start, stop, size)]


def _merged(buffer: Buffer, outer: int) -> Buffer | None:
    """Merges the first `outer` axes into a batch and the next into rows, if BLAS can read that."""
    _, shape, strides = buffer.layout
    extents, steps = [], []
    for part in (slice(outer), slice(outer, -1)):
        axes = [pair for pair in zip(shape[part], strides[part], strict=True) if pair[0] > 1]
        if any(far != n * near for (_, far), (n, near) in itertools.pairwise(axes)):
            return None
        extents.append(math.prod(shape[part]))
        steps.append(axes[-1][1] if axes else 0)
    view = buffer.viewed((*extents, shape[-1]), (*steps, strides[-1]))
    return view if leading_dimension(view.layout) or not view.layout.size else None


def _part(buffer: Buffer, box: Box) -> Buffer:
    """Views a box of a buffer, whose axes of length 1 stay as they are."""
    _, shape, strides = buffer.layout
    own = [range(1) if n == 1 else each for n, each in zip(shape, box, strict=True)]
    offset = sum(each.start * stride for each, stride in zip(own, strides, strict=True))
    return buffer.viewed(list(map(len, own)), strides, offset)


def _rows(buffer: Buffer, box: Box) -> Buffer:
    return _part(buffer, [*box[:-1], range(buffer.layout.shape[-1])])


def _keys(buffer: Buffer, box: Box) -> Buffer:
    return _part(buffer, [*box[:-2], box[-1], range(buffer.layout.shape[-1])])


def _scored(program: Program, count: int, gradient: Value | None = None) -> tuple[Value, ...]:
    """Rewrites a score's program, of `count` inputs and any gradient, for a block's products.

    Its further inputs are followed by the scale's unit, the distances of a key past the first that
    its query sees and past the last, and one more array of the block's shape.
    """
    unit, past_first, past_last = map(input_at, range(count, count + 3))
    moved = {input_at(0): input_at(0) * _scale(program, count)}
    z, *rest = substitute(program.outputs, moved | ({} if gradient is None else {unit: gradient}))
    return where((past_first >= 0) & (past_last <= 0), z, -math.inf), *rest


def _scale(program: Program, count: int) -> Value:
    return parameter_at(program.parameters - 1) * input_at(count)


def _softmax(z: Value) -> Value:
    """A row with no score above -inf gets zeros."""
    e = exp(nonpositive(z - clip(node("amax", z), -LARGEST)))
    return e * (1 / clip(node("sum", e), 1, 2.0**48))


@lru_cache(maxsize=64)
def _weights(score: Score, hiding: float | None, lift: float) -> Program:
    program = score.masked(hiding)
    (z,) = _scored(program, program.inputs)
    return replace(program, inputs=program.inputs + 3, outputs=(_softmax(z) * lift,))


@lru_cache(maxsize=64)
def _slopes(score: Score, hiding: float | None, lift: float) -> Program:
    """The weights, and the gradients of the products and of the scores, from the weights' own."""
    program = score.with_gradients(hiding, (0,))
    count = program.inputs - 1
    (z,) = _scored(program.only([0]), count)
    weights, is_hidden = _softmax(z), z == -math.inf
    given = where(is_hidden, 0, input_at(count + 3))
    dz = weights * (given - node("sum", weights * given))
    outputs = weights * lift, _scored(program, count, dz)[1] * _scale(program, count), dz
    return replace(
        program, inputs=count + 4, outputs=tuple(where(is_hidden, 0, y) for y in outputs)
    )


@lru_cache(maxsize=64)
def _further(score: Score, hiding: float | None, places: tuple[int, ...]) -> Program:
    """The gradients of further inputs, from those of the scores."""
    program = score.with_gradients(hiding, places)
    count = program.inputs - 1
    dz = input_at(count + 3)
    outputs = (where(dz == 0, 0, y) for y in _scored(program, count, dz)[1:])
    return replace(program, inputs=count + 4, outputs=tuple(outputs))
