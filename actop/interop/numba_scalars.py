"""Operators on scalars inside the user's own `@njit` and `@cuda.jit` functions.

The expression is emitted straight into the caller, so the loop around it can vectorise.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

from numba.core import errors, types
from numba.core.types.misc import Omitted
from numba.core.typing import templates
from numba.extending import intrinsic

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import Code
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at, parameter_at
from actop.functor.functor import Functor
from actop.functor.lower import lower
from actop.functor.precision import DOUBLE, SINGLE

_OLDEST_GPU = (7, 0)  # the caller's target is not known here
_intrinsics: WeakKeyDictionary[Functor, Any] = WeakKeyDictionary()


def function_type(functor: Functor) -> Any:
    if functor not in _intrinsics:
        _intrinsics[functor] = _define(functor)
    return _intrinsics[functor]


def _define(functor: Functor) -> Any:
    signature = functor.signature
    names = (*signature.inputs, *signature.kinds)
    # numba cannot pass keyword-only arguments, so here they are ordinary ones that default to None.
    declared = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            if name not in signature.kinds
            else inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for name in ("_context", *names)
        ]
    )

    def type_call(*args: Any, **keywords: Any) -> Any:
        bound = declared.bind(*args, **keywords)
        bound.apply_defaults()
        given = {name: bound.arguments[name] for name in names}
        return _typed_call(
            functor, {n: Omitted(None) if t is None else t for n, t in given.items()}
        )

    type_call.__name__, type_call.__signature__ = functor.name, declared  # type: ignore[attr-defined]
    handle = intrinsic(prefer_literal=True)(type_call)
    return types.Function(
        templates.make_intrinsic_template(handle, type_call, functor.name, prefer_literal=True)
    )


def _constant(functor: Functor, name: str, kind: Any) -> Any:
    """What is known of a parameter when the caller compiles; None for a run-time float."""
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if functor.signature.kinds[name] is not float or not isinstance(
        kind, types.Float | types.Integer
    ):
        expected = "a number" if functor.signature.kinds[name] is float else "a constant"
        raise errors.TypingError(f"{functor.name}: in compiled code, {name} must be {expected}")
    return None


def _typed_call(functor: Functor, given: dict[str, Any]) -> Any:
    signature = functor.signature
    for name in signature.inputs:
        if not isinstance(given[name], types.Float | types.Integer | types.Boolean):
            raise errors.TypingError(
                f"{functor.name}: in compiled code, {name} must be a real scalar, "
                f"not {given[name]}; loop over an array, or call the operator from Python"
            )
    passed = {n: t for n, t in given.items() if n in signature.kinds and not isinstance(t, Omitted)}
    constants = {name: _constant(functor, name, kind) for name, kind in passed.items()}
    keywords = {name: parameter_at(0) if c is None else c for name, c in constants.items()}
    try:
        _, parameters = signature.bind((), (), keywords)
        if None not in constants.values():
            functor.check("value", parameters)
        program = functor.variant(parameters).forward()
    except (TypeError, ValueError) as error:
        raise errors.TypingError(str(error)) from None
    floats = [given[name] for name in signature.inputs if isinstance(given[name], types.Float)]
    result = (
        types.float32 if floats and all(kind.bitwidth <= 32 for kind in floats) else types.float64
    )
    precision = SINGLE if result is types.float32 else DOUBLE
    program = lower(program, precision)

    def emit(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        code = Code(builder)
        on_gpu = builder.module.triple.startswith("nvptx")
        math = (
            PtxArithmetic(code, precision, _OLDEST_GPU) if on_gpu else Arithmetic(code, precision)
        )
        values = dict(zip(given, zip(arguments, call.args, strict=True), strict=True))

        def read(name: str) -> Any:
            if name in signature.inputs or name in passed:
                return context.cast(builder, *values[name], result)
            return math.type(precision.round(parameters[name]))

        known = {input_at(i): read(name) for i, name in enumerate(signature.inputs)}
        known |= {parameter_at(i): read(name) for i, name in enumerate(signature.floats)}
        math.evaluate(program.nodes(), known)
        return known[program.outputs[0]]

    return result(*given.values()), emit
