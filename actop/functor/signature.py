"""A formula's arguments: array inputs, run-time floats, and options that select a variant."""

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_origin

import numpy as np

from actop.functor.expression import Value

RESERVED = ("dy", "out", "accumulate")
Axes: TypeAlias = int | tuple[int, ...] | None
"""The axes of a reduction. A parameter that takes all these has the kind `tuple`."""
Option: TypeAlias = str | bool | Axes
_KINDS = {kind.__name__: kind for kind in (float, int, str, bool, tuple)}
SYMBOLIC_FLOATS: set[type] = {Value}
"""The types that may stand for a float parameter whose value is not known yet."""
_ACCEPTED: dict[type, type] = {float: numbers.Real, int: numbers.Integral}
_EXPECTED = {float: "a real number", int: "an integer", str: "a string", bool: "True or False"}


class Signature:
    def __init__(self, name: str, declared: inspect.Signature) -> None:
        self.name, self.declared = name, declared
        arguments = self.declared.parameters.values()
        for argument in arguments:
            self._check_declaration(argument)
        keywords = [a for a in arguments if a.kind is a.KEYWORD_ONLY]
        self.inputs = tuple(a.name for a in arguments if a.kind is not a.KEYWORD_ONLY)
        if not self.inputs:
            raise TypeError(f"{name} needs at least one positional input")
        self.input_defaults = {
            a.name: self._input_default(a)
            for a in arguments
            if a.name in self.inputs and a.default is not a.empty
        }
        self.kinds = {a.name: self._kind(a) for a in keywords}
        self.floats = tuple(key for key, kind in self.kinds.items() if kind is float)
        self.options = tuple(key for key, kind in self.kinds.items() if kind is not float)
        self.defaults = {
            a.name: self._convert(a.name, a.default) for a in keywords if a.default is not a.empty
        }

    def _check_declaration(self, argument: inspect.Parameter) -> None:
        name = argument.name
        if name in RESERVED:
            raise TypeError(f"{self.name}: the name {name!r} is reserved; rename that argument")
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            raise TypeError(f"{self.name} must name each of its arguments, not take {argument}")

    def _input_default(self, argument: inspect.Parameter) -> float:
        """An input's default as a Python float, which never widens an array."""
        if not isinstance(argument.default, numbers.Real | np.bool_):
            raise TypeError(
                f"{self.name}: the default of the input {argument.name!r} must be a number; "
                "a parameter goes after a *, and an array is passed with each call"
            )
        return float(argument.default)

    def place(self, which: object) -> int:
        """The place of an input, given by its name or by its place."""
        if not (isinstance(which, str) or _fits(which, int)):
            raise TypeError(f"{self.name}: expected an input's name or position, not {which!r}")
        if which in self.inputs:
            return self.inputs.index(which)
        if isinstance(which, numbers.Integral) and -len(self.inputs) <= int(which) < len(
            self.inputs
        ):
            return int(which) % len(self.inputs)
        raise ValueError(
            f"{self.name} has no input {which!r}; its inputs: {', '.join(self.inputs)}"
        )

    def places(self, wrt: object) -> tuple[int, ...]:
        """The places of the inputs that `wrt` names, alone or in a tuple."""
        places = tuple(map(self.place, wrt if isinstance(wrt, tuple | list) else [wrt]))
        if len(set(places)) != len(places) or not places:
            raise ValueError(
                f"{self.name}: wrt must name one input or more, each once, not {wrt!r}"
            )
        return places

    def _kind(self, argument: inspect.Parameter) -> type:
        annotation, default = argument.annotation, argument.default
        if get_origin(annotation) is Literal:
            annotation = type(annotation.__args__[0])
        elif isinstance(annotation, str) and "Literal[" in annotation:
            annotation = argument.empty
        elif "tuple[int" in str(annotation):
            annotation = tuple
        if annotation is argument.empty:
            plain = default.item() if isinstance(default, np.generic) else default
            annotation = float if default is argument.empty else type(plain)
        # An annotation is text under `from __future__ import annotations`.
        kind = _KINDS.get(getattr(annotation, "__name__", str(annotation)))
        if kind is None:
            raise TypeError(
                f"{self.name}: {argument.name!r} must be a float, int, str or bool, "
                "or a tuple of axes"
            )
        return kind

    def _convert(self, name: str, value: object) -> Any:
        kind = self.kinds[name]
        if kind is tuple:
            return self._axes(name, value)
        if type(value) is not kind:
            if kind is float and type(value) in SYMBOLIC_FLOATS:
                return value
            if not _fits(value, kind):
                expected, got = _EXPECTED[kind], type(value).__name__
                raise TypeError(f"{self.name}: {name} must be {expected}, not {got}")
            try:
                value = kind(value)
            except OverflowError:
                raise ValueError(f"{self.name}: {name} is too large for a float") from None
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{self.name}: {name} must not be NaN")
        return value

    def _axes(self, name: str, value: Any) -> Axes:
        if isinstance(value, tuple | list) and all(_fits(each, int) for each in value):
            return tuple(map(int, value))
        if value is None or _fits(value, int):
            return None if value is None else int(value)
        raise TypeError(
            f"{self.name}: {name} must be an integer, a tuple of integers or None, not {value!r}"
        )

    def bind(
        self, names: tuple[str, ...], arrays: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Sorts a call's arguments into the arrays called `names` and every parameter's value."""
        parameters = dict(self.defaults)
        missing = names[len(arrays) :]
        for name, value in keywords.items():
            if name in self.kinds:
                parameters[name] = self._convert(name, value)
            elif name in names and name not in missing:
                raise TypeError(f"{self.name} got two values for {name!r}")
            elif name not in missing:
                known = ", ".join(self.kinds) or "none"
                raise TypeError(f"{self.name} has no parameter {name!r}; its parameters: {known}")
        count, named = len(arrays), {**self.input_defaults, **keywords}
        arrays += tuple(named[name] for name in missing if name in named)
        if len(arrays) != len(names):
            count += len(keywords.keys() & missing)
            hint = "; parameters are keywords" if self.kinds and not missing else ""
            raise TypeError(f"{self.name} takes ({', '.join(names)}), got {count} arrays{hint}")
        if len(parameters) != len(self.kinds):
            absent = ", ".join(name for name in self.kinds if name not in parameters)
            raise TypeError(f"{self.name} needs a value for {absent}")
        return arrays, parameters


def _fits(value: object, kind: type) -> bool:
    if isinstance(value, bool | np.bool_):
        return kind is bool
    return isinstance(value, _ACCEPTED.get(kind, kind))
