"""Attention's forward on the CPU: some queries go through the keys, with a running softmax.

A row's *state* is its largest score so far, the sum of its exponentials, and their sum with the
values. Blocks start at multiples of their size, so how the queries are cut changes no bit.
After `k` and `v`, the operands are the states of all splits, `y`, and any kept rows.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.builder import Int, Variable
from actop.functor.expression import input_at
from actop.kernels.attention.cpu_blocks import UNROLLED, BlockThread, Factor, Q, Row, Span
from actop.kernels.attention.cpu_products import Matrix
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_vectors import Vectors

SPLIT_STEP = 64  # keys; a multiple of every vector's lanes


class Cuts(NamedTuple):
    """How the rows and the keys of one group make tasks."""

    part: Any  # the queries of a task
    parts: Any
    splits: Any  # of the keys. With several, there is one part, and a second launch merges them.
    merges: Any  # whether this is that launch
    pitch: Any  # of a state: a vector each for the largest score and the sum, and then the values


class Forward(BlockThread):
    def emit(self) -> None:
        code, sizes = self.code, self.sizes
        self.cuts = cuts = words.read(Cuts, self.words)
        self.keys = Factor(self, self.k, sizes.head, of_scores=True)
        self.values = Factor(self, self.v, sizes.value_head, of_scores=False)
        rows = cuts.part * self.group
        self.queries, self.scores, own = self.carve(
            [self.keys, self.values],
            (rows, self.padded(sizes.head)),
            (self.strip * self.group, self.pitch),
            (rows, cuts.pitch),
        )
        is_split, merges = cuts.splits > 1, cuts.merges != 0
        with code.range(self.first_task, self.last_task) as task:
            index = code.choose(merges, task * cuts.splits, task)
            rest, split = code.divmod(index, cuts.splits)
            group, turn = code.divmod(rest, cuts.parts)
            # Under `causal` a late part is long, so each thread's share alternates between ends.
            part = code.choose(turn & 1 == 0, cuts.parts - 1 - (turn >> 1), turn >> 1)
            self.addresses = self.job.advance(self.job.addresses, self.job.kept, group)
            self.first = part * cuts.part
            self.last = (self.first + cuts.part).min(sizes.queries)
            shared = self.addresses[self.v + 1] + index * rows * cuts.pitch
            self.states = own._replace(address=code.choose(is_split, shared, own.address))
            with code.either(merges) as (merging, attending):
                with merging:
                    self._merge(rows)
                with attending:
                    self._attend(split)
            with code.when(merges | ~is_split):
                self._finish()

    def _attend(self, split: Int) -> None:
        code, sizes, addresses = self.code, self.sizes, self.addresses
        with self.each_row(addresses, self.first, self.last) as row:
            self.pack_query(row, self.queries.at(row.number))
            state = self.states.at(row.number)
            self.store(state, 0, self.constant(-self.kernel.precision.largest))
            with code.range(self.lanes, sizes.value_head + 2 * self.lanes, self.lanes) as column:
                self.store(state, column, self.constant(0))
        low, high = sizes.band(self.first, self.last)
        low &= -SPLIT_STEP
        portion = (high - low).max(0).ceil_div(self.cuts.splits * SPLIT_STEP) * SPLIT_STEP
        begin = low + split * portion
        end = high.min(begin + portion)
        with code.range(code.divmod(begin, self.block)[0] * self.block, end, self.block) as origin:
            keys, is_packed = (begin.max(origin), end.min(origin + self.block)), code.variable(0)
            with code.range(self.first, self.last, self.strip) as first:
                last = (first + self.strip).min(self.last)
                span = self.span(addresses, first, last, origin, keys)
                with code.when(span.length > 0):
                    self.pack_once(is_packed, [self.keys, self.values], addresses, origin)
                    self._strip(first, last, span)

    def _strip(self, first: Int, last: Int, span: Span) -> None:
        before, rows = (first - self.first) * self.group, (last - first) * self.group
        queries, states = self.queries.at(before), self.states.at(before)
        self.keys.multiply(self.addresses, span, queries, self.scores, rows)
        with self.each_row(self.addresses, first, last) as row:
            self._score(row, span, self.scores.at(row.number), states.at(row.number))
        with self.code.range(0, rows) as number:
            self._weigh(span.length, self.scores.at(number), states.at(number))
        self.values.multiply(self.addresses, span, self.scores, states.at(0, 2 * self.lanes), rows)

    def _score(self, row: Row, span: Span, scores: Matrix, state: Matrix) -> None:
        """Turns a row's products into scores, and brings its state to their largest."""
        builder, constants, before = self.builder, self.row_constants(row), self.load(state)
        top = Variable(self.code, before)

        def visit(parts: list[Vectors]) -> None:
            columns = [part.column - span.first for part in parts]
            own, _ = self.scored(row, constants, parts, [self.load(scores, c) for c in columns])
            if parts[0].mask is not None or self.score is not input_at(Q):
                for column, score in zip(columns, own, strict=True):
                    self.store(scores, column, score)
            top.set(self._larger(top.get(), totals.in_pairs(self._larger, own)))

        self.sweep(row, span, visit)
        after = self.math.spread(totals.across(builder, self._larger, top.get()))
        self.store(state, 0, after)
        total = self.load(state, self.lanes)
        has_terms = self.math.any(builder.fcmp_ordered(">", total, self.constant(0)))
        with self.code.when(has_terms & self.math.any(builder.fcmp_ordered(">", after, before))):
            (factor,) = self.exponentials([before], after)
            with self.code.range(self.lanes, self._state_end(), self.lanes) as column:
                self.store(state, column, builder.fmul(self.load(state, column), factor))

    def _larger(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """A NaN may hide a larger score from this, but it makes the row NaN anyway."""
        return totals.larger(self.builder, a, b)

    def _state_end(self) -> Int:
        end: Int = self.sizes.value_head + 2 * self.lanes
        return end

    def _weigh(self, count: Int, scores: Matrix, state: Matrix) -> None:
        """Turns a row's scores into exponentials, and adds them to its sum, a lane at a time."""
        code, top, column = self.code, self.load(state), self.code.variable(0)
        total = Variable(code, self.constant(0))

        def step(vectors: int) -> None:
            columns = [column.value + v * self.lanes for v in range(vectors)]
            own = [self.load(scores, each) for each in columns]
            for each, score, weight in zip(columns, own, self.exponentials(own, top), strict=True):
                total.set(self.builder.fadd(total.get(), weight))
                self.store(
                    scores,
                    each,
                    self.unless_hidden(score, weight) if self.scheme.may_hide else weight,
                )
            column.value += vectors * self.lanes

        with code.loop_while(lambda: column.value + (UNROLLED - 1) * self.lanes < count):
            step(UNROLLED)
        with code.loop_while(lambda: column.value < count):
            step(1)
        self.store(state, self.lanes, self.builder.fadd(self.load(state, self.lanes), total.get()))

    def _merge(self, rows: Int) -> None:
        """Adds the states of all splits to those of the first."""
        code, builder = self.code, self.builder
        with code.range(1, self.cuts.splits) as split, code.range(0, rows) as number:
            state, other = self.states.at(number), self.states.at(split * rows + number)
            tops = [self.load(state), self.load(other)]
            top = self._larger(*tops)
            own, theirs = self.exponentials(tops, top)
            self.store(state, 0, top)
            with code.range(self.lanes, self._state_end(), self.lanes) as column:
                scaled = builder.fmul(self.load(state, column), own)
                merged = self.math.multiply_add(self.load(other, column), theirs, scaled)
                self.store(state, column, merged)

    def _finish(self) -> None:
        builder, math, y = self.builder, self.math, self.v + 2
        outputs = range(y, len(self.kernel.operands))
        with self.each_row(self.addresses, self.first, self.last) as row:
            state = self.states.at(row.number)
            total = totals.across(builder, builder.fadd, self.load(state, self.lanes))
            # The sum is at least 1, or else 0 for a query that sees no key.
            one = math.element(1)
            inverse = builder.fdiv(one, totals.larger(builder, total, one))

            def write(part: Vectors) -> None:
                sums = self.load(state, part.column + 2 * self.lanes)
                for output in outputs:
                    part.store(
                        output, row.addresses[output], builder.fmul(sums, math.spread(inverse))
                    )

            self.along_head(self.sizes.value_head, write)
            for kept in outputs[1:]:
                top = self.code.load(state.address, math.element, align=1)
                end = row.addresses[kept] + self.sizes.value_head * self.size
                self.code.store(end, self.code.pack([top, inverse]), align=1)
