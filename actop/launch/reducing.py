"""Plans the steps of a program that reduces along an axis.

Nearly always one kernel takes each row through all its passes. Where the back end has none to suit
the rows, as for a few very long ones, each pass is a launch that element-wise kernels make, and its
totals wait in scratch. Both ways are chosen by the layouts alone, never by the threads.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from actop.codegen import storage
from actop.functor.axis import COUNT, POSITION, Along, is_reduction
from actop.functor.expression import (
    FALSE,
    Value,
    input_at,
    node,
    parameter_at,
    substitute,
    walk,
    where,
)
from actop.functor.functions import unusual
from actop.functor.lower import lower
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.functor.stages import Stage, Stages, Total
from actop.functor.unusual import versions
from actop.launch.job import Field
from actop.launch.kernel import Access, Operand
from actop.launch.layout import Axis, Layout, merged_axes
from actop.launch.plan import NOWHERE, Rows
from actop.launch.planner import Buffer, Loop, Planner

T = TypeVar("T")
_COSTLY = ("divide", "sqrt", "fma")  # the last stands for any elementary function


def plan_rows(planner: Planner, loop: Loop, along: Along, *, in_place: bool) -> None:
    """Adds the steps of a loop whose program has reductions."""
    axes = [len(loop.shape) + axis for axis in along.axes]
    length = math.prod(loop.shape[axis] for axis in axes)
    loop, axes = _merged(_with_row(loop, along), axes)
    with planner.fixing(length, 1 / max(length, 1)):
        _Reducing(planner, loop, axes, () if length == 1 else along.row_outputs).add(in_place)


def _with_row(loop: Loop, along: Along) -> Loop:
    """Gives a loop what its program may ask of a row."""
    program, inputs = _reading_row(loop.program), loop.inputs
    if program.inputs > len(inputs):
        axis = along.picks[0].axis
        positions = Layout.dense(storage.POSITION, (loop.shape[axis], *[1] * (-axis - 1)))
        inputs = [*inputs, Buffer(NOWHERE, positions)]
    return loop._replace(program=program, inputs=inputs)


@lru_cache(maxsize=256)
def _reading_row(program: Program) -> Program:
    """Adds two parameters, a row's length and its reciprocal, and an input for any position."""
    leaves = {COUNT: parameter_at(program.parameters), POSITION: input_at(program.inputs)}
    return replace(
        program,
        inputs=program.inputs + (POSITION in set(program.nodes())),
        parameters=program.parameters + 2,
        outputs=substitute(program.outputs, leaves),
    )


def _merged(loop: Loop, axes: list[int]) -> tuple[Loop, list[int]]:
    """Views the arrays with as few reduced axes as their strides allow, the outermost first."""
    if len(axes) == 1 or 0 in loop.shape:
        return loop, axes
    rank, buffers = len(loop.shape), [*loop.inputs, *loop.outputs]
    rest = [axis for axis in range(rank) if axis not in axes]
    row, padded = tuple(loop.shape[axis] for axis in axes), []
    for buffer in buffers:
        dtype, shape, _ = buffer.layout
        padded.append(
            Layout(dtype, (1,) * (rank - len(shape)) + shape, buffer.layout.strides_over(rank))
        )

    def along(layout: Layout, places: list[int]) -> Layout:
        return Layout(layout.dtype, *(tuple(each[a] for a in places) for each in layout[1:]))

    merged = merged_axes(row, [along(layout, axes) for layout in padded], len(loop.inputs))
    views = []
    for index, (buffer, layout) in enumerate(zip(buffers, padded, strict=True)):
        _, shape, strides = along(layout, rest)
        extents = (axis.extent if axis.strides[index] else 1 for axis in merged)
        own = (*shape, *extents), (*strides, *(axis.strides[index] for axis in merged))
        views.append(buffer.viewed(*own))
    shape = (*(loop.shape[axis] for axis in rest), *(axis.extent for axis in merged))
    count = len(loop.inputs)
    loop = loop._replace(shape=shape, inputs=views[:count], outputs=views[count:])
    return loop, list(range(len(rest), len(shape)))


class _Reducing:
    def __init__(
        self, planner: Planner, loop: Loop, axes: list[int], per_row: Collection[int]
    ) -> None:
        self.planner, self.loop, self.axes, self.per_row = planner, loop, axes, per_row
        self.axis = axes[-1]
        self.row_shape = tuple(1 if axis in axes else n for axis, n in enumerate(loop.shape))
        self.rows = math.prod(self.row_shape)
        self.constant = [i for i, each in enumerate(loop.inputs) if not self._moves(each.layout)]

    def add(self, in_place: bool) -> None:
        loop = self.loop
        # A value per row that is summed over the rows waits in scratch, as a mean loss does.
        waiting = {
            j: loop.outputs[j] for j in self.per_row if loop.outputs[j].layout.size != self.rows
        }
        held = self._scratches(loop.precision.name, len(waiting))
        outputs = dict(enumerate(loop.outputs)) | dict(zip(waiting, held, strict=True))
        if loop.accumulate:
            for buffer in held:
                self.planner.fill(buffer, 0, loop.program.parameters)
        self.loop = loop._replace(outputs=list(outputs.values()))
        # The gradients that are summed over rows, as a weight's is.
        self.summed = [j for j, each in outputs.items() if self._rows_of(each) != self.rows]
        if not (self._suits_one_kernel() and self.in_one_kernel(in_place=in_place)):
            self.pass_by_pass()
        if waiting:
            copy = Program.identity(len(held), loop.program.parameters)
            sums = list(waiting.values())
            self.planner.add(Loop(copy, DOUBLE, self.row_shape, held, sums, loop.accumulate))

    def _suits_one_kernel(self) -> bool:
        """Not for a lone row that one pass sums: as element-wise work, all threads can share it."""
        loop = self.loop
        if len(self.axes) > 1 or 0 in loop.shape:
            return False
        if self.rows > 1 or len(self.per_row) < len(loop.outputs):
            return True
        return len(Stages(loop.program.outputs, self.constant, []).passes) > 2

    def _moves(self, layout: Layout) -> bool:
        strides = layout.strides_over(len(self.loop.shape))
        return any(strides[axis] for axis in self.axes)

    def _least_step(self, layout: Layout) -> int:
        """The stride that lanes would best follow, or 0 if the array is the same along a row."""
        strides = filter(None, layout.strides_over(len(self.loop.shape)))
        return min(strides, key=abs) if self._moves(layout) else 0

    def _stride(self, layout: Layout) -> int:
        return layout.strides_over(len(self.loop.shape))[self.axis]

    def _first_of_each_row(self, layout: Layout) -> Layout:
        dtype, shape, strides = layout
        extents = enumerate(shape, start=len(self.loop.shape) - len(shape))
        return Layout(dtype, tuple(1 if axis in self.axes else n for axis, n in extents), strides)

    def _rows_of(self, buffer: Buffer) -> int:
        return self._first_of_each_row(buffer.layout).size

    def _scratches(self, dtype: str, count: int) -> list[Buffer]:
        """Reserves so many values for each row, in the order in which the rows lie."""
        largest = max(self.loop.inputs, key=lambda buffer: buffer.layout.size).layout
        like = largest.strides_over(len(self.row_shape))
        return self.planner.reserve_alike(Layout.dense(dtype, self.row_shape, like), count)

    def _held(self, values: Sequence[T], dtype: str) -> dict[T, Buffer]:
        return dict(zip(values, self._scratches(dtype, len(values)), strict=True))

    def _with(
        self, roots: Sequence[Value], outputs: list[Buffer], held: dict[Value, Buffer]
    ) -> Loop:
        """Makes a loop for some expressions, which reads the values in `held` from buffers."""
        loop, count = self.loop, self.loop.program.inputs
        if not held and list(map(id, roots)) == list(map(id, loop.program.outputs)):
            return loop._replace(outputs=outputs)  # whose digest is known
        roots = substitute(roots, {value: input_at(count + i) for i, value in enumerate(held)})
        program = replace(loop.program, inputs=count + len(held), outputs=roots)
        return loop._replace(
            program=program, inputs=[*loop.inputs, *held.values()], outputs=outputs
        )

    def in_one_kernel(self, *, in_place: bool) -> bool:
        """Adds one kernel for all passes, if the back end has one, with the sums that it takes."""
        steps = [self._least_step(buffer.layout) for buffer in self.loop.inputs]
        self.loop = self.planner.with_dense_inputs(self.loop, steps)
        outputs, length = self.loop.outputs, self.loop.shape[self.axis]
        # That kernel can only sum over all rows. Other sums come last, and read the inputs again.
        always = [j for j in self.summed if self._rows_of(outputs[j]) > 1 or length == 1]
        choices = [always] if always == self.summed else [always, self.summed]
        return any(self._add_all_but(left) for left in choices if not (left and in_place))

    def _add_all_but(self, left: list[int]) -> bool:
        loop, program = self.loop, self.loop.program
        direct = [j for j in range(len(loop.outputs)) if j not in left]
        roots, outputs = [program.outputs[j] for j in direct], [loop.outputs[j] for j in direct]
        for place, j in enumerate(direct):
            is_one_per_row = loop.shape[self.axis] > 1 and not self._stride(outputs[place].layout)
            if is_one_per_row and j not in (*self.per_row, *self.summed):
                roots[place] = node("sum", roots[place])  # the gradient of an input per row
        later = [program.outputs[j] for j in left]
        handed = self._values_per_row(later)
        scratch_count = len(self.planner.scratch)
        held = self._held(handed, loop.precision.name)
        fused = self._with([*roots, *held], [*outputs, *held.values()], {})
        summed = [place for place, j in enumerate(direct) if j in self.summed]
        if fused.outputs and not self._add_kernel(fused, len(roots), summed):
            del self.planner.scratch[scratch_count:]
            return False
        if later:
            self.planner.add(self._with(later, [loop.outputs[j] for j in left], held))
        return True

    def _values_per_row(self, roots: list[Value]) -> list[Value]:
        """Lists the values per row that depend on a reduction, and that `roots` read."""
        per_row = Stages(roots, (), roots).per_row
        read = walk(roots, is_leaf=lambda value: value in per_row and not value.is_condition)
        return [
            value
            for value in read
            if value in per_row and not value.is_condition and any(map(is_reduction, walk([value])))
        ]

    def _add_kernel(
        self, loop: Loop, first_held: int, summed: list[int], *, is_seldom_read: bool = False
    ) -> bool:
        """Adds a row kernel, and then a step that adds up the partial sums of `summed`."""
        count, length = len(loop.inputs), loop.shape[self.axis]
        buffers = [*loop.inputs, *loop.outputs]
        layouts = [buffer.layout for buffer in buffers]
        for index in set(range(count)) - set(loop.program.used_inputs()):
            layouts[index] = Layout(layouts[index].dtype, (), ())  # so that its strides have no say
        one_row = [1] * len(loop.shape)
        one_row[self.axis] = length
        for j in summed:
            layouts[count + j] = Layout.dense("float64", tuple(one_row))
        along = Axis(length, tuple(map(self._stride, layouts)))
        outer = merged_axes(self.row_shape, list(map(self._first_of_each_row, layouts)), count)
        added_to = set(range(first_held if loop.accumulate else 0)) - set(summed)
        operands = [
            Operand(layout.dtype, Access.CONSTANT, j in summed, j in added_to)
            for j, layout in enumerate(layouts, start=-count)
        ]
        per_row = tuple(i for i, stride in enumerate(along.strides) if not stride)
        rows = Rows(loop.program, loop.precision, along, outer, operands, per_row, is_seldom_read)
        if (made := self.planner.backend.row_kernel(rows)) is None:
            return False
        kernel, words = made
        for j in summed:
            partials = Layout.dense(kernel.operands[count + j].dtype, (words[Field.TASKS], length))
            buffers[count + j] = self.planner.reserve(partials)
        self.planner.add_step(loop, kernel, buffers, words)
        if summed:
            results = [
                output.viewed((output.layout.size,), (self._stride(output.layout),))
                for output in loop.only(summed).outputs
            ]
            self.planner.add_partials(loop, [buffers[count + j] for j in summed], results)
        return True

    def pass_by_pass(self) -> None:
        loop, held = self.loop, dict[Value, Buffer]()
        usual, alarm, general = versions(loop.program, self.constant)
        if len(self.axes) > 1:  # no kernel could take an unusual row through its passes
            usual, alarm = general, FALSE
        *stages, _ = Stages((*usual.outputs, alarm), self.constant, [])
        early = self._summed_early(usual, stages[-1]) if stages and alarm is FALSE else []
        for stage in stages:
            totals = self._held(stage.totals, "float64")
            sums = [(usual.outputs[j], loop.outputs[j]) for j in early if stage is stages[-1]]
            for is_max in (False, True):
                pairs = [
                    (total.term, own) for total, own in totals.items() if total.is_max == is_max
                ]
                if pairs := pairs + sums * (not is_max):
                    self._add_pass(pairs, held, accumulate=False, is_max=is_max)
            for reduction in stage.reductions:
                total = totals[Total.of(reduction)]
                held[reduction] = self._mean(reduction, total) if "mean" in reduction.op else total
        roots = usual.outputs
        if alarm is not FALSE and 0 not in loop.shape:
            roots, held = loop.program.outputs, self._for_any_row(held)
        rest = [
            (j, pair)
            for j, pair in enumerate(zip(roots, loop.outputs, strict=True))
            if j not in early
        ]
        if of_rows := [pair for j, pair in rest if j in self.per_row]:
            roots, outputs = zip(*of_rows, strict=True)
            self.planner.add(self._with(roots, list(outputs), held)._replace(shape=self.row_shape))
        if others := [pair for j, pair in rest if j not in self.per_row]:
            self._add_pass(others, held, accumulate=loop.accumulate)

    def _summed_early(self, program: Program, stage: Stage) -> list[int]:
        """Lists the gradients of inputs per row that this pass can sum, beside its own totals."""
        known_later = set(stage.reductions)
        return [
            j
            for j, output in enumerate(self.loop.outputs)
            if j not in (*self.per_row, *self.summed) and not self._moves(output.layout)
            if not self.loop.accumulate and known_later.isdisjoint(walk([program.outputs[j]]))
            if math.prod(self.loop.shape) > self.rows
        ]

    def _add_pass(
        self,
        pairs: list[tuple[Value, Buffer]],
        held: dict[Value, Buffer],
        *,
        accumulate: bool,
        is_max: bool = False,
    ) -> None:
        """Adds a pass over all elements. Its costly values per row are first added to `held`."""
        roots, outputs = zip(*pairs, strict=True)
        per_row = Stages(roots, self.constant, []).per_row
        read = walk(roots, lambda value: value in per_row and not value.is_condition)
        costly = [
            value
            for value in read
            if value in per_row and not value.is_condition and self.rows > 1
            if any(
                each.op in _COSTLY for each in walk([value], held.__contains__) if each not in held
            )
        ]
        if costly:
            own = self._held(costly, self.loop.precision.name)
            step = self._with(costly, list(own.values()), held)
            self.planner.add(step._replace(shape=self.row_shape, accumulate=False))
            held |= own
        step = self._with(roots, list(outputs), held)
        self.planner.add(step._replace(accumulate=accumulate, is_max=is_max))

    def _for_any_row(self, totals: dict[Value, Buffer]) -> dict[Value, Buffer]:
        """Computes the values per row that the last pass reads, from a usual row's totals.

        A launch cannot be skipped. So one kernel gives those values, and has within it all the
        passes that an unusual row needs.
        """
        program, count = self.loop.program, self.loop.program.inputs
        wanted = self._values_per_row(list(program.outputs))
        usual, _, general = versions(replace(program, outputs=tuple(wanted)), self.constant)
        alarm, *known = substitute(
            [versions(program, self.constant).alarm, *usual.outputs],
            {value: input_at(count + i) for i, value in enumerate(totals)},
        )
        choices = (
            where(unusual(alarm), *pair) for pair in zip(general.outputs, known, strict=True)
        )
        held = self._held(wanted, self.loop.precision.name)
        loop = self.loop._replace(
            program=replace(program, inputs=count + len(totals), outputs=tuple(choices)),
            inputs=[*self.loop.inputs, *totals.values()],
            outputs=list(held.values()),
        )
        self._add_kernel(loop, 0, [], is_seldom_read=True)
        return held

    def _mean(self, reduction: Value, total: Buffer) -> Buffer:
        """Adds a step that computes a mean, or its rounding error, in float64."""
        parameters, precision = self.loop.program.parameters, self.loop.precision
        value = input_at(0) / parameter_at(parameters - 2)
        if reduction.op == "mean_error":
            value -= node("narrow", value, payload=precision.name)
        program = lower(Program(1, parameters, (value,)), DOUBLE, DOUBLE.name)
        program = replace(program, flushes=self.loop.program.flushes)
        (result,) = self._scratches(precision.name, 1)
        self.planner.add(Loop(program, DOUBLE, self.row_shape, [total], [result]))
        return result
