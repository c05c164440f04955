"""A program applied to finished sums, on their way to the result."""

from dataclasses import replace
from functools import lru_cache, partial

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import Int
from actop.functor.expression import Value, input_at, substitute
from actop.functor.program import Program
from actop.kernels.toolkit.cpu_vectors import Vectors, evaluate_together, load_scalar
from actop.kernels.toolkit.gpu_units import Elements
from actop.launch.job import Job
from actop.launch.kernel import Access

_VECTORS = 4  # in flight


@lru_cache(maxsize=256)
def after_operands(epilogue: Program, count: int) -> Program:
    """With its further inputs moved behind the operands that a kernel makes the sum from."""
    moved = {input_at(i): input_at(i + count - 1) for i in range(1, epilogue.inputs)}
    outputs = substitute(epilogue.outputs, moved)
    return replace(epilogue, inputs=epilogue.inputs + count - 1, outputs=outputs)


def emit_row(job: Job, math: Arithmetic, sums: Int, row: list[Int], begin: Int, end: Int) -> None:
    """`emit_epilogue` for a run of columns of any length, whose sums start at `sums`."""
    assert math.lanes
    code, lanes, column = job.code, math.lanes, job.code.variable(begin)

    def step(vectors: int) -> None:
        own = sums + (column.value - begin) * (math.precision.bits // 8)
        emit_epilogue(job, math, vectors, own, row, column.value, end)
        column.value += vectors * lanes

    with code.loop_while(lambda: column.value + _VECTORS * lanes <= end):
        step(_VECTORS)
    with code.loop_while(lambda: column.value < end):
        step(1)


def emit_epilogue(
    job: Job, math: Arithmetic, vectors: int, sums: Int, row: list[Int], column: Int, end: Int
) -> None:
    """For one row: `vectors` of sums at `sums`, which are the program's first input.

    `row` has each operand's address at column zero. Columns from `end` on are left alone.
    """
    code = job.code
    assert math.lanes
    lanes, size = math.lanes, math.precision.bits // 8
    nodes, operands = job.kernel.program.nodes(), job.kernel.operands
    leaves = [value for value in nodes if value.op in ("input", "parameter")]
    scalar = Arithmetic(code, math.precision)

    def leaf(value: Value, part: Vectors, address: Int) -> ir.Value:
        if value.op == "input" and value.payload == 0:
            return code.builder.load(code.pointer(address, math.type), align=size)
        if value.op == "input" and operands[value.payload].access is not Access.CONSTANT:
            return part.load(value.payload, row[value.payload])
        return math.spread(job.leaf(scalar, value, row, partial(load_scalar, scalar)))

    def finish(parts: list[tuple[Vectors, Int]]) -> None:
        knowns = [{value: leaf(value, *part) for value in leaves} for part in parts]
        evaluate_together(math, nodes, knowns, in_lockstep=False)
        for (part, _), known in zip(parts, knowns, strict=True):
            for index, output in job.kernel.outputs.items():
                part.store(index, row[index], known[output])

    with code.either(column + vectors * lanes <= end, likely=True) as (whole, ragged):
        with whole:
            starts = range(0, vectors * lanes, lanes)
            finish([(Vectors(job, lanes, column + at), sums + at * size) for at in starts])
        with ragged, code.range(0, end - column, lanes) as at:
            finish([(Vectors(job, lanes, column + at, end), sums + at * size)])


def finish_element(
    job: Job, elements: Elements, total: ir.Value, row: list[Int], column: Int
) -> None:
    """On a GPU, for one sum. `row` has each operand's address at column zero."""
    program, math = job.kernel.program, elements.math
    own = [start + column * job.stride(place) for place, start in enumerate(row)]
    leaves = (v for v in program.nodes() if v.op in ("input", "parameter") and v is not input_at(0))
    known = {input_at(0): total, **{v: job.leaf(math, v, own, elements.load) for v in leaves}}
    math.evaluate(program.nodes(), known)
    stored = elements.narrow(known[program.outputs[0]], job.kernel.operands[-1].dtype)
    job.code.builder.store(stored, job.code.pointer(own[-1], stored.type))
