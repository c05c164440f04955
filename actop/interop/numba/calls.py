"""Types a call in compiled code, and emits it.

On scalars the expression goes straight into the caller, so the loop around it can vectorise.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import errors

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import Code
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at, parameter_at
from actop.functor.functor import Functor
from actop.functor.lower import lower
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.functor.program import Program
from actop.interop.numba import arrays

_OLDEST_GPU = (7, 0)  # the caller's target is not known here
_REAL = (types.Float, types.Integer, types.Boolean)


def _constant(functor: Functor, name: str, kind: Any) -> Any:
    """A parameter's value when the caller compiles, or None for a run-time float."""
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if functor.signature.kinds[name] is not float or not isinstance(
        kind, types.Float | types.Integer
    ):
        expected = "a number" if functor.signature.kinds[name] is float else "a constant"
        raise errors.TypingError(f"{functor.name}: in compiled code, {name} must be {expected}")
    return None


def _promoted(functor: Functor, inputs: dict[str, Any]) -> Any:
    """The result's type: float32 if all floats are, else float64. Arrays outrank scalars."""
    for name, kind in inputs.items():
        if not isinstance(kind.dtype if isinstance(kind, types.Array) else kind, _REAL):
            raise errors.TypingError(
                f"{functor.name}: in compiled code, {name} must be a real scalar or an array of "
                f"those, not {kind}"
            )
    elements = [kind.dtype for kind in inputs.values() if isinstance(kind, types.Array)]
    floats = [kind for kind in elements or inputs.values() if isinstance(kind, types.Float)]
    return (
        types.float32 if floats and all(kind.bitwidth <= 32 for kind in floats) else types.float64
    )


def typed_call(functor: Functor, given: dict[str, Any]) -> Any:
    """(numba's signature, the function that emits the call), from the arguments' types."""
    signature = functor.signature
    passed = {name: kind for name, kind in given.items() if not isinstance(kind, types.Omitted)}
    inputs = {name: passed[name] for name in signature.inputs if name in passed}
    constants = {n: _constant(functor, n, kind) for n, kind in passed.items() if n not in inputs}
    keywords = {name: parameter_at(0) if c is None else c for name, c in constants.items()}
    try:
        _, parameters = signature.bind((), (), keywords)
        if None not in constants.values():
            functor.check("value", parameters)
        variant = functor.traced(parameters)
        if variant.is_shaped:
            raise TypeError(f"{functor.name} reduces along an axis or indexes: call it from Python")
        program = variant.forward()
    except (TypeError, ValueError) as error:
        raise errors.TypingError(str(error)) from None
    element = _promoted(functor, inputs)
    working = types.float64 if program.asks_for_double() else element
    precision = SINGLE if working is types.float32 else DOUBLE
    program = lower(program, precision, element.name)
    axes = max(
        kind.ndim if isinstance(kind, types.Array) else 0 for kind in (*inputs.values(), None)
    )
    each, count = types.Array(element, axes, "C") if axes else element, len(program.outputs)
    returned, defaults = types.UniTuple(each, count), {**signature.input_defaults, **parameters}

    def emit(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        values = dict(zip(given, zip(arguments, call.args, strict=True), strict=True))
        scalar = types.float64 if axes else working  # a kernel takes its numbers in float64

        def read(name: str) -> arrays.Typed:
            value, kind = values[name]
            if name not in passed:
                return context.get_constant(scalar, defaults[name]), scalar
            if isinstance(kind, types.Array):
                if kind.ndim:
                    return value, kind
                data = context.make_array(kind)(context, builder, value).data
                value, kind = context.unpack_value(builder, kind.dtype, data), kind.dtype
            return context.cast(builder, value, kind, scalar), scalar

        leaves = [read(name) for name in (*signature.inputs, *signature.floats)]
        if axes and _is_for_gpu(builder):
            raise errors.TypingError(f"{functor.name}: in a CUDA kernel, call it on one element")
        if axes:
            ys = arrays.emit(context, builder, program, precision, leaves, each)
        else:
            ys = _on_scalars(builder, program, precision, [value for value, _ in leaves])
            ys = [context.cast(builder, y, working, element) for y in ys]
        return context.make_tuple(builder, returned, ys) if variant.returns_tuple else ys[0]

    return (returned if variant.returns_tuple else each)(*given.values()), emit


def _is_for_gpu(builder: ir.IRBuilder) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def _on_scalars(
    builder: ir.IRBuilder, program: Program, precision: Precision, leaves: list[ir.Value]
) -> list[ir.Value]:
    code = Code(builder)
    on_gpu = _is_for_gpu(builder)
    math = PtxArithmetic(code, precision, _OLDEST_GPU) if on_gpu else Arithmetic(code, precision)
    nodes = (*map(input_at, range(program.inputs)), *map(parameter_at, range(program.parameters)))
    known = dict(zip(nodes, leaves, strict=True))
    math.evaluate(program.nodes(), known)
    return [known[output] for output in program.outputs]
