"""Attention's backward on the CPU, which computes each block of scores again.

The blocks of keys are dealt in turn into as many *hands* as there are launches, and so are the
strips of queries. A task takes one hand of each, and each launch pairs them anew. So no two tasks
of a launch add to the same gradient, and the order of additions follows from the shapes alone.

The program's outputs are the score and then gradients, of the product and of further inputs. Its
last input is the score's own gradient. After `k` and `v`, the operands are `dy`, the kept rows,
and the running sums of `dq`, `dk`, `dv` and the further gradients.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.builder import Int, Variable
from actop.functor.expression import input_at
from actop.functor.precision import DOUBLE
from actop.kernels.attention import cpu_products
from actop.kernels.attention.cpu_blocks import BlockThread, Factor, Row, Span
from actop.kernels.attention.cpu_products import Matrix
from actop.kernels.toolkit import words
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.cpu_vectors import Simd, Vectors
from actop.launch.kernel import Access


class Deal(NamedTuple):
    hands: Any
    turn: Any  # this launch's number
    positions: Any  # on the axes of the batch that a task goes through
    wants_dq: Any
    # The subroutines that add to `dk` and `dv`, or zero for one that is not wanted.
    to_dk: Any
    to_dv: Any


class Backward(BlockThread):
    def emit(self) -> None:
        code, job, sizes = self.code, self.job, self.sizes
        self.dy, self.kept, self.dq, self.dk, self.dv, first_further = range(self.v + 1, self.v + 7)
        self.gradients = dict(enumerate(self.kernel.program.outputs[2:], start=first_further))
        self.deal = deal = words.read(Deal, self.words)
        self.factors = [
            Factor(self, self.k, sizes.head, of_scores=True),
            Factor(self, self.v, sizes.value_head, of_scores=True),
            Factor(self, self.k, sizes.head, of_scores=False),
        ]
        rows = self.strip * self.group
        pitches = *map(self.padded, (sizes.head, sizes.head, sizes.value_head)), *[self.pitch] * 2
        self.queries, self.dqs, self.dys, self.weights, self.slopes = self.carve(
            self.factors, *((rows, pitch) for pitch in pitches)
        )
        with code.range(self.first_task, self.last_task) as task:
            group, of_keys = code.divmod(task, deal.hands)
            of_queries = code.divmod(of_keys + deal.turn, deal.hands)[1]
            start = job.advance(job.addresses, job.kept, group)
            with code.range(0, deal.positions) as position:
                self.addresses = job.advance(start, job.summed[2:], position)
                self._hands(of_keys, of_queries)

    def _hands(self, of_keys: Int, of_queries: Int) -> None:
        code, sizes, hands = self.code, self.sizes, self.deal.hands
        with code.range(of_keys * self.block, sizes.keys, hands * self.block) as origin:
            is_packed = code.variable(0)
            with code.range(of_queries * self.strip, sizes.queries, hands * self.strip) as first:
                last = (first + self.strip).min(sizes.queries)
                span = self.span(self.addresses, first, last, origin, (origin, origin + self.block))
                with code.when(span.length > 0):
                    self.pack_once(is_packed, self.factors, self.addresses, origin)
                    self._strip(first, last, span)

    def _strip(self, first: Int, last: Int, span: Span) -> None:
        code, sizes, addresses, deal = self.code, self.sizes, self.addresses, self.deal
        (keys, values, weighted_keys), rows = self.factors, (last - first) * self.group
        with self.each_row(addresses, first, last) as row:
            self._pack(row)
        keys.multiply(addresses, span, self.queries, self.weights, rows)
        values.multiply(addresses, span, self.dys, self.slopes, rows)
        with self.each_row(addresses, first, last) as row:
            self._differentiate(row, span)
        for function, a, b, target, head in (
            (deal.to_dv, self.weights, self.dys, self.dv, sizes.value_head),
            (deal.to_dk, self.slopes, self.queries, self.dk, sizes.head),
        ):
            c = Matrix(addresses[target], self.job.stride(target), a.across).at(span.first)
            with code.when(function != 0):
                call = cpu_products.Call(a.transposed(), b, c, span.length, head, rows)
                words.call(code, function, call)
        with code.when(deal.wants_dq != 0):
            weighted_keys.multiply(addresses, span, self.slopes, self.dqs, rows)
            with self.each_row(addresses, first, last) as row:
                self._add_dq(row)

    def _pack(self, row: Row) -> None:
        self.pack_query(row, self.queries.at(row.number))
        with self.code.range(0, self.sizes.head, self.lanes) as column:
            self.store(self.dqs.at(row.number), column, self.constant(0))

        def copy(part: Vectors) -> None:
            dy = part.load(self.dy, row.addresses[self.dy])
            self.store(self.dys.at(row.number), part.column, dy)

        self.along_head(self.sizes.value_head, copy)

    def _add_dq(self, row: Row) -> None:
        def add(part: Vectors) -> None:
            dq = self.builder.fmul(self.load(self.dqs.at(row.number), part.column), self.scale)
            part.store(self.dq, row.addresses[self.dq], dq)

        self.along_head(self.sizes.head, add)

    def _statistics(self, row: Row) -> list[ir.Value]:
        """Gives a row's largest score, 1 / its sum, and dy . y: its weights' mean gradient."""
        kept, mean = row.addresses[self.kept], Accumulators(self.math, 1)

        def add(part: Vectors) -> None:
            dy = self.load(self.dys.at(row.number), part.column)
            mean.add_products([dy], [part.load(self.kept, kept)])

        self.along_head(self.sizes.value_head, add)
        end = kept + self.sizes.value_head * self.size
        scalars = [self.code.load(end, self.math.element, k * self.size) for k in range(2)]
        scalars.append(totals.across(self.builder, self.builder.fadd, mean.get()[0]))
        return list(map(self.math.spread, scalars))

    def _differentiate(self, row: Row, span: Span) -> None:
        """Turns a row's products into weights, and the weights' gradients into the products'."""
        builder, program = self.builder, self.kernel.program
        (top, inverse, mean), constants = self._statistics(row), self.row_constants(row)
        weights, slopes = self.weights.at(row.number), self.slopes.at(row.number)
        of_row = {
            place: Variable(self.code, self.constant(0))
            for place in self.gradients
            if self.kernel.operands[place].access is Access.CONSTANT
        }
        wide = Simd(self.code, DOUBLE, self.lanes)

        def visit(parts: list[Vectors]) -> None:
            columns = [part.column - span.first for part in parts]
            products = [self.load(weights, column) for column in columns]
            scores, knowns = self.scored(row, constants, parts, products)
            may_hide = self.scheme.may_hide or parts[0].mask is not None

            def shown(score: ir.Value, value: ir.Value) -> ir.Value:
                return self.unless_hidden(score, value) if may_hide else value

            each = zip(columns, scores, self.exponentials(scores, top), knowns, strict=True)
            for column, score, exponential, known in each:
                weight = builder.fmul(exponential, inverse)
                self.store(weights, column, shown(score, weight))
                excess = builder.fsub(self.load(slopes, column), mean)
                known[input_at(program.inputs - 1)] = builder.fmul(weight, excess)
            self.evaluate(program.outputs, knowns)
            for part, column, score, known in zip(parts, columns, scores, knowns, strict=True):
                self.store(slopes, column, shown(score, known[program.outputs[1]]))
                for place, gradient in self.gradients.items():
                    term = shown(score, known[gradient])
                    if place in of_row:
                        of_row[place].set(builder.fadd(of_row[place].get(), term))
                    elif self.kernel.operands[place].dtype == DOUBLE.name:
                        part.store(place, row.addresses[place], wide.convert(term), wide)
                    else:
                        part.store(place, row.addresses[place], term)

        self.sweep(row, span, visit)
        for place, total in of_row.items():
            term = totals.across(builder, builder.fadd, wide.convert(total.get()))
            wide.scalar.store(row.addresses[place], term, DOUBLE.name, adds=True)
