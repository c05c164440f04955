"""Checks a call, and makes its plan."""

from collections.abc import Sequence

from actop.arrays import rules
from actop.arrays.library import Array, Library, Result, View, is_number
from actop.arrays.overlap import coincide, overlaps
from actop.arrays.routine import Routine
from actop.codegen.storage import FLOATS
from actop.functor.axis import Extent
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.launch.layout import Layout
from actop.launch.plan import Plan
from actop.launch.planner import Buffer, Loop, Planner
from actop.launch.reducing import plan_rows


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
    rules.check_outs_apart(routine, written)

    arrays = [value for value in (*inputs, *outs) if value is not None and not is_number(value)]
    backend = library.backend(arrays)
    may_stream = (
        len(written) == len(outs) == 1 and not accumulate and _is_streamable(views, *written)
    )
    planner = Planner(backend, len(inputs) + len(outs), may_stream)
    axis = rules.axis_of(routine, len(shape))
    input_extents, output_extents = rules.extents(routine)
    sources = _buffers(layouts, input_extents, axis, len(shape), start=0)
    for place, view in enumerate(views):
        if is_at_risk(view, written, shape):
            sources[place] = copy_step(planner, sources[place], routine.program.parameters)

    new = [None if target else result for target, result in zip(targets, results, strict=True)]
    made = [result and library.allocator(result, inputs[result.prototype]) for result in new]
    outputs = [t.layout if t else pair[0] for t, pair in zip(targets, made, strict=True)]  # type: ignore[index]
    precision = routine.precision(dtype)
    is_coarse = dtype in routine.approximate_in and all(o.dtype == dtype for o in outputs)
    approximately = is_coarse and backend.has_approximate_instructions
    program = routine.lowered(dtype, on_tensors=library.is_torch, approximately=approximately)
    buffers = _buffers(outputs, output_extents, axis, len(shape), start=len(inputs))
    loop = Loop(program, precision, shape, sources, buffers, accumulate)
    if axis is None:
        planner.add(loop)
    else:
        in_place = any(overlaps(view, target) for view in views for target in written)
        plan_rows(planner, loop, axis, routine.per_row, in_place=in_place)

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
    has_batch = any(_has_batch(layout, shape) for layout in planner.scratch)
    return plan, is_full_size and axis is None and not has_batch


def _buffers(
    layouts: Sequence[Layout], extents: Sequence[Extent], axis: int | None, rank: int, start: int
) -> list[Buffer]:
    """An array that lacks the reduced axis gets it back, with a length of 1."""
    buffers = []
    for place, (layout, extent) in enumerate(zip(layouts, extents, strict=True), start):
        dtype, shape, strides = layout
        if extent is Extent.DROPPED and len(shape) == rank - 1:
            shape = (*shape[:axis], 1, *shape[axis:])
            strides = (*strides[:axis], 0, *strides[axis:])
        buffers.append(Buffer(place, Layout(dtype, shape, strides)))
    return buffers


def is_at_risk(read: View, written: Sequence[View], shape: tuple[int, ...]) -> bool:
    """Whether a write could change an input before its last read. In place, it cannot."""
    is_read_once = read.layout.shape == shape
    return read.device is not None and any(
        overlaps(read, target) and not (is_read_once and coincide(read, target, len(shape)))
        for target in written
    )


def copy_step(
    planner: Planner, source: Buffer, parameters: int, dtype: str | None = None
) -> Buffer:
    """Adds a step that copies an input to scratch, by default in its dtype if that is a float."""
    layout = source.layout
    dtype = dtype or (layout.dtype if layout.dtype in FLOATS else "float64")
    copy = planner.reserve(Layout.dense(dtype, layout.shape))
    planner.add(Loop(Program.identity(1, parameters), DOUBLE, layout.shape, [source], [copy]))
    return copy


def _is_streamable(inputs: Sequence[View], target: View) -> bool:
    aligned = target.address % target.layout.itemsize == 0
    return aligned and all(view.address != target.address for view in inputs)


def _has_batch(scratch: Layout, shape: tuple[int, ...]) -> bool:
    """Whether a scratch buffer may have to grow with the first axis of the call."""
    return len(scratch.shape) >= len(shape) and scratch.shape[:1] != (1,)
