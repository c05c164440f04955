"""The epilogue: a program that is applied to finished sums, on their way to the result.

The sum is the program's first input. `row` is each operand's address at column zero.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llvmlite import ir

from actop.codegen.builder import Int
from actop.functor.expression import Value, input_at, substitute
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.cpu_vectors import Vectors
from actop.kernels.toolkit.gpu_thread import GpuThread
from actop.launch.job import Grid
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.planner import Buffer

_VECTORS = 4  # in flight


@lru_cache(maxsize=256)
def after_operands(epilogue: Program, count: int) -> Program:
    """Moves an epilogue's other inputs behind the `count` operands that make the sum."""
    moved = {input_at(i): input_at(i + count - 1) for i in range(1, epilogue.inputs)}
    outputs = substitute(epilogue.outputs, moved)
    return replace(epilogue, inputs=epilogue.inputs + count - 1, outputs=outputs)


def product_kernel(
    epilogue: Program, precision: Precision, buffers: Sequence[Buffer], grid: Grid
) -> Kernel:
    """Describes a kernel whose operands are two factors, the epilogue's inputs and the result."""
    operands = [Operand(buffer.layout.dtype) for buffer in buffers]
    *inputs, result = map(Operand.at_stride, operands, grid.inner.strides)
    if grid.columns == 1:
        result = result._replace(access=Access.CONTIGUOUS)
    return Kernel(after_operands(epilogue, 2), precision, (*inputs, result), Sums.NONE, *grid.room)


def finish_row(thread: CpuThread[Any], sums: Int, row: list[Int], begin: Int, end: Int) -> None:
    """Applies the epilogue to the columns [begin, end) of a row, whose sums start at `sums`."""
    code, lanes, column = thread.code, thread.lanes, thread.code.variable(begin)

    def step(vectors: int) -> None:
        own = sums + (column.value - begin) * thread.size
        finish_vectors(thread, vectors, own, row, column.value, end)
        column.value += vectors * lanes

    with code.loop_while(lambda: column.value + _VECTORS * lanes <= end):
        step(_VECTORS)
    with code.loop_while(lambda: column.value < end):
        step(1)


def finish_vectors(
    thread: CpuThread[Any], vectors: int, sums: Int, row: list[Int], column: Int, end: Int
) -> None:
    """Applies the epilogue to some vectors of sums, but to no column from `end` on."""
    code, job, math, lanes, size = thread.code, thread.job, thread.math, thread.lanes, thread.size
    nodes, operands = job.kernel.program.nodes(), job.kernel.operands
    leaves = [value for value in nodes if value.op in ("input", "parameter")]

    def leaf(value: Value, part: Vectors, address: Int) -> ir.Value:
        if value.op == "input" and value.payload == 0:
            return code.load(address, math.type, align=size)
        if value.op == "input" and operands[value.payload].access is not Access.CONSTANT:
            return part.load(value.payload, row[value.payload])
        return math.spread(job.leaf(math.scalar, value, row))

    def finish(parts: list[tuple[Vectors, Int]]) -> None:
        knowns = [{value: leaf(value, *part) for value in leaves} for part in parts]
        math.interleave(nodes, knowns, in_lockstep=False)
        for (part, _), known in zip(parts, knowns, strict=True):
            for index, output in job.kernel.outputs.items():
                part.store(index, row[index], known[output])

    with code.either(column + vectors * lanes <= end, likely=True) as (whole, ragged):
        with whole:
            starts = range(0, vectors * lanes, lanes)
            finish([(Vectors(job, column + at), sums + at * size) for at in starts])
        with ragged, code.range(0, end - column, lanes) as at:
            finish([(Vectors(job, column + at, end), sums + at * size)])


def finish_element(thread: GpuThread[Any], total: ir.Value, row: list[Int], column: Int) -> None:
    """Applies the epilogue to one sum, on a GPU."""
    job, program, math = thread.job, thread.kernel.program, thread.math
    own = [start + column * job.stride(place) for place, start in enumerate(row)]
    leaves = (v for v in program.nodes() if v.op in ("input", "parameter") and v is not input_at(0))
    known = {input_at(0): total, **{v: job.leaf(math, v, own) for v in leaves}}
    math.evaluate(program.nodes(), known)
    math.store(own[-1], known[program.outputs[0]], job.kernel.operands[-1].dtype)
