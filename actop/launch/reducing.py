"""Plans the steps of a program that reduces along an axis.

Nearly always one kernel takes each row through all its passes. Where the back end has none to suit
the rows, as for a few very long ones, each pass is a launch that element-wise kernels make, and its
totals wait in scratch. Both ways are chosen by the layouts alone, never by the threads.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from actop.functor.axis import COUNT, is_reduction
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
from actop.functor.stages import Stages, Total
from actop.functor.unusual import versions
from actop.launch.job import Field
from actop.launch.kernel import Access, Operand
from actop.launch.layout import Axis, Layout, merged_axes
from actop.launch.plan import Rows
from actop.launch.planner import Buffer, Loop, Planner


def plan_rows(
    planner: Planner, loop: Loop, axis: int, per_row: Collection[int], *, in_place: bool
) -> None:
    """Adds the steps of a loop whose outputs `per_row` have one value for each row."""
    shape = loop.shape
    planner.fixed = shape[axis], 1 / max(shape[axis], 1)
    loop = loop._replace(program=_with_length(loop.program))
    reducing = _Reducing(planner, loop, axis, per_row)
    if 0 in shape or not reducing.in_one_kernel(in_place=in_place):
        reducing.pass_by_pass()


@lru_cache(maxsize=256)
def _with_length(program: Program) -> Program:
    """Adds two parameters to a program: the length of a row, and its reciprocal."""
    outputs = substitute(program.outputs, {COUNT: parameter_at(program.parameters)})
    return replace(program, parameters=program.parameters + 2, outputs=outputs)


class _Reducing:
    def __init__(self, planner: Planner, loop: Loop, axis: int, per_row: Collection[int]) -> None:
        self.planner, self.loop, self.axis, self.per_row = planner, loop, axis, per_row
        self.row_shape = (*loop.shape[:axis], 1, *loop.shape[axis + 1 :])
        self.constant = [i for i, each in enumerate(loop.inputs) if not self._stride(each.layout)]
        rows = math.prod(self.row_shape)
        # The gradients that are summed over rows, as a weight's is.
        self.summed = [j for j, each in enumerate(loop.outputs) if self._rows_of(each) != rows]

    def _stride(self, layout: Layout) -> int:
        return layout.strides_over(len(self.loop.shape))[self.axis]

    def _first_of_each_row(self, layout: Layout) -> Layout:
        dtype, shape, strides = layout
        place = self.axis - len(self.loop.shape) + len(shape)
        return Layout(dtype, tuple(1 if i == place else n for i, n in enumerate(shape)), strides)

    def _rows_of(self, buffer: Buffer) -> int:
        return self._first_of_each_row(buffer.layout).size

    def _scratch(self, dtype: str) -> Buffer:
        """Reserves a value for each row, in the order in which the rows lie."""
        largest = max(self.loop.inputs, key=lambda buffer: buffer.layout.size).layout
        like = largest.strides_over(len(self.row_shape))
        return self.planner.reserve(Layout.dense(dtype, self.row_shape, like))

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
        held = {value: self._scratch(loop.precision.name) for value in handed}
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
        usual, alarm, _ = versions(loop.program, self.constant)
        for stage in Stages((*usual.outputs, alarm), self.constant, []):
            totals = {total: self._scratch("float64") for total in stage.totals}
            for is_max in (False, True):
                if group := [total for total in totals if total.is_max == is_max]:
                    own = self._with([t.term for t in group], [totals[t] for t in group], held)
                    self.planner.add(own._replace(accumulate=False, is_max=is_max))
            for reduction in stage.reductions:
                total = totals[Total.of(reduction)]
                held[reduction] = self._mean(reduction, total) if "mean" in reduction.op else total
        if alarm is FALSE or 0 in loop.shape:
            loop = loop._replace(program=usual)
        else:
            held = self._for_any_row(held)
        for is_per_row in (True, False):
            if places := [j for j in range(len(loop.outputs)) if (j in self.per_row) == is_per_row]:
                part = loop.only(places)
                own = self._with(part.program.outputs, list(part.outputs), held)
                self.planner.add(own._replace(shape=self.row_shape) if is_per_row else own)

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
        held = {value: self._scratch(self.loop.precision.name) for value in wanted}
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
        result = self._scratch(precision.name)
        self.planner.add(Loop(program, DOUBLE, self.row_shape, [total], [result]))
        return result
