"""The operation of a routine, with values for its float parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, final

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import Array, Library, Result, Shape, View, is_number
from actop.codegen.storage import NUMBER
from actop.functor.functor import Variant
from actop.functor.program import Program
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop
from actop.launch.reducing import plan_rows
from actop.ops.formula import picks, rules
from actop.ops.formula.base import FormulaOp, Pairing
from actop.ops.formula.routine import Routine, Types


@final
class Bound(FormulaOp):
    """A formula whose inputs simply broadcast together. Most are element-wise."""

    __slots__ = ("routine",)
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
    def like(self) -> tuple[int | None, ...]:
        return self.routine.like

    @property
    def dys(self) -> int:
        return self.routine.dys

    @property
    def types(self) -> Types:
        return self.routine.types

    @property
    def variant(self) -> Variant | None:
        return self.routine.variant

    def promoted(self, library: Library, inputs: Sequence[Array]) -> str:
        return rules.dtypes(self.routine, library, inputs)[0]

    def pairing(self, shapes: Sequence[Shape]) -> Pairing:
        inputs: list[tuple[int | None, ...]] = [tuple(range(-len(each), 0)) for each in shapes]
        whole = max(inputs[self.routine.leading :], key=len)
        reduced = set(self.routine.along.axes if self.routine.along else ())
        row = tuple(None if axis in reduced else axis for axis in whole)
        results = [row if j in self.routine.per_row else whole for j in range(self.count)]
        owns = zip(results, self.like, strict=True)
        results = [y if like is None else inputs[like] for y, like in owns]
        return Pairing(inputs, results, reduced, [whole], range(self.routine.leading, len(shapes)))

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        dtypes = rules.dtypes(self.routine, library, inputs)
        return rules.results(self.routine, layouts_of(library, inputs), *dtypes)

    def add_steps(self, draft: Draft) -> bool:
        routine, planner, layouts = self.routine, draft.planner, [v.layout for v in draft.views]
        dtype = self.promoted(draft.library, draft.values)
        shape = rules.domain(routine, [layout.shape for layout in layouts])
        planner.may_stream = (
            len(draft.written) == len(draft.outputs) == 1
            and not draft.accumulate
            and _is_streamable(draft.views, *draft.written)
        )
        picks.add_checks(draft, routine, shape, draft.inputs)
        add_routine(draft, routine, dtype, shape, draft.inputs, draft.outputs, draft.accumulate)
        is_full_size = layouts[rules.first_array(layouts)].shape == shape and all(
            result.shape == shape and result.follows_prototype for result in draft.results
        )
        has_batch = any(_has_batch(layout, shape) for layout in planner.scratch)
        return is_full_size and not (routine.along or has_batch)

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _torch_way()(self, inputs)

    def backward(self, wanted: tuple[int, ...]) -> Bound:
        return Bound(self.routine.backward(wanted), self.parameters)

    @property
    def graph_name(self) -> str:
        """A name for this operation in a compiled graph, the same in every process."""
        routine = self.routine
        facts = ",".join(map(str, (*routine.types, *(routine.along or ()))))
        return f"{routine.title}:{routine.program.digest()[:24]}:{facts}"

    def with_parameters(self, parameters: tuple[float, ...]) -> Bound:
        return Bound(self.routine, parameters)

    def read_once(self, shapes: Sequence[Shape]) -> list[int]:
        whole = rules.domain(self.routine, shapes)
        return [place for place, shape in enumerate(shapes) if shape == whole]

    def _changed(self, changes: dict[str, Any], again: Any) -> Bound:
        return Bound(self.routine.with_types(**changes), self.parameters, again)


COPY = Bound(Routine("copy", Program.identity(1, 0), ("source",)), ())
"""Converts an array into `out` on all the cores, several times as fast as NumPy does halves."""


def layouts_of(library: Library, inputs: Sequence[Array]) -> list[Layout]:
    return [Layout(NUMBER, (), ()) if is_number(v) else library.layout(v) for v in inputs]


def add_routine(
    draft: Draft,
    routine: Routine,
    dtype: str,
    shape: Shape,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    accumulate: bool,
) -> None:
    """Adds the steps of a routine over a shape, for a call whose inputs promote to `dtype`."""
    is_coarse = dtype in routine.approximate_in and all(y.layout.dtype == dtype for y in outputs)
    program = routine.lowered(
        dtype,
        on_tensors=draft.library.is_torch,
        approximately=is_coarse and draft.planner.backend.has_approximate_instructions,
    )
    loop = Loop(program, routine.precision(dtype), shape, inputs, outputs, accumulate)
    if routine.along:
        plan_rows(draft.planner, loop, routine.along, in_place=any(map(draft.is_read, outputs)))
    else:
        draft.planner.add(loop)


@lazy
def _torch_way() -> Callable[[Bound, Sequence[Any]], Callable[..., Any]]:
    from actop.interop.torch.formulas import way_of

    return way_of


def _is_streamable(inputs: Sequence[View], target: View) -> bool:
    aligned = target.address % target.layout.itemsize == 0
    return aligned and all(view.address != target.address for view in inputs)


def _has_batch(scratch: Layout, shape: Shape) -> bool:
    """Whether a scratch buffer may have to grow with the first axis of the call."""
    return len(scratch.shape) >= len(shape) and scratch.shape[:1] != (1,)
