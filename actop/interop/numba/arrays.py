"""A call on whole arrays in `@njit`: actop's own CPU kernel, emitted into the caller's module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from actop.codegen.builder import I64, Code
from actop.codegen.storage import NUMBER
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.elementwise import cpu_loops
from actop.launch import jit, job
from actop.launch.job import Field, Grid, Tiling
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis

Typed = tuple[ir.Value, Any]  # a value and its numba type


@register_jitable  # type: ignore[untyped-decorator]
def _grown(shape: tuple[int, ...], array: Any) -> Any:
    return np.broadcast_shapes(shape, array.shape)


@register_jitable  # type: ignore[untyped-decorator]
def _dense(array: Any, shape: tuple[int, ...]) -> Any:
    return np.ascontiguousarray(np.broadcast_to(array, shape))


def _call(context: Any, builder: Any, function: Any, *args: Typed) -> Typed:
    """A new reference to what a function of numba's returns."""
    values, kinds = zip(*args, strict=True)
    typing = context.typing_context
    typing.refresh()
    context.refresh()
    callee = typing.resolve_value_type(function)
    signature = typing.resolve_function_type(callee, kinds, {})
    return context.get_function(callee, signature)(builder, values), signature.return_type


def emit(
    context: Any,
    builder: Any,
    program: Program,
    precision: Precision,
    leaves: Sequence[Typed],
    result: Any,
) -> list[ir.Value]:
    """Emits a call that makes new arrays of the type `result`, from arrays and float64s."""
    given = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf[1], types.Array)}
    ones = types.UniTuple(types.intp, result.ndim)
    shape = context.get_constant_generic(builder, ones, (1,) * result.ndim), ones
    for array in given.values():
        shape = _call(context, builder, _grown, shape, array)
    dense = {place: _call(context, builder, _dense, array, shape) for place, array in given.items()}
    dtype = context.get_dummy_value(), types.NumberClass(result.dtype)
    outputs = [_call(context, builder, np.empty, shape, dtype) for _ in program.outputs]

    code, operands, words = Code(builder), [], []
    inputs = [dense.get(place, leaf) for place, leaf in enumerate(leaves[: program.inputs])]
    for value, kind in (*inputs, *outputs):
        if isinstance(kind, types.Array):
            operands.append(Operand(str(kind.dtype), Access.CONTIGUOUS))
            words.append(code.integer(context.make_array(kind)(context, builder, value).data))
        else:
            operands.append(Operand(NUMBER, Access.CONSTANT))
            words.append(code.integer(builder.bitcast(value, I64)))
    words += [code.integer(builder.bitcast(value, I64)) for value, _ in leaves[program.inputs :]]
    kernel = Kernel(program, precision, tuple(operands), Sums.NONE, kept_axes=0, summed_axes=0)
    size = context.make_array(result)(context, builder, outputs[0][0]).nitems
    _run(code, kernel, words, code.integer(size))
    for value, kind in dense.values():
        context.nrt.decref(builder, kind, value)
    return [value for value, _ in outputs]


def _run(code: Code, kernel: Kernel, operands: list[Any], size: Any) -> None:
    module, symbol = code.builder.module, f"actop_{jit.digest(kernel.key)}"
    if symbol not in module.globals:
        cpu_loops.build(kernel, module, symbol)
        for name in (symbol, f"{symbol}_tasks"):
            module.globals[name].linkage = "internal"
    row = Axis(1, tuple(operand.itemsize for operand in kernel.operands))
    fields = job.pack(kernel, Grid(row), Tiling(cpu_loops.FLAT_TILE))
    fields[Field.ADDRESSES : Field.ADDRESSES + len(operands)] = operands
    words = code.words(*fields)
    with code.when(size != 0):
        job.resize(code, words, size)
        # An element-wise kernel takes no scratch, so it cannot fail.
        code.call_word(symbol, words, 0, code.word(words, Field.TASKS))
