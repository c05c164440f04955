"""Operator: a functor as the user calls it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from actop.arrays.imports import imported, is_compiling, lazy
from actop.arrays.op import as_returned, as_tuple
from actop.functor.element import Element, unwrap, wrap
from actop.functor.expression import Value
from actop.functor.functor import Formula, Functor, Role, Variant
from actop.functor.lengths import measured
from actop.functor.views import Shape, View
from actop.interop import pickling, tokens
from actop.interop.route import has_proxy, library_of, route
from actop.interop.writes import Watch
from actop.launch import jit
from actop.launch.native import call_slot
from actop.launch.native.short_path import short_path
from actop.ops.formula.base import FormulaOp
from actop.ops.formula.bound import Bound
from actop.ops.formula.form import Form
from actop.ops.formula.routine import places_of
from actop.ops.formula.shaped import Shaped
from actop.ops.formula.source import Method, Source

F = TypeVar("F", bound=Formula)
P = ParamSpec("P")
_FITTING = "value_and_grad", "hessian", "jacobian"
_METHODS = "forward", "backward", "backward_from_output", *_FITTING
_MOST_FORMS = 256
_SYMBOLS = frozenset({Element, Value})  # what the formulas of users and of the catalogue run on
_KEYABLE = frozenset(
    {float, str, int, bool, type(None), *(np.dtype(code).type for code in "?bhilqBHILQefdU")}
)


def _public_method(method: str, doc: str) -> Callable[..., Any]:
    """One of an operator's methods."""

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

    Make one with `actop.activation`. Its methods take the operator's parameters as keywords,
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
        self._sources: dict[Variant, Source] = {}
        self._forms: dict[object, Form] = {}  # by method, keywords and the number of arguments
        self._bounds: dict[object, FormulaOp] = {}  # of the plain ones, by method and keywords
        self._method, self._general = "forward", MethodType(Operator.forward, self)
        if type(self) is Operator:  # a subclass may have methods of its own
            vars(self).update({method: _Method(self, method) for method in _METHODS})
        self._origin: tuple[Operator, int] | None = None  # for a slope: of what, and by which input
        signature = self._functor.signature
        self._array_names = {"dy", "y", *signature.inputs} - signature.kinds.keys()
        self._token = tokens.issue(self)

    __call__ = forward = _public_method(
        "forward", "Computes the result from inputs that broadcast together, as `op(x)` does."
    )
    backward = _public_method(
        "backward",
        """Computes the inputs' gradients from the output's, as `op.backward(dy, x, ...)`.

        It works from the inputs, so it stays accurate in the tails. Several inputs get a tuple
        with a gradient each. `wrt=` picks inputs by name or position, and a tuple of those gives
        a tuple, in its order.
        """,
    )
    backward_from_output = _public_method(
        "backward_from_output",
        """Computes the gradient from the output, as `op.backward_from_output(dy, y)`.

        That lets you drop the input, but it cannot know more than `y` does: where a sigmoid has
        rounded to 1, the slope is 0. It raises if the output does not decide the slope, as for
        `gelu`, for `leaky_relu` with a negative slope, and for `elu` with a negative `alpha`.
        """,
    )
    value_and_grad = _public_method(
        "value_and_grad",
        """Computes the result, and the gradients of its sum for the inputs in `wrt=`, in one pass.

        The pair equals `(op(...), op.backward(1.0, ...))`. `out` is that of `backward`, or a pair
        with the value's array in front. `accumulate=True` needs the pair.
        """,
    )
    hessian = _public_method(
        "hessian",
        """Computes the second derivatives of the result's sum, as (P, P) in the gradient's dtype.

        `wrt=` names one input of P elements that the formula uses only one element at a time, or
        a tuple of P inputs that are single numbers.
        """,
    )
    jacobian = _public_method(
        "jacobian",
        """Computes the derivatives of each element of the result, along a new last axis of P.

        `wrt=` is as for `hessian`. The dtype is the result's, and each parameter's slopes are
        contiguous.
        """,
    )

    def vjp(self, /, *arrays: Any, **keywords: Any) -> tuple[Any, Callable[..., Any]]:
        """Returns the result, and `backward(dy, *, wrt=None, out=None, accumulate=False)`.

        That function is `op.backward` on the same inputs. It holds them, not copies, so leave them
        unchanged: a changed tensor is a `ValueError`, but other arrays keep no record of writes.
        """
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
        """Returns an operator with the same arguments, which gives each element's slope, unsummed.

        `wrt` is the name or the position of an input. The operator must be element-wise, with one
        output.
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
        """Decorates a formula that replaces the derived slope: a tuple, for several inputs.

        The operator must have one output, and must not have been called yet. Formulas that call it
        use this slope, and higher derivatives are derived from it.
        """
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
        form = self._forms.get((key, len(arrays))) or self._form(method, key, arrays, keywords)
        inputs = form.arrays(arrays, keywords)
        # New parameters need no new plan.
        y = short_path.call(form.bound, inputs, outs := form.outs(out), accumulate, None)
        if y is not None:
            return form.returned(y)
        if form.lengths:
            length_of = _measurer(self._functor, inputs)
            if any(length_of(view) != length for view, length in form.lengths.items()):
                outs = (form := self._form(method, key, arrays, keywords)).outs(out)
        if has_proxy(inputs):
            keywords |= {} if out is None else {"out": out, "accumulate": accumulate}
            function = self if method == "forward" else getattr(self, method)
            return _fx_recorder()(function, form, inputs, (arrays, keywords))
        return form.returned(route(form.bound, inputs, outs, accumulate))

    def _form(
        self, method: str, key: object, arrays: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Form:
        """Parses a call's arguments, and keeps the outcome for later calls with the same key."""
        form = self._parsed(method, arrays, dict(keywords))
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
            self._bounds.clear()
        if key:
            self._forms[key, len(arrays)] = form
        if key and form.is_plain:
            self._bounds[key] = form.bound
            call_slot.install(Operator, _Method)
        return form

    def _parsed(self, method: str, arrays: tuple[Any, ...], keywords: dict[str, Any]) -> Form:
        signature, has_wrt = self._functor.signature, method in ("backward", *_FITTING)
        inputs, wrt, wanted = signature.inputs, None, tuple[int, ...]()
        names = {"backward": ("dy", *inputs), "backward_from_output": ("dy", "y")}.get(
            method, inputs
        )
        if has_wrt and "wrt" not in signature.declared.parameters:
            wrt = keywords.pop("wrt", None)
        given, parameters = signature.bind(names, arrays, keywords)
        if has_wrt:
            passed = [n for n in inputs if n in keywords or n in names[: len(arrays)]]
            wanted = signature.places((passed or inputs) if wrt is None else wrt)
        rest = tuple((name, signature.input_defaults.get(name)) for name in names[len(arrays) :])
        bound = bind(self, method, parameters, wanted, given)
        variant = self._functor.traced(parameters, _measurer(self._functor, given))
        form = Form(bound, rest, variant.lengths)
        if method == "forward":
            return form._replace(wraps_result=variant.returns_tuple and bound.count == 1)
        return form._replace(
            wraps_result=isinstance(wrt, tuple | list)
            and len(wrt) == 1
            and method not in _FITTING[1:],
            has_tuple_of_dys=variant.returns_tuple and method not in _FITTING,
            has_value=method == "value_and_grad",
            gaps=places_of(wanted, self._sources[variant].indices),
        )

    def _again(
        self,
        method: str,
        parameters: dict[str, Any],
        wanted: tuple[int, ...],
        *arrays: Any,
        out: Any = None,
        accumulate: bool = False,
        part: tuple[tuple[Shape, ...], int] | None = None,
        **types: Any,
    ) -> Any:
        """The call on other arrays. `part` asks for one of those that some shapes gave it."""
        if method == "forward" and not (part or any(types.values())):
            y = self(*arrays, out=out, accumulate=accumulate, **parameters)
            return as_returned(as_tuple(y))
        models = [SimpleNamespace(shape=shape) for shape in part[0]] if part else arrays
        bound: Any = bind(self, method, parameters, wanted, models)
        if part:
            bound, types = bound.part(*part), {name: v for name, v in types.items() if v}
        return route(bound.retyped(**types), arrays, out, accumulate)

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
    wanted: tuple[int, ...] = (),
    arrays: Sequence[Any] = (),
) -> Bound | Shaped:
    """One of the operator's methods, with a value for each of its parameters.

    Derivatives are for the `wanted` inputs, or for all. Only a formula that unpacks an input needs
    the call's arrays.
    """
    functor, sources = operator._functor, operator._sources
    functor.check("value", parameters)
    variant = functor.traced(parameters, _measurer(functor, arrays) if arrays else None)
    source = sources.get(variant) or sources.setdefault(variant, Source(variant))
    floats = tuple([parameters[name] for name in functor.signature.floats])
    routine = source.routine.for_parameters(floats)
    again = functools.partial(operator._again, method, parameters, wanted)
    if method == "backward_from_output":
        if not functor.has_backward_from_output:
            raise TypeError(f"{functor.name}'s output does not decide its slope: use backward")
        functor.check("derivative_from_output", parameters)
    elif method != "forward":
        wanted = source.differentiable(method, wanted or range(len(routine.names)))
    if variant.is_shaped or method in _FITTING:
        return Shaped(source, Method(method, wanted), routine.types, floats, again)
    own: Any = routine.from_output if method == "backward_from_output" else routine
    return Bound(own.backward(wanted) if method == "backward" else own, floats, again)


def _measurer(functor: Functor, arrays: Sequence[Any]) -> Callable[[View], int]:
    """Gives the lengths of views of a call's arrays, of which the formula's inputs are the last."""
    inputs = functor.signature.inputs

    def length_of(view: View) -> int:
        name, array = f"{functor.name}: {inputs[view.place]}", arrays[view.place - len(inputs)]
        if has_proxy([array]):
            raise TypeError(f"{name} is unpacked or given to len(), and torch.fx knows no lengths")
        return measured(name, view, array.shape if hasattr(array, "shape") else np.shape(array))

    return length_of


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
        elif type(value) is tuple and all(type(each) in _KEYABLE for each in value):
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
