"""A Python formula with its derivative overrides, traced once per variant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal

from actop.functor import recompiles
from actop.functor.axis import (
    as_indexing,
    broadcast_with,
    is_shaped,
    reduces,
    without_idle_shapes,
    without_marks,
)
from actop.functor.derive import ONE, gradient, slope
from actop.functor.diverted import with_scipy
from actop.functor.draws import without_draws
from actop.functor.dtypes import over_dtypes
from actop.functor.element import Element, gradients_enabled, torch_calls, unwrap
from actop.functor.expression import (
    ON_TENSORS,
    TRUE,
    Value,
    decided,
    input_at,
    node,
    number,
    parameter_at,
    size_limit,
    substitute,
    walk,
)
from actop.functor.lengths import Question, answering, length_in_trace
from actop.functor.program import Program
from actop.functor.signature import Signature
from actop.functor.snapshot import snapshot
from actop.functor.views import ONLY_INPUTS, View, indexed, is_view, split

Formula = Callable[..., Any]
Role = Literal["value", "derivative", "derivative_from_output"]
_being_traced: ContextVar[tuple[object, ...]] = ContextVar("being_traced", default=())


@dataclass(frozen=True)
class Rule:
    """A condition on an operator's parameters, and its wording for an error."""

    text: str
    holds: Callable[..., bool]


class Functor:
    """An operator's formulas, frozen at first use so that no later change reaches a result."""

    def __init__(self, name: str, declared: inspect.Signature) -> None:
        self.name = name
        self.signature = Signature(name, declared)
        self.formulas: dict[Role, Formula] = {}
        self.rules: dict[Role, Rule] = {}
        self.is_builtin = self.used = False
        self.saves_output = False  # whether autograd keeps the output rather than the input
        # Along an axis a gradient is not dy times a slope. A built-in may write these out whole:
        self.gradients: Functor | None = None  # of dy and the inputs
        self.from_output: Functor | None = None  # of dy and y
        # Maps a fake quantizer's options to (step and zero point, first level, last level).
        self.grid: Callable[..., tuple[Program, int, int]] | None = None
        self.origin: tuple[Functor, int] | None = None  # a slope's parent functor and input
        self.variants: dict[tuple[Any, ...], Variant] = {}

    def slope(self, place: int) -> Functor:
        """The slope of each element with respect to an input, as a functor of its own."""
        suffix = f"_{self.signature.inputs[place]}" if place else ""
        derived = Functor(f"{self.name}_grad{suffix}", self.signature.declared)
        derived.origin = self, place
        derived.rules = {role: rule for role, rule in self.rules.items() if role == "value"}
        if len(self.signature.defaults) == len(self.signature.kinds):
            self.variant(self.signature.defaults).check_has_slope()
        return derived

    def freeze(self, *, has_variants: bool) -> None:
        """Copies the globals and closures of the formulas that may be traced later."""
        if not (self.used or self.is_builtin):
            pending = [role for role in self.formulas if has_variants or role != "value"]
            self.formulas = self.formulas | {
                role: snapshot(self.formulas[role]) for role in pending
            }
        self.used = True

    def override(self, role: Role, formula: Formula) -> None:
        if self.is_builtin or self.origin:
            kind = "built in" if self.is_builtin else "derived"
            raise TypeError(f"{self.name} is {kind}; wrap it in an activation to change its {role}")
        if self.used:
            raise ValueError(f"{self.name} has already been used; define its {role} before that")
        inputs = self.signature.inputs
        if role == "derivative_from_output" and len(inputs) > 1:
            raise TypeError(
                f"{self.name} has several inputs, so its output cannot give their slopes"
            )
        try:
            inspect.signature(formula).bind(*inputs, **_accepted(formula, self.signature.kinds))
        except TypeError as error:
            raise TypeError(f"the {role} of {self.name} must take its arguments: {error}") from None
        self.formulas = self.formulas | {role: formula}

    def check(self, role: Role, parameters: Mapping[str, Any]) -> None:
        rule = self.rules.get(role)
        if rule and not rule.holds(**parameters):
            given = ", ".join(f"{name}={value!r}" for name, value in parameters.items())
            raise ValueError(f"{self.name} needs {rule.text}; got {given}")

    @property
    def flushes(self) -> bool:
        """Whether subnormals may be flushed: a sweep of every input showed only tiny losses."""
        return self.is_builtin and len(self.signature.inputs) == 1

    @property
    def has_backward_from_output(self) -> bool:
        return "derivative_from_output" in self.formulas or self.from_output is not None

    def has_slope_from_output(self, parameters: Mapping[str, Any]) -> bool:
        rule = self.rules.get("derivative_from_output")
        return "derivative_from_output" in self.formulas and (not rule or rule.holds(**parameters))

    def variant(self, parameters: Mapping[str, Any]) -> Variant:
        return self.variant_with(tuple([parameters[name] for name in self.signature.options]))

    def variant_with(self, key: tuple[Any, ...]) -> Variant:
        return self.variants.get(key) or self.variants.setdefault(key, Variant(self, key))

    def traced(
        self, parameters: Mapping[str, Any], length_of: Callable[[View], int] | None = None
    ) -> Variant:
        """The variant for these parameters, and for the lengths that the formula asks for."""
        variant = self.variant(parameters)
        while (view := variant.question()) is not None:
            if length_of is None:
                raise TypeError(
                    f"{self.name} unpacks or measures {self.signature.inputs[view.place]}, "
                    "so it can only be called directly, on arrays"
                )
            variant = self.variant_with((*variant.key, (*view, length_of(view))))
        return variant

    def inline(self, inputs: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
        """Applies this functor to the nodes of another formula that is being traced."""
        if not any(isinstance(value, Value) for value in parameters.values()):
            self.check("value", parameters)
        floats = (parameters[name] for name in self.signature.floats)
        args = tuple(map(number, (*inputs, *floats)))

        def length_of(view: View) -> int:
            return length_in_trace(reduce(indexed, view.chain, args[view.place]))

        variant = self.traced(parameters, length_of)
        ys = variant.apply(args)
        if ys[0].op == "total":
            raise TypeError(f"inside an activation, {self.name} needs reduction='none'")
        if not variant.is_shaped:
            ys = tuple(broadcast_with(y, args) for y in ys)
        return ys if variant.returns_tuple else ys[0]


class Variant:
    """A functor with its int, string and bool parameters fixed, and any lengths that it asks for.

    Its key is the parameters' values, and then (place, chain, length) for each such view.
    """

    def __init__(self, functor: Functor, key: tuple[Any, ...]) -> None:
        signature, count = functor.signature, len(functor.signature.options)
        self.functor, self.key, self.options = functor, key, (options := key[:count])
        self.lengths = {View(place, chain): length for place, chain, length in key[count:]}
        self._inputs = tuple(map(input_at, range(len(signature.inputs))))
        self._floats = tuple(map(parameter_at, range(len(signature.floats))))
        self._leaves = (*self._inputs, *self._floats)
        self._keywords: dict[str, Any] = dict(
            zip((*signature.floats, *signature.options), (*self._floats, *options), strict=True)
        )
        self.traces: dict[Role, tuple[Value, ...]] = {}
        # On Python 3.11 a cached_property would hold one lock, for all variants, during a trace.
        self._question: View | None = None
        self._is_shaped: bool | None = None

    def question(self) -> View | None:
        """Traces the formula, or gives the view whose length it needs first."""
        if "value" not in self.traces and self._question is None:
            try:
                roots = self._trace("value")
            except Question as question:
                self._question = question.view
                return question.view
            if not self.functor.origin:
                recompiles.note(self.functor.formulas["value"], self.key, roots)
        return self._question

    def forward(self) -> Program:
        """The formula as a program, which still tells of shapes if the variant `is_shaped`."""
        for role in self.functor.formulas:  # now, so that a faulty override fails at once
            self._trace(role)
        ys = self.apply(self._leaves)
        ys = ys if self.is_shaped else without_marks(ys)  # which a stored trace may hold
        return Program(len(self._inputs), len(self._floats), ys, self.functor.flushes)

    def check_has_slope(self) -> None:
        """Raises unless the formula is element-wise with one output. This does not freeze it."""
        ys = self.traces.get("value", ())
        if not ys and not self.functor.origin:
            with suppress(Exception, Question):  # it may not be complete: its first call will tell
                ys = self._run("value", self.functor.formulas["value"])
        if reduces(ys):
            raise TypeError(
                f"{self.functor.name} reduces along an axis, so an element has no slope of its "
                "own: use backward"
            )
        if len(ys) > 1:
            raise TypeError(
                f"{self.functor.name} has {len(ys)} outputs, and grad needs one: "
                "use backward, or wrap it in an activation that returns one"
            )

    def backward_from_output(self) -> Program:
        """The program that gives an element-wise formula's dx from (dy, y)."""
        (from_y,) = substitute(self._trace("derivative_from_output"), {input_at(0): input_at(1)})
        return Program(2, len(self._floats), (gradient(input_at(0), from_y),), self.functor.flushes)

    def apply(self, args: tuple[Value, ...]) -> tuple[Value, ...]:
        bodies = substitute(self._values(), dict(zip(self._leaves, args, strict=True)))
        if "derivative" in self.functor.formulas:
            return (node("call", *bodies, *args, payload=self),)
        return bodies

    def partial(self, index: int, args: tuple[Value, ...]) -> Value:
        """The slope of a call with respect to one argument: an input, or a float parameter."""
        if index < len(self._inputs):
            return self._at(args, self._trace("derivative")[index])
        parameter = self._floats[index - len(self._inputs)]
        return self._at(args, slope(self._values()[0], parameter))

    @property
    def returns_tuple(self) -> bool:
        """Whether the formula returns a tuple. A tuple of one is traced as a "lone" root."""
        first, *others = self._trace("value")
        return bool(others) or first.op == "lone"

    @property
    def is_shaped(self) -> bool:
        if self._is_shaped is None:
            self._is_shaped = is_shaped(self._trace("value"))
        return self._is_shaped

    def _values(self) -> tuple[Value, ...]:
        ys = self._trace("value")
        return ys[0].args if ys[0].op == "lone" else ys

    def _at(self, args: tuple[Value, ...], expression: Value) -> Value:
        return substitute([expression], dict(zip(self._leaves, args, strict=True)))[0]

    def _trace(self, role: Role) -> tuple[Value, ...]:
        """A formula's graph, traced without a lock. If threads race, the first result stays."""
        if role not in self.traces:
            functor = self.functor
            if (self, role) in _being_traced.get():
                raise TypeError(f"{functor.name} calls itself without end")
            if functor.origin:
                graph = functor.origin[0].variant_with(self.key)._slope(functor.origin[1])
            else:
                graph = self._run(role, functor.formulas[role])
            functor.freeze(has_variants=bool(self.key))
            self.traces.setdefault(role, graph)
        return self.traces[role]

    def _slope(self, place: int) -> tuple[Value, ...]:
        ys, x = self.forward().outputs, self._inputs[place]
        self.check_has_slope()
        if any(value.op == "index" and value.args[0] is x for value in walk(ys)):
            raise TypeError(
                f"{self.functor.name} indexes {self.functor.signature.inputs[place]}, so an "
                "element has no one slope for it: use jacobian or backward"
            )
        with size_limit(applies=False):
            slopes = (gradient(ONE, slope(without_marks(ys)[0], x), x),)
            return as_indexing(slopes, ys) if self.is_shaped else slopes

    def _run(self, role: Role, formula: Formula) -> tuple[Value, ...]:
        token = _being_traced.set((*_being_traced.get(), (self, role)))
        try:
            what = self.functor.name if role == "value" else f"the {role} of {self.functor.name}"
            trace = partial(over_dtypes, partial(self._run_once, role, what, formula))
            trace = trace if self.functor.is_builtin else partial(with_scipy, trace)
            with gradients_enabled():
                return trace() if self.functor.is_builtin else without_draws(what, formula, trace)
        finally:
            _being_traced.reset(token)

    def _run_once(self, role: Role, what: str, formula: Formula) -> tuple[Value, ...]:
        # Leaves of this run's own, so that an element captured from another formula shows.
        leaves = {leaf: node("placeholder", payload=object()) for leaf in self._leaves}
        inputs: list[Any] = [leaves[leaf] for leaf in self._inputs]
        keywords: dict[str, Any] = {k: leaves.get(v, v) for k, v in self._keywords.items()}
        if not self.functor.is_builtin:  # built-ins are written on bare nodes
            inputs = [Element(value) for value in inputs]
            keywords |= {
                k: Element(keywords[k], is_python=True) for k in self.functor.signature.floats
            }
        places = {leaves[leaf]: place for place, leaf in enumerate(self._inputs)}
        with size_limit(), torch_calls() as called, answering(places, self.lengths) as inquiry:
            result = formula(*inputs, **_accepted(formula, keywords))
        with size_limit(applies=False):
            roots = [number(unwrap(each)) for each in self._results(role, what, result)]
            values = substitute(roots, {own: leaf for leaf, own in leaves.items()})
            values = decided(values, {ON_TENSORS: TRUE}) if called else values
            if not reduces(values) and (inquiry.has_indexed or is_shaped(values)):
                values = as_indexing(values, values)
            values = without_idle_shapes(values)
        if len(self.functor.formulas) > 1 and is_shaped(values):
            does = "reduces along an axis" if reduces(values) else "indexes an input"
            raise TypeError(
                f"{what} {does}, and a derivative is the slope of one element: "
                "give it to an element-wise operator, and call that in this one"
            )
        if any(value.op == "placeholder" for value in walk(values)):
            raise TypeError(f"{what} uses an element of another activation: pass it as an input")
        _check_views(values)
        is_lone = role == "value" and isinstance(result, tuple) and len(result) == 1
        return (node("lone", *values),) if is_lone else values

    def _results(self, role: Role, what: str, result: Any) -> tuple[Any, ...]:
        results = result if isinstance(result, tuple) else (result,)
        count = len(self._inputs) if role == "derivative" else 1
        expected = "one value" if count == 1 else f"a tuple of {count} slopes, one per input"
        if role == "value":
            count, expected = max(1, len(results)), "one value, or a tuple of values"
        if len(results) != count or any(r is None or type(r) in (tuple, list) for r in results):
            raise TypeError(f"{what} must return {expected}")
        if role == "value" and count > 1 and len(self.functor.formulas) > 1:
            raise TypeError(
                f"{what} has several outputs, so it takes no derivative: "
                "give that to an operator with one output, and call it in this one"
            )
        return results


def _check_views(roots: tuple[Value, ...]) -> None:
    """Raises if an operator that the formula calls has been given a computed value to index."""
    for value in walk(roots):
        if value.op == "index" and split(value)[0].op != "input":
            raise TypeError(ONLY_INPUTS)
        if value.op == "is_picked" and not is_view(value.args[1]):
            raise TypeError("in an activation, the index of a gather must be an integer input")


def _accepted(formula: Formula, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that a formula declares, since an override may leave some out."""
    declared = inspect.signature(formula).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in declared.values()):
        return dict(parameters)
    return {name: value for name, value in parameters.items() if name in declared}
