"""A traced formula, and all that has been made of it for the shapes that it has met."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from actop.arrays.execute import Plans
from actop.functor.expression import Value, input_at, node, substitute, walk
from actop.functor.functor import Functor, Variant
from actop.functor.program import Program
from actop.functor.sections import DY, Section, Sections, along_rows
from actop.functor.shapes import may_equal
from actop.functor.views import UNKNOWN, Shape, View, views_in
from actop.launch.memo import remember
from actop.ops.formula import rules
from actop.ops.formula.parts import Schedule
from actop.ops.formula.routine import Routine, Types

_EXACT_IN_SINGLE = 2**24
_MOST_SCHEDULES = 256


class Method(NamedTuple):
    """One of an operator's methods, with the places of the inputs that `wrt` names."""

    name: str
    wanted: tuple[int, ...] = ()


class Source:
    def __init__(self, variant: Variant) -> None:
        functor = variant.functor
        self.variant, self.functor, self.names = variant, functor, functor.signature.inputs
        program = variant.forward()
        like = (None,) * len(program.outputs)
        self.routine = Routine(functor.name, program, self.names, like, variant=variant)
        gathers = (value for value in program.nodes() if value.op == "is_picked")
        self.indices = frozenset(View.of(value.args[1]).place for value in gathers)
        if functor.is_builtin and len(self.names) - len(self.indices) == 1:
            self.routine.approximate_in = ("float16", "bfloat16")
        self.routine.saves_output = functor.saves_output
        if functor.has_backward_from_output and not variant.is_shaped:
            self.routine.from_output = self._from_output(variant.backward_from_output())
        self.plans: dict[tuple[Method, Types], Plans] = {}
        self._routines: dict[tuple[object, ...], Routine] = {}
        self._sections: dict[tuple[Shape, ...], Sections] = {}
        self._schedules: dict[tuple[object, ...], Schedule] = {}

    def _from_output(self, program: Program) -> Routine:
        title = f"{self.functor.name}.backward_from_output"
        return Routine(title, program, ("dy", "y"), (1,), leading=1, dys=1)

    @cached_property
    def roots(self) -> tuple[Value, ...]:
        """An element-wise formula's outputs have the shape of all its inputs, read or not."""
        roots, inputs = self.routine.program.outputs, [*map(input_at, range(len(self.names)))]
        return roots if self.variant.is_shaped else tuple(node("like", y, *inputs) for y in roots)

    @cached_property
    def views(self) -> list[View]:
        return list(map(View.of, views_in(self.roots)))

    @cached_property
    def _written_gradients(self) -> tuple[Value, ...]:
        moved = {input_at(i + 1): input_at(i) for i in range(len(self.names))}
        return substitute(self._written(self.functor.gradients), {input_at(0): DY, **moved})

    def _written(self, functor: Functor | None) -> tuple[Value, ...]:
        return functor.variant_with(self.variant.options).forward().outputs if functor else ()

    @cached_property
    def _minds_extents(self) -> bool:
        """Whether the sections depend on more than which extents are 0, 1 or equal."""
        has_length = any(value.op == "of_length" for value in walk(self.roots))
        return has_length or not all(view.is_whole for view in self.views)

    def differentiable(self, method: str, wanted: Iterable[int]) -> tuple[int, ...]:
        """The wanted inputs that have a gradient. Raises if the method cannot serve them."""
        title, wanted = f"{self.functor.name}.{method}", tuple(wanted)
        if method != "backward" and (count := len(self.routine.like)) > 1:
            raise TypeError(f"{title} needs an operator with one output, and this has {count}")
        own = tuple(place for place in wanted if place not in self.indices)
        if not own or (own != wanted and method in ("hessian", "jacobian")):
            name = self.names[min(self.indices.intersection(wanted))]
            raise ValueError(f"{title}: wrt names {name}, which is an index and has no gradient")
        return own

    def sections(self, shapes: tuple[Shape, ...]) -> Sections:
        """Raises for shapes that do not fit. A new batch size seldom needs new sections."""
        made = partial(Sections, self.functor.name, self.names, self.roots)
        extents = dict.fromkeys(n for shape in shapes for n in shape if n > 1)
        names = {} if self._minds_extents else {n: k for k, n in enumerate(extents, start=2)}
        pattern = tuple(tuple(names.get(n, n) for n in shape) for shape in shapes)
        if (sections := self._sections.get(pattern)) is None:
            sections = made(shapes, self._written_gradients)
            remember(self._sections, pattern, sections.renamed(names), _MOST_SCHEDULES)
            return sections
        return sections.renamed({k: n for n, k in names.items()})

    def schedule(self, method: Method, types: Types, shapes: tuple[Shape, ...]) -> Schedule:
        """The parts of a call on inputs of these shapes, any dy included."""
        types = types._replace(dtype=None, unrounded=())
        return self._schedules.get(key := (method, types, shapes)) or remember(
            self._schedules, key, self._schedule(method, types, shapes), _MOST_SCHEDULES
        )

    def _schedule(self, method: Method, types: Types, shapes: tuple[Shape, ...]) -> Schedule:
        (name, wanted), title = method, f"{self.functor.name}.{method.name}"
        dys = shapes[: -len(self.names)]
        sections = self.sections(shapes[len(dys) :])
        outputs, gradients = sections.shapes[sections.outputs], [sections.shapes[i] for i in wanted]
        for dy, own, expected in zip(self.dy_names, dys, outputs, strict=False):
            rules.check_dy(title, dy, own, own if may_equal(own, expected) else expected)
        start = partial(Schedule, sections, partial(self._routine_of, types), dys)
        if name == "forward":
            (schedule := start(outputs)).add_values()
        elif name == "backward_from_output":
            (schedule := start(outputs)).add_from_output()
        elif name in ("backward", "value_and_grad"):
            (schedule := start(gradients if dys else outputs + gradients)).add_gradients(wanted)
        else:
            variables, count = self._variables(title, wanted, sections)
            if name == "jacobian":
                (schedule := start([(*outputs[0], count)])).add_jacobian(variables)
            else:
                schedule = start([(count, count)])
                schedule.add_hessian(variables, title, self.routine.program.parameters)
        return schedule

    @cached_property
    def dy_names(self) -> tuple[str, ...]:
        count = len(self.routine.like)
        return ("dy",) if count == 1 else tuple(f"dy[{place}]" for place in range(count))

    def _variables(
        self, title: str, wanted: Sequence[int], sections: Sections
    ) -> tuple[dict[View, int], int]:
        """The number of each view that is one of the variables, and how many there are."""
        shapes, reads = sections.shapes, [v for each in sections.each for v in each.reads]
        views = [view for view in reads if view.place in wanted]
        if len(wanted) == 1 and len(shapes[wanted[0]]) == 1 and shapes[wanted[0]] != (UNKNOWN,):
            picked = {view: view.select(shapes[view.place]) for view in views}
            if all(set(each.shape) <= {1} for each in picked.values()):
                return {view: each.starts[0] for view, each in picked.items()}, shapes[wanted[0]][0]
        elif all(set(shapes[place]) <= {1} for place in wanted):
            return {view: wanted.index(view.place) for view in views}, len(wanted)
        listed = ", ".join(f"{self.names[place]} has shape {shapes[place]}" for place in wanted)
        raise ValueError(
            f"{title}: wrt must be one input of one axis that the formula uses only by its "
            f"elements, as in p[0], or a tuple of inputs that are single numbers; {listed}"
        )

    def _routine_of(self, types: Types, section: Section) -> Routine:
        along, traced = section.along, self.routine
        names = tuple(
            (*self.names, "a reduced value")[min(v.place, len(self.names))] for v in section.reads
        )
        key = (*map(id, section.outputs), along, names, section.gradients is None)
        if key not in self._routines:
            program = replace(traced.program, inputs=len(names), outputs=section.outputs)
            routine = Routine(traced.title, program, names, (None,) * len(section.outputs))
            routine.along, routine.approximate_in = along, traced.approximate_in
            if section.gradients:
                routine.gradients = replace(
                    program, inputs=1 + len(names), outputs=section.gradients
                )
            if written := self._written(self.functor.from_output):
                outputs = along_rows(written, has_axes=bool(along))
                routine.from_output = self._from_output(replace(program, inputs=2, outputs=outputs))
                routine.from_output.along, routine.saves_output = along, traced.saves_output
            self._routines.setdefault(key, routine)
        picks = along.picks if along else ()
        sizes = [max(section.shape[pick.axis], abs(pick.ignored or 0)) for pick in picks]
        is_long = any(size >= _EXACT_IN_SINGLE for size in sizes)
        return self._routines[key].with_types(
            **types._replace(in_double=types.in_double or is_long)._asdict()
        )
