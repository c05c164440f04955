"""Operator: a functor as the user calls it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from actop.arrays.imports import imported, is_compiling, lazy
from actop.arrays.op import as_returned, as_tuple
from actop.functor.element import Element, unwrap, wrap
from actop.functor.expression import Value
from actop.functor.functor import Formula, Functor, Role, Variant
from actop.interop import pickling, tokens
from actop.interop.route import has_proxy, library_of, route
from actop.interop.writes import Watch
from actop.launch import jit
from actop.launch.native import call_slot
from actop.launch.native.short_path import short_path
from actop.ops.formula.bound import Bound
from actop.ops.formula.form import Form
from actop.ops.formula.routine import Routine

F = TypeVar("F", bound=Formula)
P = ParamSpec("P")
_METHODS = "forward", "backward", "backward_from_output"
_MOST_FORMS = 256
_SYMBOLS = frozenset({Element, Value})  # what the formulas of users and of the catalogue run on
_KEYABLE = frozenset({float, str, int, bool, *(np.dtype(code).type for code in "?bhilqBHILQefdU")})


def _public_method(method: str, doc: str) -> Callable[..., Any]:
    """One of an operator's three methods."""

    def call(
        self: Operator, /, *arrays: Any, out: Any = None, accumulate: bool = False, **keywords: Any
    ) -> Any:
        if not (arrays and type(arrays[0]) is np.ndarray) and is_compiling():
            from actop.interop.torch.dynamo import traced_call

            return traced_call(self._token, method, arrays, out, accumulate, keywords)
        key = _key(method, keywords, self._array_names) if keywords else method
        bound = self._bounds.get(key)
        if bound is None or (y := short_path.call(bound, arrays, out, accumulate, None)) is None:
            return self._call(method, key, arrays, out, accumulate, keywords)
        return y

    call.__name__, call.__qualname__, call.__doc__ = method, f"Operator.{method}", doc
    return call


class _Method(call_slot.QuickCall):
    """A bound method of an operator, with a call slot of its own."""

    def __init__(self, operator: Operator, method: str) -> None:
        self._bounds, self._method = operator._bounds, method
        self._general = MethodType(getattr(Operator, method), operator)
        self.__self__ = operator
        functools.update_wrapper(self, self._general)

    def __call__(self, /, *arrays: Any, **keywords: Any) -> Any:
        return self._general(*arrays, **keywords)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self._method)

    def __repr__(self) -> str:
        return repr(self._general)


class Operator(call_slot.QuickCall):
    """A formula and its gradients, on any array that actop knows.

    Make one with `actop.activation`. All three methods take the operator's parameters as keywords,
    `out=` for an array to write to, and `accumulate=True` to add to that array instead.
    """

    __name__: str

    def __init__(self, formula: Formula) -> None:
        if isinstance(formula, Operator) or not callable(formula):
            raise TypeError(f"an activation is made from a function, not {type(formula).__name__}")
        name = getattr(formula, "__name__", type(formula).__name__)
        functor = Functor(name, _declared(formula))
        functor.formulas["value"] = formula
        module = getattr(formula, "__module__", "")
        self.__setstate__(
            (functor, getattr(formula, "__qualname__", name), module, formula.__doc__)
        )

    def __getstate__(self) -> tuple[Functor, str, str, str | None]:
        return self._functor, self.__qualname__, self.__module__, self.__doc__

    def __setstate__(self, state: tuple[Functor, str, str, str | None]) -> None:
        self._functor, self.__qualname__, self.__module__, self.__doc__ = state
        self.__name__ = self._functor.name
        self.__signature__ = _public_signature(self._functor.signature.declared)
        self._routines: dict[Variant, Routine] = {}  # the forward ones
        self._forms: dict[object, Form] = {}  # by method, keywords and the number of arguments
        self._bounds: dict[object, Bound] = {}  # of the plain ones, by method and keywords
        self._method, self._general = "forward", MethodType(Operator.forward, self)
        if type(self) is Operator:  # a subclass may have methods of its own
            vars(self).update({method: _Method(self, method) for method in _METHODS})
        self._origin: tuple[Operator, int] | None = None  # for a slope: of what, and by which input
        signature = self._functor.signature
        self._array_names = {"dy", "y", *signature.inputs} - signature.kinds.keys()
        self._token = tokens.issue(self)

    __call__ = forward = _public_method("forward", "y from the inputs, which broadcast together.")
    backward = _public_method(
        "backward",
        "dx from `(dy, x)`. Several inputs get a gradient each, or those that `wrt` names.",
    )
    backward_from_output = _public_method(
        "backward_from_output", "dx from `(dy, y)`, for an operator whose output decides its slope."
    )

    def vjp(self, /, *arrays: Any, **keywords: Any) -> tuple[Any, Callable[..., Any]]:
        """y, and a function that is `backward` with all its arguments but dy, wrt and out given."""
        if "out" in keywords or "accumulate" in keywords:
            raise TypeError(f"{self.__name__}.vjp takes no out, which could overwrite an input")
        y, values = self(*arrays, **keywords), (*arrays, *keywords.values())
        watch = None if is_compiling() else Watch(self.__name__, library_of(values), values)

        def backward(dy: Any, *, wrt: Any = None, out: Any = None, accumulate: bool = False) -> Any:
            if watch:
                watch.check()
            chosen = {} if wrt is None else {"wrt": wrt}
            return self.backward(dy, *arrays, out=out, accumulate=accumulate, **chosen, **keywords)

        return y, backward

    def grad(self, wrt: str | int = 0) -> Self:
        """The slope of each element, unsummed, as an operator with the same arguments.

        `wrt` is the name or the position of an input.
        """
        if is_compiling():
            from actop.interop.torch.dynamo import made_slope

            return getattr(self, made_slope(self._token, wrt))
        return getattr(self, self._slope_attribute(wrt))

    def _slope_attribute(self, wrt: str | int) -> str:
        """The attribute that holds this slope, which is made on first use."""
        place = self._functor.signature.place(wrt)
        if not hasattr(self, attribute := f"_slope_{place}"):
            functor, slope = self._functor.slope(place), object.__new__(Operator)
            doc = f"The slope of {self.__name__} with respect to {functor.signature.inputs[place]}."
            slope.__setstate__((functor, functor.name, self.__module__, doc))
            slope._origin = self, place
            vars(self).setdefault(attribute, slope)
        return attribute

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
        method: str,
        key: object,
        arrays: tuple[Any, ...],
        out: Any,
        accumulate: bool,
        keywords: dict[str, Any],
    ) -> Any:
        """Makes any call that the short path did not take."""
        if symbols := _SYMBOLS.intersection(map(type, (*arrays, *keywords.values()))):
            if method != "forward" or out is not None or accumulate:
                raise TypeError(
                    f"inside an activation, call {self.__name__} itself or its grad(), without out"
                )
            signature = self._functor.signature
            keywords = {name: unwrap(value) for name, value in keywords.items()}
            y = self._functor.inline(
                *signature.bind(signature.inputs, (*unwrap(arrays),), keywords)
            )
            return wrap(y) if Element in symbols else y
        if (form := self._forms.get((key, len(arrays)))) is None:
            form = self._form(method, arrays, keywords)
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
                self._bounds.clear()
            if key:
                self._forms[key, len(arrays)] = form
            if key and form.is_plain:
                self._bounds[key] = form.bound
                call_slot.install(Operator, _Method)
        bound, inputs = form.bound, form.arrays(arrays, keywords)
        y = short_path.call(bound, inputs, out, accumulate, None)  # new parameters need no new plan
        if y is None and has_proxy(inputs):
            keywords |= {} if out is None else {"out": out, "accumulate": accumulate}
            function = self if method == "forward" else getattr(self, method)
            return _fx_recorder()(function, bound, inputs, (arrays, keywords))
        y = route(bound, inputs, out, accumulate) if y is None else y
        return (y,) if form.wraps_result else y

    def _form(self, method: str, arrays: tuple[Any, ...], keywords: dict[str, Any]) -> Form:
        signature, keywords = self._functor.signature, dict(keywords)
        inputs, wrt, wanted = signature.inputs, None, None
        names = {"forward": inputs, "backward": ("dy", *inputs)}.get(method, ("dy", "y"))
        if method == "backward" and "wrt" not in signature.declared.parameters:
            wrt = keywords.pop("wrt", None)
        _, parameters = signature.bind(names, arrays, keywords)
        if method == "backward":
            passed = [n for n in inputs if n in keywords or n in names[: len(arrays)]]
            wanted = signature.places((passed or inputs) if wrt is None else wrt)
        rest = tuple((name, signature.input_defaults.get(name)) for name in names[len(arrays) :])
        bound = bind(self, method, parameters, wanted)
        variant = self._functor.variant(parameters)
        if method == "forward":
            return Form(bound, rest, variant.returns_tuple and len(bound.routine.like) == 1)
        wraps_result = isinstance(wrt, tuple | list) and len(wrt) == 1
        return Form(bound, rest, wraps_result, variant.returns_tuple)

    def _again(
        self,
        method: str,
        parameters: dict[str, Any],
        wanted: tuple[int, ...] | None,
        *arrays: Any,
        out: Any = None,
        accumulate: bool = False,
        **types: Any,
    ) -> Any:
        if method == "forward" and not any(types.values()):
            y = self(*arrays, out=out, accumulate=accumulate, **parameters)
            return as_returned(as_tuple(y))
        bound = bind(self, method, parameters, wanted).retyped(**types)
        return route(bound, arrays, out, accumulate)

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """How numba types this object when compiled code refers to it."""
        with jit.indivisible():
            from actop.interop.numba.values import OperatorType
        return OperatorType(self, self._functor)

    def __repr__(self) -> str:
        return f"<actop.Operator {self.__name__}>"

    def __reduce__(self) -> Any:
        return (Operator.grad, self._origin) if self._origin else pickling.reduce(self, self._token)

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, _: object) -> Operator:
        return self


@lazy
def _fx_recorder() -> Callable[..., Any]:
    from actop.interop.torch.fx import record

    return record


def functor_of(operator: Operator) -> Functor:
    """An operator's functor. With `bind`, it is all that the rest of the package needs of one."""
    return operator._functor


def bind(
    operator: Operator,
    method: str,
    parameters: dict[str, Any],
    wanted: tuple[int, ...] | None = None,
) -> Bound:
    """One of the operator's methods, with a value for each of its parameters.

    A backward gives the gradients of the `wanted` inputs, or of all.
    """
    functor, routines = operator._functor, operator._routines
    functor.check("value", parameters)
    variant = functor.variant(parameters)
    forward = routines.get(variant) or routines.setdefault(variant, _forward_routine(variant))
    floats = tuple([parameters[name] for name in functor.signature.floats])
    routine = forward.for_parameters(floats)
    if method == "backward":
        routine = routine.backward(wanted or tuple(range(len(routine.names))))
    elif method == "backward_from_output":
        if routine.from_output is None:
            raise TypeError(f"{functor.name}'s output does not decide its slope: use backward")
        functor.check("derivative_from_output", parameters)
        routine = routine.from_output
    return Bound(routine, floats, functools.partial(operator._again, method, parameters, wanted))


def _forward_routine(variant: Variant) -> Routine:
    functor = variant.functor
    inputs, (program, along) = functor.signature.inputs, variant.forward()
    like = (None,) * len(program.outputs)
    forward = Routine(
        functor.name, program, inputs, like, saves_output=functor.saves_output, along=along
    )
    forward.variant = variant
    if functor.is_builtin and len(inputs) == 1:
        forward.approximate_in = ("float16", "bfloat16")
    if functor.gradients:
        gradients, _ = functor.gradients.variant_with(variant.options).forward()
        forward.gradients = dataclasses.replace(gradients, flushes=program.flushes)
    if functor.has_backward_from_output:
        title, program = f"{functor.name}.backward_from_output", variant.backward_from_output()
        along = along and along._replace(inputs=along.outputs * 2)
        forward.from_output = Routine(title, program, ("dy", "y"), (1,), 1, dys=1, along=along)
    return forward


def _declared(formula: Formula) -> inspect.Signature:
    """A module's `__call__` takes anything, and passes it on to `forward`."""
    torch = getattr(imported, "torch", None)
    is_module = torch and isinstance(formula, torch.nn.Module)
    try:
        return inspect.signature(formula.forward if is_module else formula)  # type: ignore[attr-defined]
    except ValueError:
        raise TypeError(
            f"{formula.__name__} does not name its arguments: write a formula that calls it"
        ) from None


def _public_signature(declared: inspect.Signature) -> inspect.Signature:
    plain = [
        argument.replace(annotation=argument.empty) for argument in declared.parameters.values()
    ]
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (("out", None), ("accumulate", False))
    ]
    return inspect.Signature([*plain, *own])


def _key(method: str, keywords: dict[str, Any], arrays: set[str]) -> tuple[object, ...] | None:
    """A key for these keywords, if they have one. It tells 1, 1.0 and True apart, and the zeros."""
    key: tuple[object, ...] = (method,)
    for name, value in keywords.items():
        if name in arrays:
            key += (name, None, None)
        elif type(value) in _KEYABLE:
            key += (name, type(value), value or repr(value))
        elif name == "wrt" and type(value) is tuple:
            key += (name, tuple, repr(value))
        else:
            return None
    return key


if TYPE_CHECKING:

    class _OperatorOf(Operator, Generic[P]):
        """An operator as a type checker sees it. Typing cannot add a keyword to a signature."""

        @overload
        def __call__(self, *args: P.args, **keywords: P.kwargs) -> Any: ...
        @overload
        def __call__(
            self, *args: Any, out: Any, accumulate: bool = False, **keywords: Any
        ) -> Any: ...
        def __call__(self, *args: Any, **keywords: Any) -> Any: ...


def activation(formula: Callable[P, Any]) -> _OperatorOf[P]:
    """Turns a NumPy formula for one element into an operator, with its gradient derived.

    Positional arguments are arrays, which broadcast and get gradients. Keyword-only ones are
    parameters: a float is a run-time value, and an int, string or bool selects a compiled variant.
    """
    if isinstance(formula, np.ufunc):
        raise TypeError(f"write a formula that calls it: lambda x: np.{formula.__name__}(x)")
    operator: Any = Operator(getattr(formula, "py_func", formula))  # of an @njit one, its Python
    return operator
