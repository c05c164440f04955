"""A program with the rules that make it a function of arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from actop.functor.expression import parameter_at
from actop.functor.lower import lower
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.functor.program import Program
from actop.launch.native.replay import OneLaunch

Shortcut: TypeAlias = OneLaunch | Callable[[tuple[float, ...], tuple[Any, ...], Any, int], Any]
"""A checked and planned call, in a form that `replay` can repeat."""


class Types(NamedTuple):
    """Where a method departs from the types that its inputs promote to."""

    dtype: str | None = (
        None  # in place of the promoted one, for inputs that were widened to get here
    )
    in_double: bool = False  # for a number that float32 cannot hold
    unrounded: tuple[int, ...] = ()  # the outputs to give in float64


@dataclass(eq=False)
class Method:
    """An operator's forward, its backward, or a further derivative of either."""

    title: str  # for errors
    program: Program
    names: tuple[str, ...]
    # For each output, the input whose shape and dtype it has, or None for the broadcast ones.
    like: tuple[int | None, ...] = (None,)
    # This many inputs come first and have no say in shape or dtype: gradients and tangents.
    leading: int = 0
    approximate_in: tuple[str, ...] = ()  # the dtypes in which it may use short forms
    from_output: Method | None = None  # the backward that needs only the output, if any
    saves_output: bool = False  # whether autograd prefers that one
    types: Types = field(default_factory=Types)

    shortcuts: dict[object, Shortcut] = field(default_factory=dict, init=False)  # by fingerprint
    calls: dict[object, Any] = field(default_factory=dict, init=False)  # by layouts
    _lowered: dict[tuple[Precision, bool], Program] = field(default_factory=dict, init=False)
    _retyped: dict[Types, Method] = field(default_factory=dict, init=False)
    _backwards: dict[tuple[int, ...], Method] = field(default_factory=dict, init=False)
    _tangents: dict[tuple[int, ...], Method] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        program, operands = self.program, self.program.arithmetic_operands()
        self._factors = [i for i in range(program.parameters) if parameter_at(i) in operands]
        # Parameters of the operators that the formula calls, as in softplus(x, beta=1e39).
        passed = {arg for value in program.nodes() if value.op == "call" for arg in value.args}
        self._constants = [value.payload for value in passed & operands if value.op == "constant"]

    def precision(self, dtype: str) -> Precision:
        """What a call with this promoted dtype computes in."""
        return DOUBLE if dtype == "float64" or self.types.in_double else SINGLE

    def with_types(self, **changes: Any) -> Method:
        types = self.types._replace(**changes)
        if types == self.types:
            return self
        if types not in self._retyped:
            from_output = self.from_output and self.from_output.with_types(**changes)
            method = replace(self, types=types, from_output=from_output)
            if types.in_double or types.unrounded:
                method.approximate_in = ()
            self._retyped.setdefault(types, method)
        return self._retyped[types]

    def for_parameters(self, parameters: tuple[float, ...]) -> Method:
        """This method, in float64 if it computes with a parameter that float32 cannot hold."""
        factors = [*self._constants, *[parameters[index] for index in self._factors]]
        return self if all(map(SINGLE.holds, factors)) else self.with_types(in_double=True)

    def for_inputs(self, inputs: tuple[Any, ...]) -> Method:
        """This method, in float64 if one of the inputs is a number too large for float32."""
        is_huge = (
            isinstance(v, int | float) and abs(v) > 1 and not SINGLE.holds(v) for v in inputs
        )
        return self.with_types(in_double=True) if any(is_huge) else self

    def lowered(self, precision: Precision, *, approximately: bool) -> Program:
        key = precision, approximately
        if key not in self._lowered:
            self._lowered[key] = lower(self.program, precision, approximately=approximately)
        return self._lowered[key]

    def backward(self, wanted: tuple[int, ...]) -> Method:
        """Gradients of the wanted inputs, from a gradient per output and then the inputs."""
        if wanted not in self._backwards:
            count = len(self.like)
            names = ("dy",) if self.like == (None,) else ("gradient",) * count
            like = tuple(count + index for index in wanted)
            method = self._derived("backward", self.program.pull_back(wanted), names, like)
            if self.approximate_in and not self.leading:  # a first derivative
                # In float16 they would cost gelu 1.17 ULP where its slope passes through zero.
                method.approximate_in = ("bfloat16",)
            self._backwards.setdefault(wanted, method)
        return self._backwards[wanted]

    def tangent(self, moving: tuple[int, ...]) -> Method:
        """Tangents of the outputs, from a tangent per moving input and then the inputs."""
        if moving not in self._tangents:
            like = tuple(None if index is None else len(moving) + index for index in self.like)
            names = ("tangent",) * len(moving)
            method = self._derived("tangent", self.program.push_forward(moving), names, like)
            self._tangents.setdefault(moving, method)
        return self._tangents[moving]

    def _derived(
        self, what: str, program: Program, names: tuple[str, ...], like: tuple[int | None, ...]
    ) -> Method:
        title, leading = f"{self.title}.{what}", len(names) + self.leading
        types = self.types._replace(unrounded=())
        return Method(title, program, names + self.names, like, leading, types=types)
