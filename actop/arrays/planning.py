"""Checks a call, and makes its plan."""

from collections.abc import Sequence
from itertools import combinations

from actop.arrays import rules
from actop.arrays.library import Array, Library, Result, View, is_number
from actop.arrays.overlap import coincide, overlaps
from actop.arrays.routine import Routine
from actop.codegen.storage import FLOATS
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.launch.layout import Layout
from actop.launch.plan import Plan
from actop.launch.planner import Buffer, Loop, Planner


def plan_call(
    library: Library,
    routine: Routine,
    inputs: Sequence[Array],
    outs: Sequence[Array | None],
    *,
    accumulate: bool,
) -> tuple[Plan, bool]:
    """The plan, and whether it can be stretched to other sizes. Raises if the call is wrong."""
    dtype, gradient_dtypes = library.dtypes(routine, inputs)
    views = [library.view(value) for value in inputs]
    targets = [None if out is None else library.view(out) for out in outs]
    layouts, written = [view.layout for view in views], [view for view in targets if view]
    rules.check_devices(routine, [*views, *targets])
    shape = rules.domain(routine, [layout.shape for layout in layouts])
    results = rules.results(routine, layouts, dtype, gradient_dtypes)
    rules.check_outs(routine, [view and view.layout for view in targets], results)
    if any(overlaps(a, b) for a, b in combinations(written, 2)):
        raise ValueError(f"{routine.title}: the arrays in out must not overlap each other")

    arrays = [value for value in (*inputs, *outs) if value is not None and not is_number(value)]
    backend = library.backend(arrays)
    may_stream = (
        len(written) == len(outs) == 1 and not accumulate and _is_streamable(views, *written)
    )
    planner = Planner(backend, len(inputs) + len(outs), may_stream)
    sources = [Buffer(*pair) for pair in enumerate(layouts)]
    for place, view in enumerate(views):
        if _is_at_risk(view, written, shape):
            sources[place] = _copy(planner, sources[place], routine.program.parameters)

    new = [None if target else result for target, result in zip(targets, results, strict=True)]
    made = [result and library.allocator(result, inputs[result.prototype]) for result in new]
    outputs = [t.layout if t else pair[0] for t, pair in zip(targets, made, strict=True)]  # type: ignore[index]
    precision = routine.precision(dtype)
    is_coarse = dtype in routine.approximate_in and all(o.dtype == dtype for o in outputs)
    program = routine.lowered(
        dtype, approximately=is_coarse and backend.has_approximate_instructions
    )
    buffers = [Buffer(*pair) for pair in enumerate(outputs, start=len(inputs))]
    planner.add(Loop(program, precision, shape, sources, buffers, accumulate))

    beside = rules.first_array(layouts)
    allocators = [
        result and pair and (pair[1], result.prototype)
        for result, pair in zip(new, made, strict=True)
    ]
    for layout in planner.scratch:
        scratch = Result(layout.shape, layout.dtype, beside, follows_prototype=False)
        allocators.append((library.allocator(scratch, inputs[beside])[1], beside))
    before = library.before_writing if written else None
    plan = Plan(
        tuple(planner.steps), tuple(allocators), len(outs), before, library.after(arrays, new)
    )
    is_full_size = layouts[beside].shape == shape and all(
        result.shape == shape and result.follows_prototype for result in results
    )
    return plan, is_full_size and not any(_has_batch(layout, shape) for layout in planner.scratch)


def _is_at_risk(read: View, written: Sequence[View], shape: tuple[int, ...]) -> bool:
    """Whether a write could change an input before its last read. In place, it cannot."""
    is_read_once = read.layout.shape == shape
    return read.device is not None and any(
        overlaps(read, target) and not (is_read_once and coincide(read, target, len(shape)))
        for target in written
    )


def _copy(planner: Planner, source: Buffer, parameters: int) -> Buffer:
    """Adds a step that copies an input to scratch. It keeps the dtype, unless that is no float."""
    layout = source.layout
    dtype = layout.dtype if layout.dtype in FLOATS else "float64"
    copy = planner.reserve(Layout.dense(dtype, layout.shape))
    planner.add(Loop(Program.identity(1, parameters), DOUBLE, layout.shape, [source], [copy]))
    return copy


def _is_streamable(inputs: Sequence[View], target: View) -> bool:
    aligned = target.address % target.layout.itemsize == 0
    return aligned and all(view.address != target.address for view in inputs)


def _has_batch(scratch: Layout, shape: tuple[int, ...]) -> bool:
    """Whether a scratch buffer may have to grow with the first axis of the call."""
    return len(scratch.shape) >= len(shape) and scratch.shape[:1] != (1,)
