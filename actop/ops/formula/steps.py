"""Plans the parts of a shaped call. A view costs nothing there: it is an offset and strides."""

from collections.abc import Sequence
from itertools import combinations

from actop.arrays import library
from actop.arrays.draft import Draft
from actop.arrays.overlap import overlaps
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.functor.shapes import broadcast
from actop.functor.views import Shape, View
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop
from actop.ops.formula import picks
from actop.ops.formula.bound import add_routine
from actop.ops.formula.parts import Schedule


def add_schedule(draft: Draft, schedule: Schedule, dtype: str) -> None:
    """Adds all the steps of a call whose inputs promote to `dtype`."""
    planner, parts, results = draft.planner, schedule.parts, schedule.results
    temporaries = [Layout.dense("float64", shape) for shape in schedule.shapes[results.stop :]]
    arrays = [*draft.inputs, *draft.outputs, *map(planner.reserve, temporaries)]
    reads = [[_viewed(arrays, view) for view in part.reads] for part in parts]
    for part, buffers in zip(parts, reads, strict=True):
        picks.add_checks(draft, part.routine, _domain(buffers), buffers)

    written: dict[int, list[Buffer]] = {place: [] for place in range(results.start, len(arrays))}
    for view in (view for part in parts for view in part.writes):
        written[view.place].append(_viewed(arrays, view))
    # A kernel's outputs must be apart, so overlapping ones go to scratch and are added in turn.
    collected = {place for place, buffers in written.items() if not _are_apart(buffers)}
    is_direct = [{v.place in results and v.place not in collected for v in p.writes} for p in parts]
    if draft.accumulate and {True, False} in is_direct:  # a kernel adds to all its outputs or none
        collected.update(results)
    for place, buffers in written.items():
        if place in collected and place in results:
            arrays[place] = planner.reserve(Layout.dense("float64", schedule.shapes[place]))
        is_covered = sum(each.layout.size for each in buffers) == arrays[place].layout.size
        if place in collected or not (is_covered or (draft.accumulate and place in results)):
            draft.add_zeros(arrays[place])

    def add_copy(source: Buffer, target: Buffer, accumulate: bool) -> None:
        copy = Program.identity(1, draft.parameters)
        planner.add(Loop(copy, DOUBLE, target.layout.shape, [source], [target], accumulate))

    for part, buffers in zip(parts, reads, strict=True):
        outputs = [_viewed(arrays, view) for view in part.writes]
        working = part.routine.precision(dtype).name
        pieces = {
            j: planner.reserve(Layout.dense(working, outputs[j].layout.shape))
            for j, view in enumerate(part.writes)
            if view.place in collected
        }
        own = [pieces.get(j, output) for j, output in enumerate(outputs)]
        adds = draft.accumulate and not pieces and part.writes[0].place in results
        add_routine(draft, part.routine, dtype, _domain(buffers), buffers, own, adds)
        for j, piece in pieces.items():
            add_copy(piece, outputs[j], True)
    for place, output in zip(results, draft.outputs, strict=True):
        if place in collected:
            add_copy(arrays[place], output, draft.accumulate)


def _viewed(arrays: Sequence[Buffer], view: View) -> Buffer:
    buffer = arrays[view.place]
    _, shape, strides = buffer.layout
    spans, starts = view.select(shape)
    own = [0 if span.source is None else strides[span.source] * span.step for span in spans]
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return buffer.viewed([span.extent for span in spans], own, offset)


def _domain(buffers: Sequence[Buffer]) -> Shape:
    return broadcast(buffer.layout.shape for buffer in buffers) or ()


def _are_apart(buffers: Sequence[Buffer]) -> bool:
    """Whether no two of these views of one array have an element in common."""
    if all(buffer.layout.size == 1 for buffer in buffers):
        return len({buffer.offset for buffer in buffers}) == len(buffers)
    views = [library.View(2**48 + each.offset, each.layout, None) for each in buffers]
    return not any(overlaps(*pair) for pair in combinations(views, 2))
