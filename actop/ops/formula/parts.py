"""A shaped formula's value or derivatives, as routines on views of a call's arrays.

Views here count the call's inputs, then its results, and then float64 temporaries. Where several
routines write one element, it gets their sum, and where none does, zero.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import NamedTuple, TypeAlias, TypeVar

from actop.functor import adjoint
from actop.functor.axis import Along
from actop.functor.derive import ONE, shared_slope
from actop.functor.expression import Value, input_at, substitute, walk
from actop.functor.program import Program
from actop.functor.sections import Section, Sections
from actop.functor.shapes import long_axes
from actop.functor.views import Shape, View
from actop.ops.formula.routine import Routine, places_of

T = TypeVar("T")
Order: TypeAlias = tuple[int, ...]
"""The variables of a partial derivative, in ascending order. The value itself has none."""

_MOST_OUTPUTS = 256  # of one kernel, whose operands must all fit the arguments of a GPU's launch


class Part(NamedTuple):
    routine: Routine
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    is_total: bool = False  # whether its outputs that are no gradients are summed to single numbers


class Schedule:
    """The parts of a call, in order. `shapes` are those of all the arrays that they view."""

    def __init__(
        self,
        sections: Sections,
        routine_of: Callable[[Section], Routine],
        leading: Sequence[Shape],
        results: Sequence[Shape],
    ) -> None:
        """`leading` are the inputs in front of the formula's own."""
        self._sections, self._routine_of, self._leading = sections, routine_of, len(leading)
        self.parts: list[Part] = []
        self.shapes = [*leading, *sections.shapes[sections.inputs], *results]
        self.results = range(len(self.shapes) - len(results), len(self.shapes))
        self._temporaries: dict[tuple[str, int], int] = {}

    def _temporary(self, role: str, place: int, *axes: int) -> int:
        """The place of an array that has the shape of one of the formula's, after some axes."""
        if (role, place) not in self._temporaries:
            self._temporaries[role, place] = len(self.shapes)
            self.shapes.append((*axes, *self._sections.shapes[place]))
        return self._temporaries[role, place]

    def _value(self, view: View) -> View:
        """Where the value of one of the formula's arrays is."""
        inputs, outputs = self._sections.inputs, self._sections.outputs
        if view.place < inputs.stop:
            return view._replace(place=view.place + self._leading)
        if view.place < outputs.stop:
            return view._replace(place=self.results[view.place - outputs.start])
        return view._replace(place=self._temporary("value", view.place))

    def _values(self, views: Iterable[View]) -> tuple[View, ...]:
        return tuple(map(self._value, views))

    def _gives_outputs(self, section: Section) -> bool:
        return section.writes[0].place < self._sections.outputs.stop

    def add_values(self, *, with_outputs: bool = True) -> None:
        for section in self._sections.each:
            if with_outputs or not self._gives_outputs(section):
                self._add_value(section)

    def _add_value(self, section: Section) -> None:
        reads, writes = self._values(section.reads), self._values(section.writes)
        self.parts.append(Part(self._routine_of(section), reads, writes, section.is_total))

    def add_from_output(self) -> None:
        (section,) = self._sections.each
        from_output = self._routine_of(section).from_output
        assert from_output
        self.parts.append(Part(from_output, (View(0), View(1)), (View(2),)))

    def _moving(self, places: Iterable[int]) -> set[int]:
        """These inputs, and the arrays that depend on them."""
        moving = set(places)
        for section in self._sections.each:
            if any(view.place in moving for view in section.reads):
                moving.update(view.place for view in section.writes)
        return moving

    def add_gradients(self, wanted: Sequence[int]) -> None:
        """Adds the backward pass. Without a dy in front, it also gives the value, and dy is 1."""
        self.add_values(with_outputs=False)
        moving, targets = self._moving(wanted), self.results[len(self.results) - len(wanted) :]

        def gradient(view: View) -> View:
            if view.place in wanted:
                return view._replace(place=targets[wanted.index(view.place)])
            if view.place >= self._sections.outputs.stop:
                return view._replace(place=self._temporary("gradient", view.place))
            dy = view.place - self._sections.outputs.start
            return view._replace(place=dy) if self.shapes[dy] else View(dy)

        for section in reversed(self._sections.each):
            own = places_of([view.place for view in section.reads], moving)
            reads, routine = self._values(section.reads), self._routine_of(section)
            writes = tuple(gradient(section.reads[index]) for index in own)
            if not self._leading and self._gives_outputs(section):
                routine = routine.with_gradients(own, self._same_along_rows(section, own))
                writes = *self._values(section.writes), *writes
                self.parts.append(Part(routine, reads, writes, section.is_total))
            elif own:
                dys = map(gradient, section.writes)
                self.parts.append(Part(routine.backward(own), (*dys, *reads), writes))

    def _same_along_rows(self, section: Section, among: Sequence[int]) -> tuple[int, ...]:
        def is_same(view: View) -> bool:
            shape = view.select(self._sections.shapes[view.place]).shape
            return bool(section.along and long_axes(shape).isdisjoint(section.along.axes))

        return tuple(index for index in among if is_same(section.reads[index]))

    def add_jacobian(self, variables: dict[View, int]) -> None:
        """`variables` has a number for each view that is one of the variables."""
        orders: list[Order] = [(number,) for number in sorted({*variables.values()})]

        def column(order: Order, view: View) -> View:
            return View(self.results[0], ((..., *order), *view.chain))

        self._add_derivatives(variables, orders, column, is_summed=False)

    def add_hessian(self, variables: dict[View, int], title: str, parameters: int) -> None:
        numbers = sorted({*variables.values()})
        orders: list[Order] = list(combinations_with_replacement(numbers, 2))
        self.shapes.append((len(orders),))
        entries = {order: View(len(self.shapes) - 1, ((k,),)) for k, order in enumerate(orders)}
        self._add_derivatives(variables, orders, lambda order, _: entries[order], is_summed=True)
        for cells in _chunks(list(product(numbers, repeat=2))):
            own = list(dict.fromkeys(tuple(sorted(cell)) for cell in cells))
            copies = tuple(input_at(own.index(tuple(sorted(cell)))) for cell in cells)
            program, names = Program(len(own), parameters, copies), ("a sum",) * len(own)
            routine = Routine(title, program, names, (None,) * len(cells))
            writes = tuple(View(self.results[0], (cell,)) for cell in cells)
            reads = tuple(entries[order] for order in own)
            self.parts.append(Part(routine.with_types(in_double=True), reads, writes))

    def _add_derivatives(
        self,
        variables: dict[View, int],
        orders: list[Order],
        target: Callable[[Order, View], View],
        *,
        is_summed: bool,
    ) -> None:
        """Differentiates in forward mode, in which a sum's derivatives take the sum's own pass."""
        self.add_values(with_outputs=False)
        moving = self._moving(view.place for view in variables)
        carried = sorted({*orders, *((number,) for order in orders for number in order)})

        def held(order: Order, view: View) -> View:
            place = self._temporary("derivatives", view.place, len(carried))
            return View(place, ((carried.index(order),), *view.chain))

        for section in self._sections.each:
            if section.writes[0].place not in moving:
                continue
            is_last = self._gives_outputs(section)
            reads, extra = list(self._values(section.reads)), dict[tuple[int, Order], int]()
            for index, view in enumerate(section.reads):
                for order in carried if view.place in moving and view not in variables else ():
                    extra[index, order] = len(reads)
                    reads.append(held(order, view))
            own = {i: variables[view] for i, view in enumerate(section.reads) if view in variables}
            like = None
            if is_last and is_summed:  # like the gradient of a number, which is summed over all
                like, view = len(reads), next(iter(variables))
                rank = len(view.select(self._sections.shapes[view.place]).shape)
                reads.append(self._value(view.then((0,) * rank)))
            derivatives = _Derivatives(self._routine_of(section), own, extra)
            pairs = product(orders if is_last else carried, range(len(section.writes)))
            for chunk in _chunks(list(pairs)):
                routine, kept = derivatives.routine(chunk, like)
                writes = ((target if is_last else held)(o, section.writes[j]) for o, j in chunk)
                own_reads = tuple(reads[index] for index in kept)
                self.parts.append(Part(routine, own_reads, tuple(writes), section.is_total))


class _Derivatives:
    """Partial derivatives of a routine's outputs.

    `variables` has the number of each input that is one. `extra` has, for an input that depends on
    them and an order, the place of a further input that holds this derivative.
    """

    def __init__(
        self, base: Routine, variables: dict[int, int], extra: dict[tuple[int, Order], int]
    ) -> None:
        self._base, self._variables, self._extra = base, variables, extra
        self._known: dict[Order, tuple[Value, ...]] = {(): base.program.outputs}

    def _of(self, order: Order) -> tuple[Value, ...]:
        if order not in self._known:
            *lower, number = order
            tangents = {input_at(i): ONE for i, own in self._variables.items() if own == number}
            for (index, own), place in self._extra.items():
                if own == (number,):
                    tangents[input_at(index)] = input_at(place)
                elif own == order:
                    tangents[input_at(self._extra[index, own[:1]])] = input_at(place)
            ys = self._of(tuple(lower))
            self._known[order] = adjoint.push_forward(ys, tangents, shared_slope)
        return self._known[order]

    def routine(
        self, wanted: list[tuple[Order, int]], like: int | None
    ) -> tuple[Routine, list[int]]:
        """The routine for these (order, output), and the places of the inputs that it takes."""
        base, count = self._base, self._base.program.inputs
        key = tuple(wanted), tuple(self._variables.items()), tuple(self._extra), like
        if key not in base.partials:
            outputs = tuple(self._of(order)[j] for order, j in wanted)
            used = {value.payload for value in walk(outputs) if value.op == "input"}
            kept = sorted({*range(count), *used, *([] if like is None else [like])})
            outputs = substitute(outputs, {input_at(i): input_at(k) for k, i in enumerate(kept)})
            program = replace(base.program, inputs=len(kept), outputs=outputs)
            names = *base.names, *["a derivative"] * (len(kept) - count)
            likes = (None if like is None else len(kept) - 1,) * len(wanted)
            routine = Routine(f"{base.title}.partials", program, names, likes, types=base.types)
            routine.along = base.along and self._along(base.along, wanted, kept)
            base.partials.setdefault(key, (routine, kept))
        return base.partials[key]

    def _along(self, along: Along, wanted: list[tuple[Order, int]], kept: list[int]) -> Along:
        of_rows = {place for (i, _), place in self._extra.items() if i in along.row_inputs}
        return along._replace(
            row_inputs=places_of(kept, {*along.row_inputs, *of_rows}),
            row_outputs=places_of([j for _, j in wanted], along.row_outputs),
        )


def _chunks(entries: list[T]) -> list[list[T]]:
    starts = range(0, len(entries), _MOST_OUTPUTS)
    return [entries[start : start + _MOST_OUTPUTS] for start in starts]
