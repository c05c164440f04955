"""The operation of an operator: a routine with values for its float parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import Array, Library, Result, Shape, View, is_number
from actop.arrays.op import Op, as_tuple
from actop.codegen.storage import NUMBER
from actop.functor.axis import Extent
from actop.functor.program import Program
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop
from actop.launch.reducing import plan_rows
from actop.ops.formula import rules
from actop.ops.formula.routine import Routine


@final
class Bound(Op):
    """A formula's forward or one of its derivatives, element-wise or along an axis."""

    __slots__ = ("again", "routine")
    takes_any_size_in_torch = True

    def __init__(self, routine: Routine, parameters: tuple[float, ...], again: Any = None) -> None:
        self.routine, self.parameters, self.plans = routine, parameters, routine.plans
        self.again = again

    @property
    def title(self) -> str:
        return self.routine.title

    @property
    def names(self) -> tuple[str, ...]:
        return self.routine.names

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.routine.like)

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        dtypes = rules.dtypes(self.routine, library, inputs)
        layouts = [Layout(NUMBER, (), ()) if is_number(v) else library.layout(v) for v in inputs]
        return rules.results(self.routine, layouts, *dtypes)

    def add_steps(self, draft: Draft) -> bool:
        routine, planner, layouts = self.routine, draft.planner, [v.layout for v in draft.views]
        dtype, _ = rules.dtypes(routine, draft.library, draft.values)
        shape = rules.domain(routine, [layout.shape for layout in layouts])
        axis, sides = rules.axis_of(routine, len(shape)), rules.extents(routine)
        inputs, outputs = (
            [_with_axis(*pair, axis, len(shape)) for pair in zip(buffers, extents, strict=True)]
            for buffers, extents in zip((draft.inputs, draft.outputs), sides, strict=True)
        )
        planner.may_stream = (
            len(draft.written) == len(outputs) == 1
            and not draft.accumulate
            and _is_streamable(draft.views, *draft.written)
        )
        is_coarse = dtype in routine.approximate_in and all(
            output.layout.dtype == dtype for output in outputs
        )
        program = routine.lowered(
            dtype,
            on_tensors=draft.library.is_torch,
            approximately=is_coarse and planner.backend.has_approximate_instructions,
        )
        loop = Loop(program, routine.precision(dtype), shape, inputs, outputs, draft.accumulate)
        if axis is not None:
            in_place = any(map(draft.is_read, draft.outputs))
            plan_rows(planner, loop, axis, routine.per_row, in_place=in_place)
            return False
        planner.add(loop)
        is_full_size = layouts[rules.first_array(layouts)].shape == shape and all(
            result.shape == shape and result.follows_prototype for result in draft.results
        )
        return is_full_size and not any(_has_batch(layout, shape) for layout in planner.scratch)

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _torch_way()(self, inputs)

    def in_double(self) -> Bound:
        return self.with_types(in_double=True)

    def backward(self, wanted: tuple[int, ...]) -> Bound:
        return Bound(self.routine.backward(wanted), self.parameters)

    def read_once(self, shapes: Sequence[Shape]) -> list[int]:
        whole = rules.domain(self.routine, shapes)
        return [place for place, shape in enumerate(shapes) if shape == whole]

    def unrounded(self, places: tuple[int, ...]) -> Bound:
        return self.with_types(unrounded=places)

    def with_types(self, **changes: Any) -> Bound:
        return Bound(self.routine.with_types(**changes), self.parameters, self.again)

    def retyped(self, **changes: Any) -> Bound:
        """Like `with_types`, but the calls that `again` makes get the changes too."""
        return Bound(
            self.routine.with_types(**changes), self.parameters, partial(self.again, **changes)
        )

    def on(self, *arrays: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls `again`, and returns the results in a tuple even if there is only one."""
        return as_tuple(self.again(*arrays, **keywords))


COPY = Bound(Routine("copy", Program.identity(1, 0), ("source",)), ())
"""Converts an array into `out` on all the cores, several times as fast as NumPy does halves."""


@lazy
def _torch_way() -> Callable[[Bound, Sequence[Any]], Callable[..., Any]]:
    from actop.interop.torch.formulas import way_of

    return way_of


def _with_axis(buffer: Buffer, extent: Extent, axis: int | None, rank: int) -> Buffer:
    """Gives a buffer that lacks the reduced axis that axis back, with a length of 1."""
    _, shape, strides = buffer.layout
    if extent is not Extent.DROPPED or len(shape) != rank - 1:
        return buffer
    return buffer.viewed((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))


def _is_streamable(inputs: Sequence[View], target: View) -> bool:
    aligned = target.address % target.layout.itemsize == 0
    return aligned and all(view.address != target.address for view in inputs)


def _has_batch(scratch: Layout, shape: Shape) -> bool:
    """Whether a scratch buffer may have to grow with the first axis of the call."""
    return len(scratch.shape) >= len(shape) and scratch.shape[:1] != (1,)
