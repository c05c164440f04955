"""What a layer does to its finished sums, as one element-wise routine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from actop.activations.catalogue import get
from actop.arrays.routine import Bound, Routine
from actop.functor.expression import input_at, parameter_at, substitute
from actop.functor.precision import SINGLE
from actop.functor.program import Program
from actop.interop.route import route
from actop.launch.memo import remember
from actop.launch.native.short_path import Runnable, short_path
from actop.operator import Operator, activation, bind, functor_of

ActivationLike: TypeAlias = Operator | str | Callable[..., Any] | None
_MOST_KEPT = 256


@activation
def identity(z: Any) -> Any:
    return z


def run(bound: Bound, inputs: tuple[Any, ...], out: Any = None) -> Any:
    results = short_path.call(bound, inputs, out, False, None)
    return route(bound, inputs, out, False) if results is None else results


class Applied(NamedTuple):
    """A layer's `activation`, taken apart."""

    operator: Operator
    parameters: dict[str, Any]
    inputs: dict[str, Any]  # after the first, which is the sum

    @classmethod
    def of(cls, title: str, given: ActivationLike) -> Applied:
        keywords: dict[str, Any] = {}
        if isinstance(given, partial) and _has_signature(given.func):
            if given.args:
                raise TypeError(
                    f"{title}: the sum is the activation's first input, "
                    "so a partial must bind the rest by keyword"
                )
            keywords, given = given.keywords, given.func
        operator = _operator(title, given, is_alone=not keywords)
        signature = functor_of(operator).signature
        (_, *rest), parameters = signature.bind(signature.inputs, (None,), keywords)
        return cls(operator, parameters, dict(zip(signature.inputs[1:], rest, strict=True)))


def _has_signature(function: object) -> bool:
    """Whether its arguments are a formula's. PyTorch's have options, such as `inplace`."""
    is_formula = inspect.isfunction(function) and not str(function.__module__).startswith("torch.")
    return is_formula or isinstance(function, Operator)


def _operator(title: str, given: Any, *, is_alone: bool) -> Operator:
    """A function is traced at every call, so that it may capture values that change."""
    if given is None or isinstance(given, Operator):
        return given or identity
    if isinstance(given, str):
        return get(given)
    if not callable(given):
        kinds = "an operator, a name, a formula or a partial of one"
        raise TypeError(f"{title}: activation must be {kinds}, not {type(given).__name__}")
    given = getattr(given, "py_func", given)  # of an @njit one, its Python
    if is_alone and not (inspect.isfunction(given) and given.__code__.co_argcount == 1):
        return activation(lambda z: given(z))  # a ufunc, a module, or a function with options
    return activation(given)


class Shortcuts(Runnable):
    """What a layer has learnt from earlier calls with one epilogue.

    The short path runs the `plans` of actop's own kernel. `by_library` has the rest.
    """

    __slots__ = ("by_library",)

    def __init__(self, parameters: tuple[float, ...], plans: Any, by_library: Any) -> None:
        super().__init__(parameters, plans)
        self.by_library: dict[object, Any] = by_library


class Epilogue(NamedTuple):
    """activation(scale * sum + out_scale * out + bias + residual)"""

    bound: Bound  # of the sum, and then of `inputs`
    shortcuts: Shortcuts
    inputs: tuple[Any, ...]  # the addends once they are known, then the activation's further inputs
    activation: Applied
    addends: tuple[str, ...]  # of "out", "bias" and "residual"
    scale: complex
    out_scale: complex
    unscaled: Epilogue | None  # for sums that come scaled, if `scale` can be cuBLAS's alpha

    @property
    def title(self) -> str:
        return self.bound.routine.title

    @property
    def names(self) -> tuple[str, ...]:
        return self.bound.routine.names[1:]

    @property
    def has_activation(self) -> bool:
        return self.activation.operator is not identity

    @property
    def is_nothing(self) -> bool:
        return not (self.inputs or self.has_activation or self.scale != 1)

    @property
    def keywords(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """From other inputs to the keywords that give a layer this epilogue. It pickles."""
        operator, parameters, further = self.activation
        return partial(_keywords, operator, parameters, self.addends, tuple(further))


def _keywords(
    operator: Operator,
    parameters: dict[str, Any],
    addends: Sequence[str],
    further: Sequence[str],
    inputs: Sequence[Any],
) -> dict[str, Any]:
    bound = parameters | dict(zip(further, inputs[len(addends) :], strict=True))
    given = partial(operator, **bound) if bound else operator
    return {"activation": given, **dict(zip(addends, inputs, strict=False))}


def epilogue_of(
    title: str,
    given: ActivationLike,
    addends: tuple[str, ...] = (),
    scale: complex = 1.0,
    out_scale: complex = 0.0,
) -> Epilogue:
    if given is None or type(given) in (str, Operator):
        return _fixed(title, given, addends, scale, out_scale)
    return _fuse(title, Applied.of(title, given), addends, scale, out_scale)


@lru_cache(_MOST_KEPT)
def _fixed(title: str, given: Operator | str | None, *rest: Any) -> Epilogue:
    return _fuse(title, Applied.of(title, given), *rest)


# Equal graphs are one object, which an entry keeps alive so that its id stays its own.
_fused: dict[tuple[object, ...], tuple[Program, Routine]] = {}
_learnt: WeakKeyDictionary[Routine, tuple[dict[Any, Any], dict[Any, Any]]] = WeakKeyDictionary()


def _fuse(
    title: str, own: Applied, addends: tuple[str, ...], scale: complex, out_scale: complex
) -> Epilogue:
    bound = bind(own.operator, "forward", own.parameters)
    program = bound.routine.program
    names = "the sum", *addends, *[f"the activation's {name}" for name in own.inputs]
    if bound.routine.along or len(program.outputs) > 1:
        raise TypeError(
            f"{title}: the activation must be element-wise with one output, "
            f"and {bound.routine.title} is not: call it on the layer's result"
        )
    is_complex = bool(scale.imag or out_scale.imag)  # which no real call may be taken for
    graph = id(program.outputs[0]), program.parameters
    key = title, names, len(addends), graph, scale == 1, is_complex
    if (entry := _fused.get(key)) is None:
        fused = _after_sum(program, addends, is_scaled=scale != 1)
        entry = remember(_fused, key, (program, Routine(title, fused, names)), _MOST_KEPT)
    parameters = (*bound.parameters, scale.real, out_scale.real)  # complex sums never come here
    routine, inputs = entry[1].for_parameters(parameters), tuple(own.inputs.values())
    shortcuts = Shortcuts(parameters, *_learnt.setdefault(routine, ({}, {})))
    is_alpha = scale != 1 and SINGLE.holds(abs(scale))
    unscaled = _fuse(title, own, addends, 1.0, out_scale) if is_alpha else None
    bound = Bound(routine, parameters)
    return Epilogue(bound, shortcuts, inputs, own, addends, scale, out_scale, unscaled)


def _after_sum(program: Program, addends: Sequence[str], *, is_scaled: bool) -> Program:
    scale, out_scale = map(parameter_at, (program.parameters, program.parameters + 1))
    z = input_at(0) * scale if is_scaled else input_at(0)
    for place, name in enumerate(addends, start=1):
        z += input_at(place) * out_scale if name == "out" else input_at(place)
    moved = {input_at(i): input_at(i + len(addends)) for i in range(1, program.inputs)}
    outputs = substitute(program.outputs, {input_at(0): z, **moved})
    return Program(program.inputs + len(addends), program.parameters + 2, outputs, program.flushes)
