"""A layer's `activation` argument, or attention's `score`, taken apart."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from actop.activations.catalogue import get
from actop.operator import Operator, activation, bind, functor_of
from actop.ops.epilogue import Epilogue
from actop.ops.formula.bound import Bound

ActivationLike: TypeAlias = Operator | str | Callable[..., Any] | None
FIXED = frozenset({type(None), str, Operator})  # those that cannot change or hold arrays


class Applied(NamedTuple):
    operator: Operator | None
    parameters: dict[str, Any]
    further: dict[str, Any]  # the inputs after the first, which is the sum
    role: str = "activation"  # the argument's name

    @classmethod
    def of(cls, title: str, given: ActivationLike, role: str = "activation") -> Applied:
        if given is None:
            return cls(None, {}, {})
        keywords: dict[str, Any] = {}
        if isinstance(given, partial) and _has_signature(given.func):
            if given.args:
                raise TypeError(
                    f"{title}: the sum is the {role}'s first input, "
                    "so a partial must bind the rest by keyword"
                )
            keywords, given = given.keywords, given.func
        operator = _operator(f"{title}: {role}", given, is_alone=not keywords)
        signature = functor_of(operator).signature
        (_, *rest), parameters = signature.bind(signature.inputs, (None,), keywords)
        return cls(operator, parameters, dict(zip(signature.inputs[1:], rest, strict=True)), role)

    def bound(self, title: str) -> Bound | None:
        if self.operator is None:
            return None
        bound = bind(self.operator, "forward", self.parameters)
        if not isinstance(bound, Bound) or bound.count > 1:
            advice = ": call it on the layer's result" if self.role == "activation" else ""
            raise TypeError(
                f"{title}: the {self.role} must be element-wise with one output, "
                f"and {bound.title} is not{advice}"
            )
        return bound

    def epilogue(
        self,
        title: str,
        addends: tuple[str, ...] = (),
        scale: complex = 1.0,
        out_scale: complex = 0.0,
    ) -> Epilogue:
        bound = self.bound(title)
        return Epilogue(title, bound, bound.parameters if bound else (), addends, scale, out_scale)


def _has_signature(function: object) -> bool:
    """Whether a function's arguments are a formula's. PyTorch's have options, such as `inplace`."""
    is_formula = inspect.isfunction(function) and not str(function.__module__).startswith("torch.")
    return is_formula or isinstance(function, Operator)


def _operator(name: str, given: Any, *, is_alone: bool) -> Operator:
    """A function is traced at every call, so that it may capture values that change."""
    if isinstance(given, Operator):
        return given
    if isinstance(given, str):
        return get(given)
    if not callable(given):
        kinds = "an operator, a name, a formula or a partial of one"
        raise TypeError(f"{name} must be {kinds}, not {type(given).__name__}")
    given = getattr(given, "py_func", given)  # of an @njit one, its Python
    if is_alone and not (inspect.isfunction(given) and given.__code__.co_argcount == 1):
        return activation(lambda z: given(z))  # a ufunc, a module, or a function with options
    return activation(given)
