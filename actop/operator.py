"""Operator: a functor as the user calls it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar

from numpy import ndarray, ufunc

from actop.arrays.execute import ShortPath
from actop.arrays.method import Method
from actop.functor.element import Element, unwrap
from actop.functor.expression import Value
from actop.functor.functor import Formula, Functor, Role, Variant
from actop.interop import pickling, tokens
from actop.interop.request import Request
from actop.interop.route import load, route
from actop.launch.native import call_slot

F = TypeVar("F", bound=Formula)
_ROLES = ("forward", "backward", "backward_from_output")
_PLAIN = (float, str, int, bool)
_MOST_REQUESTS = 256
_SYMBOLS = frozenset({Element, Value})  # what the formulas of users and of the catalogue run on


def _public_method(role: str, doc: str) -> Callable[..., Any]:
    """One of an operator's three methods."""

    def method(
        self: Operator, /, *arrays: Any, out: Any = None, accumulate: bool = False, **keywords: Any
    ) -> Any:
        is_numpy = arrays and type(arrays[0]) is ndarray
        if not is_numpy and "torch" in modules and modules["torch"].compiler.is_dynamo_compiling():
            from actop.interop.torch_dynamo import traced_call

            return traced_call(self._token, role, arrays, out, accumulate, keywords)
        if keywords or (y := ShortPath.replay(self._usual[role], arrays, out, accumulate)) is None:
            return self._call(role, arrays, out, accumulate, keywords)
        return y

    method.__name__, method.__qualname__, method.__doc__ = role, f"Operator.{role}", doc
    return method


class Operator:
    """An element-wise function and its gradients, on any array that actop knows.

    Make one with `actop.activation`. All three methods take the operator's parameters as keywords,
    `out=` for an array to write to, and `accumulate=True` to add to that array instead.
    """

    __name__: str

    def __init__(self, formula: Formula) -> None:
        if isinstance(formula, Operator) or not callable(formula):
            raise TypeError(f"an activation is made from a function, not {type(formula).__name__}")
        name = getattr(formula, "__name__", type(formula).__name__)
        functor = Functor(name, inspect.signature(formula))
        functor.formulas["value"] = formula
        module = getattr(formula, "__module__", "")
        self._adopt(functor, getattr(formula, "__qualname__", name), module, formula.__doc__)

    def _adopt(self, functor: Functor, qualname: str, module: str, doc: str | None) -> None:
        self._functor, self.__name__, self.__qualname__ = functor, functor.name, qualname
        self.__module__, self.__doc__ = module, doc
        self.__signature__ = _public_signature(functor.signature.declared)
        self._saves_output = False
        self._methods: dict[Variant, Method] = {}
        self._requests: dict[object, Request] = {}  # by role and keywords
        # What `replay` needs for a call without keywords, by role.
        self._usual: dict[str, tuple[object, ...]] = dict.fromkeys(_ROLES, ({}, ()))
        self._usual_forward = self._usual["forward"]  # the same, for the call slot
        self._token = tokens.issue(self)

    __call__ = forward = _public_method("forward", "y from the inputs, which broadcast together.")
    backward = _public_method(
        "backward",
        "dx from `(dy, x)`. With several inputs, a tuple of gradients, each shaped as its input.",
    )
    backward_from_output = _public_method(
        "backward_from_output", "dx from `(dy, y)`, for an operator whose output decides its slope."
    )

    def derivative(self, formula: F) -> F:
        """Decorates a formula that replaces the derived slope: a tuple, for several inputs."""
        self._override("derivative", formula)
        return formula

    def derivative_from_output(self, formula: F) -> F:
        """Decorates a formula for the slope in terms of y, which enables `backward_from_output`."""
        self._override("derivative_from_output", formula)
        return formula

    def _override(self, role: Role, formula: Formula) -> None:
        self._functor.override(role, formula)
        self._token = tokens.issue(self)

    def _call(
        self,
        role: str,
        arrays: tuple[Any, ...],
        out: Any,
        accumulate: bool,
        keywords: dict[str, Any],
    ) -> Any:
        key = _key(role, keywords)
        if request := self._requests.get(key):
            method, floats, _ = request
            known = method.shortcuts, floats
            if keywords and (y := ShortPath.replay(known, arrays, out, accumulate)) is not None:
                return y
            if len(arrays) == len(method.names) and _SYMBOLS.isdisjoint(map(type, arrays)):
                return route(request, arrays, out, accumulate)

        inputs = self._functor.signature.inputs
        names = {"forward": inputs, "backward": ("dy", *inputs)}.get(role, ("dy", "y"))
        symbols = _SYMBOLS.intersection(map(type, (*arrays, *keywords.values())))
        if symbols:
            arrays, keywords = (
                tuple(map(unwrap, arrays)),
                {k: unwrap(v) for k, v in keywords.items()},
            )
        arrays, parameters = self._functor.signature.bind(names, arrays, keywords)
        if symbols:
            if role != "forward" or out is not None or accumulate:
                raise TypeError(f"inside an activation, call {self.__name__} itself, without out")
            y = self._functor.inline(arrays, parameters)
            return Element(y) if Element in symbols else y
        request = self._request(role, parameters)
        if key and keywords.keys() <= parameters.keys():
            if len(self._requests) >= _MOST_REQUESTS:
                self._requests.clear()
            self._requests[key] = request
        if not keywords:
            self._usual[role] = request.method.shortcuts, request.parameters
            self._usual_forward = self._usual["forward"]
            call_slot.install(Operator, "_usual_forward", ShortPath.compile())
        return route(request, arrays, out, accumulate)

    def _request(self, role: str, parameters: dict[str, Any]) -> Request:
        functor = self._functor
        functor.check("value", parameters)
        variant = functor.variant(parameters)
        if variant not in self._methods:
            self._methods.setdefault(variant, self._forward_method(variant))
        floats = tuple([parameters[name] for name in functor.signature.floats])
        method = self._methods[variant].for_parameters(floats)
        if role == "backward":
            method = method.backward(tuple(range(len(method.names))))
        elif role == "backward_from_output":
            if method.from_output is None:
                raise TypeError(f"{self.__name__}'s output does not decide its slope: use backward")
            functor.check("derivative_from_output", parameters)
            method = method.from_output
        return Request(method, floats, functools.partial(self._again, role, parameters))

    def _again(
        self,
        role: str,
        parameters: dict[str, Any],
        *arrays: Any,
        out: Any = None,
        accumulate: bool = False,
        unrounded: tuple[int, ...] = (),
    ) -> Any:
        if unrounded:
            return route(
                self._request(role, parameters).unrounded(unrounded), arrays, out, accumulate
            )
        return getattr(self, role)(*arrays, out=out, accumulate=accumulate, **parameters)

    def _forward_method(self, variant: Variant) -> Method:
        inputs = self._functor.signature.inputs
        forward = Method(self.__name__, variant.forward(), inputs, saves_output=self._saves_output)
        if self._functor.is_builtin and len(inputs) == 1:
            forward.approximate_in = ("float16", "bfloat16")
        if "derivative_from_output" in self._functor.formulas:
            title, program = f"{self.__name__}.backward_from_output", variant.backward_from_output()
            forward.from_output = Method(title, program, ("dy", "y"), like=(1,), leading=1)
        return forward

    @property
    def _numba_type_(self) -> Any:
        """How numba types this object when compiled code refers to it."""
        return load("numba_scalars").function_type(self._functor)

    def __repr__(self) -> str:
        return f"<actop.Operator {self.__name__}>"

    def __reduce__(self) -> Any:
        return pickling.reduce(self)

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, _: object) -> Operator:
        return self


def _public_signature(declared: inspect.Signature) -> inspect.Signature:
    plain = [
        argument.replace(annotation=argument.empty) for argument in declared.parameters.values()
    ]
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (("out", None), ("accumulate", False))
    ]
    return inspect.Signature([*plain, *own])


def _key(role: str, keywords: dict[str, Any]) -> tuple[object, ...] | None:
    """Tells apart what == does not: 1, 1.0 and True, and the two zeros. None for other values."""
    key: tuple[object, ...] = (role,)
    for name, value in keywords.items():
        if type(value) not in _PLAIN:
            return None
        key += (name, type(value), value or repr(value))
    return key


def activation(formula: Callable[..., Any]) -> Operator:
    """Turns a NumPy formula for one element into an operator, with its gradient derived.

    Positional arguments are arrays, which broadcast and get gradients. Keyword-only ones are
    parameters: a float is a run-time value, and an int, string or bool selects a compiled variant.
    """
    if isinstance(formula, ufunc):
        raise TypeError(f"write a formula that calls it: lambda x: np.{formula.__name__}(x)")
    return Operator(getattr(formula, "py_func", formula))  # of an @njit function, its Python
