"""A program with the rules that make it a function of arrays."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from actop.arrays.execute import Plans
from actop.functor.adjoint import push_forward
from actop.functor.axis import COUNT, Along, skipping
from actop.functor.derive import ONE, shared_slope
from actop.functor.expression import ON_TENSORS, decided, input_at, parameter_at, substitute, where
from actop.functor.functor import Variant
from actop.functor.lower import lower
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.functor.program import Program
from actop.functor.rescue import with_rescues
from actop.launch.memo import remember

_MODEST = 256  # a factor that leaves a flushed number below 1e-35


class Types(NamedTuple):
    """Where a routine departs from the types and shapes that its formula and inputs give."""

    dtype: str | None = None  # replaces the promoted one, for inputs widened on their way here
    in_double: bool = False  # for a number that float32 cannot hold
    magnifies: bool = False  # for a parameter that could bring a flushed number back into view
    unrounded: tuple[int, ...] = ()  # the outputs to give in float64
    is_spelled: bool = False  # whether the arrays' own library computes it, an operation at a time


@dataclass(eq=False)
class Routine:
    """An operator's forward, its backward, or a further derivative of either."""

    title: str  # for errors
    program: Program
    names: tuple[str, ...]
    # For each output, the input whose shape and dtype it has, or None for the broadcast ones.
    like: tuple[int | None, ...] = (None,)
    # This many inputs come first and have no say in shape or dtype: gradients and tangents.
    leading: int = 0
    dys: int = 0  # how many of those are a caller's `dy`, each the output's shape or a scalar
    approximate_in: tuple[str, ...] = ()  # the dtypes in which it may use short forms
    from_output: Routine | None = None  # the backward that needs only the output, if any
    saves_output: bool = False  # whether autograd prefers that one
    types: Types = field(default_factory=Types)
    along: Along | None = None  # if it reduces along an axis
    gradients: Program | None = None  # of all inputs, if they are written out and not derived
    variant: Variant | None = None  # of the operator whose forward it is

    plans: Plans = field(default_factory=Plans, init=False)  # of calls of the routine alone
    _plans_within: dict[Hashable, Plans] = field(default_factory=dict, init=False)
    _lowered: dict[tuple[str, bool, bool], Program] = field(default_factory=dict, init=False)
    _retyped: dict[Types, Routine] = field(default_factory=dict, init=False)
    _parts: dict[tuple[int, ...], Routine] = field(default_factory=dict, init=False)
    _backwards: dict[tuple[int, ...], Routine] = field(default_factory=dict, init=False)
    _with_gradients: dict[object, Routine] = field(default_factory=dict, init=False)
    partials: dict[object, tuple[Routine, list[int]]] = field(default_factory=dict, init=False)
    _tangents: dict[tuple[int, ...], Routine] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        program, operands = self.program, self.program.arithmetic_operands()
        self._factors = [i for i in range(program.parameters) if parameter_at(i) in operands]
        # Parameters of the operators that the formula calls, as in softplus(x, beta=1e39).
        passed = {arg for value in program.nodes() if value.op == "call" for arg in value.args}
        self._constants = [value.payload for value in passed & operands if value.op == "constant"]
        self._asks_for_double = program.asks_for_double()
        self._asks_for_library = ON_TENSORS in set(program.nodes())

    @property
    def per_row(self) -> tuple[int, ...]:
        """The outputs that have one value for each row, before any sum over the rows."""
        return self.along.row_outputs if self.along else ()

    @cached_property
    def has_rescues(self) -> bool:
        """Whether plain arithmetic could lose one of its slopes."""
        return any(value.op == "rarely" for value in with_rescues(self.program, SINGLE).nodes())

    @cached_property
    def with_mask(self) -> Routine:
        """The routine with one more input, true where reductions and sums skip an element."""
        program, is_masked = self.program, input_at(self.program.inputs) != 0
        count, *values = skipping([COUNT, *program.outputs], is_masked)
        outputs = tuple(
            y if like is None else where(count == 0 if j in self.per_row else is_masked, 0, y)
            for j, (y, like) in enumerate(zip(values, self.like, strict=True))
        )
        program = replace(program, inputs=program.inputs + 1, outputs=outputs)
        return replace(self, program=program, names=(*self.names, "mask"), variant=None)

    def plans_within(self, key: Hashable) -> Plans:
        """The plans of a larger operation that ends in this routine. `key` says all else of it."""
        plans = self._plans_within.get(key)
        return remember(self._plans_within, key, Plans()) if plans is None else plans

    def precision(self, dtype: str) -> Precision:
        """The precision in which a call with this promoted dtype computes."""
        return DOUBLE if dtype == "float64" or self.types.in_double else SINGLE

    def with_types(self, **changes: Any) -> Routine:
        types = self.types._replace(**changes)
        if types == self.types:
            return self
        if types not in self._retyped:
            from_output = self.from_output and self.from_output.with_types(**changes)
            routine = replace(self, types=types, from_output=from_output)
            if types.in_double or types.unrounded:
                routine.approximate_in = ()
            self._retyped.setdefault(types, routine)
        return self._retyped[types]

    def for_parameters(self, parameters: tuple[float, ...]) -> Routine:
        """This routine, in float64 if it asks for that, or float32 cannot hold a parameter."""
        factors = [*self._constants, *[parameters[index] for index in self._factors]]
        is_held = all(map(SINGLE.holds, factors)) and not self._asks_for_double
        routine = self if is_held else self.with_types(in_double=True)
        are_modest = (1 / _MODEST <= abs(each) <= _MODEST or each == 0 for each in factors)
        may_flush = not self.program.flushes or all(are_modest)  # each test is a compiler's guard
        return routine if may_flush else routine.with_types(magnifies=True)

    def lowered(
        self, dtype: str, *, on_tensors: bool = False, approximately: bool = False
    ) -> Program:
        """The program in a kernel's operations, for a call whose inputs promote to `dtype`."""
        on_tensors &= self._asks_for_library  # or the others would be lowered twice
        key = dtype, on_tensors, approximately
        if key not in self._lowered:
            self._lowered[key] = lower(
                replace(self.program, flushes=False) if self.types.magnifies else self.program,
                self.precision(dtype),
                dtype,
                on_tensors=on_tensors,
                approximately=approximately,
            )
        return self._lowered[key]

    def only(self, outputs: tuple[int, ...]) -> Routine:
        """The routine with just these outputs."""
        if outputs not in self._parts:
            like = tuple(self.like[place] for place in outputs)
            types = self.types._replace(unrounded=())
            part = replace(self, program=self.program.only(outputs), like=like, types=types)
            if self.along:
                part.along = self.along._replace(row_outputs=places_of(outputs, self.per_row))
            self._parts.setdefault(outputs, part)
        return self._parts[outputs]

    def backward(self, wanted: tuple[int, ...]) -> Routine:
        """The routine from a gradient per output, and the inputs, to the wanted gradients."""
        if wanted not in self._backwards:
            count = len(self.like)
            names = ("dy",) if count == 1 else tuple(f"dy[{place}]" for place in range(count))
            like = tuple(count + index for index in wanted)
            written = self.gradients and self.gradients.only(wanted)
            program = written or self.program.pull_back(wanted, self.along)
            routine = self._derived("backward", program, names, like)
            if along := self.along:
                outputs = places_of(wanted, along.row_inputs)
                routine.along = along.after(count, along.row_outputs)._replace(row_outputs=outputs)
            routine.dys = 0 if self.leading else count  # only autograd goes beyond the first
            if self.approximate_in and routine.dys:
                # In float16 they would cost gelu 1.17 ULP where its slope passes through zero.
                routine.approximate_in = ("bfloat16",)
            self._backwards.setdefault(wanted, routine)
        return self._backwards[wanted]

    def with_gradients(self, wanted: tuple[int, ...], of_rows: tuple[int, ...]) -> Routine:
        """The routine for the one output, and then the wanted gradients of its sum.

        Those of `of_rows`, which are the same along a row, are taken in forward mode if the output
        has one value for each row. A sum's derivatives then take no pass of their own.
        """
        of_rows = of_rows if self.per_row else ()
        if (wanted, of_rows) not in self._with_gradients:
            (y,), along = self.program.outputs, self.along
            others = tuple(place for place in wanted if place not in of_rows)
            moved = {input_at(i + 1): input_at(i) for i in range(self.program.inputs)}
            gradients = substitute(
                self.backward(others).program.outputs, {input_at(0): ONE, **moved}
            )
            found = dict(zip(others, decided(gradients, {}), strict=True))
            for place in of_rows:
                (found[place],) = push_forward([y], {input_at(place): ONE}, shared_slope)
            program = replace(self.program, outputs=(y, *(found[place] for place in wanted)))
            title, like = f"{self.title}.value_and_grad", (None, *wanted)
            routine = Routine(title, program, self.names, like, types=self.types)
            routine.approximate_in = self.backward(others).approximate_in
            if along:
                rows = tuple(sorted({*along.row_inputs, *of_rows}))
                outputs = *along.row_outputs, *(1 + j for j in places_of(wanted, rows))
                routine.along = along._replace(row_inputs=rows, row_outputs=outputs)
            self._with_gradients.setdefault((wanted, of_rows), routine)
        return self._with_gradients[wanted, of_rows]

    def tangent(self, moving: tuple[int, ...]) -> Routine:
        """The routine from a tangent per moving input, and the inputs, to the outputs' tangents."""
        if moving not in self._tangents:
            like = tuple(None if index is None else len(moving) + index for index in self.like)
            names = ("tangent",) * len(moving)
            routine = self._derived("tangent", self.program.push_forward(moving), names, like)
            if along := self.along:
                routine.along = along.after(len(moving), places_of(moving, along.row_inputs))
            self._tangents.setdefault(moving, routine)
        return self._tangents[moving]

    def _derived(
        self, what: str, program: Program, names: tuple[str, ...], like: tuple[int | None, ...]
    ) -> Routine:
        title, leading = f"{self.title}.{what}", len(names) + self.leading
        types = self.types._replace(unrounded=())
        return Routine(title, program, names + self.names, like, leading, types=types)


def places_of(entries: Sequence[int], among: Collection[int]) -> tuple[int, ...]:
    """The places of those entries that are among the others."""
    return tuple(place for place, entry in enumerate(entries) if entry in among)
