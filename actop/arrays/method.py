"""A program with the rules that make it a function of arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from actop.functor.lower import lower
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.launch.native.replay import OneLaunch

Shortcut: TypeAlias = OneLaunch | Callable[[tuple[float, ...], tuple[Any, ...], Any, int], Any]
"""A checked and planned call, in a form that `replay` can repeat."""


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

    shortcuts: dict[object, Shortcut] = field(default_factory=dict)  # by fingerprint
    calls: dict[object, Any] = field(default_factory=dict)  # by layouts
    _lowered: dict[tuple[Precision, bool], Program] = field(default_factory=dict)
    _backwards: dict[tuple[int, ...], Method] = field(default_factory=dict)
    _tangents: dict[tuple[int, ...], Method] = field(default_factory=dict)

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
        return Method(
            f"{self.title}.{what}", program, names + self.names, like, len(names) + self.leading
        )
