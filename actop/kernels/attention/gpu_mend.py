"""Computes again the rows of a GPU's result that hold a NaN, without the keys that are hidden.

A library's product multiplies a hidden value by its weight of zero, and so passes on a NaN or an
infinity that the query cannot see. Here a warp reads 32 rows of the result, and nearly always
stops there. After the score's inputs, the operands are `k`, `v` and `y`. To mend the gradient of a
call without a score, they are `dy`, `k`, `v` and `dq`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.builder import F64, I32, Int, Variable
from actop.functor.expression import input_at, walk
from actop.functor.program import Program
from actop.kernels.attention.work import (
    ENDLESS,
    Problem,
    Sizes,
    axes_of,
    by_key,
    by_query,
    exponential,
    kernel_of,
)
from actop.kernels.cuda import Cuda
from actop.kernels.toolkit import words
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.gpu_thread import WARP_SHIFT, GpuThread
from actop.launch import job
from actop.launch.job import Field, Grid, Tiling, moved
from actop.launch.kernel import BLOCK, WARP, Operand
from actop.launch.planner import Buffer, Planner

_Q, _DY, _K, _V, _Y = 0, -4, -3, -2, -1
_IN_FLIGHT = 8  # loads
_ByKey = Callable[[Int], ir.Value]


class _Words(NamedTuple):
    sizes: Sizes
    unit: Any
    last_sees_all: Any  # whether each head's last row then tells of all its rows
    # The strides between the elements of a head.
    q: Any
    k: Any
    v: Any
    y: Any
    dy: Any


def add(
    planner: Planner,
    problem: Problem,
    program: Program,
    buffers: Sequence[Buffer],
    dy: Buffer | None = None,
) -> None:
    q, *further, k, v, y = buffers
    views = [by_query(q), *further, *([by_query(dy)] if dy else []), by_key(k), by_key(v)]
    views.append(by_query(y))
    *batch, queries, keys = axes_of(problem, views)
    grid = Grid(keys, [axis for axis in batch if axis.extent > 1], [queries])
    operands = [Operand(view.layout.dtype) for view in views]
    kernel = kernel_of(program, problem.precision, operands, set(), grid)
    strides = (each.layout.strides[-1] for each in (q, k, v, y, dy or y))
    last_sees_all = problem.sizes.behind == ENDLESS and problem.hiding is None
    facts = job.float_word(problem.unit), last_sees_all and not problem.score_hides
    own = words.flatten(_Words(problem.sizes, *facts, *strides))
    launch = planner.backend_as(Cuda).launch_of(_Mender.source(kernel, dy is not None), WARP)
    planner.add_launch(launch, job.pack(kernel, grid, Tiling(ENDLESS, WARP)) + own, views)


class _Mender(GpuThread[bool]):
    """The scheme says whether the rows are those of `dq`."""

    own_words = (_Words,)

    def emit(self) -> None:
        code, job = self.code, self.job
        self.own, self.lane = words.read(_Words, self.words), self.thread & WARP - 1
        task, sizes = (self.block * BLOCK + self.thread) >> WARP_SHIFT, self.own.sizes
        self.width = sizes.head if self.scheme else sizes.value_head
        with code.when(task < job[Field.TASKS]):
            group, part = code.divmod(task, sizes.queries.ceil_div(WARP))
            self.start = job.advance(job.addresses, job.kept, group)
            first, last = part * WARP, (part * WARP + WARP).min(sizes.queries)
            is_told = self.own.last_sees_all != 0
            ends = (
                code.choose(is_told, sizes.queries - 1, first),
                code.choose(is_told, sizes.queries, last),
            )
            with (
                code.when(self._is_spoilt(*ends), likely=False),
                code.range(first, last) as query,
                code.when(self._is_spoilt(query, query + 1)),
            ):
                self._mend(query)

    def _is_spoilt(self, first: Int, last: Int) -> Int:
        """Tells the whole warp whether any of these rows holds a NaN or an infinity."""
        code, builder, down = self.code, self.builder, self.job.summed[0][_Y]
        zero, probe = self.math.type(0), Accumulators(self.math, 1)
        with (
            code.range(self.lane, self.width, WARP) as column,
            code.range(first, last, _IN_FLIGHT) as row,
        ):
            for each in range(_IN_FLIGHT):
                place = self.start[_Y] + (row + each).min(last - 1) * down + column * self.own.y
                probe.add_products([self._load(_Y, place)], [zero])
        is_nan = builder.zext(builder.fcmp_unordered("!=", probe.get()[0], zero), I32)
        return Int(builder, self.vote(is_nan, in_warp=True)) != 0

    def _mend(self, query: Int) -> None:
        self.row = moved(self.start, self.job.summed[0][1:], query)
        column_of = self._gradient(query) if self.scheme else self._result(query)
        with self.code.range(0, self.width, WARP) as first:
            y = column_of((first + self.lane).min(self.width - 1))
            with self.code.when(first + self.lane < self.width):
                place = self.row[_Y] + (first + self.lane) * self.own.y
                self.math.store(place, y, self.kernel.operands[_Y].dtype)

    def _result(self, query: Int) -> Callable[[Int], ir.Value]:
        return lambda column: self._attend(query, self._column(_V, column * self.own.v))

    def _gradient(self, query: Int) -> Callable[[Int], ir.Value]:
        """dq is the scale times the sum of p (dp - mean) k, where the mean is that of p dp."""
        builder, own = self.builder, self.own

        def dp(key: Int) -> ir.Value:
            dot = Accumulators(self.math, 1)
            with self.code.range(0, own.sizes.value_head) as at:
                dy = self._load(_DY, self.row[_DY] + at * own.dy)
                dot.add_products([dy], [self._column(_V, at * own.v)(key)])
            return dot.get()[0]

        mean = self._attend(query, lambda _: self.math.type(1), dp)

        def factor(key: Int) -> ir.Value:
            return builder.fmul(builder.fsub(dp(key), mean), self._scale())

        return lambda column: self._attend(query, self._column(_K, column * own.k), factor)

    def _column(self, operand: int, offset: Int) -> _ByKey:
        start = self.row[operand] + offset
        return lambda key: self._load(operand, start + key * self.job.stride(operand))

    def _scale(self) -> ir.Value:
        unit = self.builder.bitcast(self.own.unit.ir, F64)
        return self.math.convert(self.builder.fmul(self.job.parameters[-1], unit))

    def _load(self, operand: int, address: Int) -> ir.Value:
        return self.math.load(address, self.kernel.operands[operand].dtype)

    def _attend(self, query: Int, element: _ByKey, factor: _ByKey | None = None) -> ir.Value:
        """Gives the mean of element * factor over the keys, weighted by the softmax.

        Each lane finds the score and the factor of one of 32 keys, and shows them to the others.
        """
        code, builder, kind = self.code, self.builder, self.math.type
        low, high = self.own.sizes.band(query, query + 1)
        top, start = Variable(code, kind(-self.kernel.precision.largest)), code.variable(low)
        total, mixed = Variable(code, kind(0)), Variable(code, kind(0))

        def goes_on() -> Int:  # a NaN that the query does see ends the work
            is_number = builder.fcmp_ordered("ord", total.get(), total.get())
            return (start.value < high) & Int(builder, is_number)

        with code.loop_while(goes_on):
            key = start.value + self.lane
            own = builder.select((key < high).ir, self._score(key.min(high - 1)), kind(-math.inf))
            own_factor = factor(key.min(high - 1)) if factor else kind(1)
            with code.range(0, WARP) as distance:
                score, shown = (self.shuffle_xor(each, distance) for each in (own, own_factor))
                with code.when(Int(builder, builder.fcmp_unordered("!=", score, kind(-math.inf)))):
                    value = builder.fmul(shown, element(start.value + (self.lane ^ distance)))
                    after = totals.larger(builder, top.get(), score)
                    decay, weight = (self._exp(each, after) for each in (top.get(), score))
                    term = builder.fmul(weight, value)
                    total.set(self.math.multiply_add(total.get(), decay, weight))
                    mixed.set(self.math.multiply_add(mixed.get(), decay, term))
                    top.set(after)
            start.value += WARP
        return builder.fdiv(mixed.get(), totals.larger(builder, total.get(), kind(1)))

    def _exp(self, score: ir.Value, top: ir.Value) -> ir.Value:
        result, known = exponential(self.kernel.precision), {input_at(0): score, input_at(1): top}
        self.math.evaluate(walk([result]), known)
        return known[result]

    def _score(self, key: Int) -> ir.Value:
        job, builder, program = self.job, self.builder, self.kernel.program
        pair = [start + key * job.stride(place) for place, start in enumerate(self.row)]
        scale, dot = self._scale(), Accumulators(self.math, 1)
        with self.code.range(0, self.own.sizes.head) as at:
            q = builder.fmul(self._load(_Q, pair[_Q] + at * self.own.q), scale)
            dot.add_products([q], [self._load(_K, pair[_K] + at * self.own.k)])
        leaves = (v for v in program.nodes() if v.op in ("input", "parameter"))
        known = {v: job.leaf(self.math, v, pair) for v in leaves if v is not input_at(_Q)}
        known[input_at(_Q)] = dot.get()[0]
        self.math.evaluate(program.nodes(), known)
        return known[program.outputs[0]]
