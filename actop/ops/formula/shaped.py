"""The operation of a formula whose arrays do not simply broadcast: it is planned for each shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

from actop.arrays.draft import Draft
from actop.arrays.execute import Plans
from actop.arrays.imports import lazy
from actop.arrays.library import Array, Library, Result, Shape, shape_of
from actop.codegen.storage import FLOATS, ITEMSIZE, NUMBER
from actop.functor.functor import Variant
from actop.functor.shapes import broadcast
from actop.launch.layout import Layout
from actop.ops.formula import rules
from actop.ops.formula.base import FormulaOp, Pairing
from actop.ops.formula.bound import Bound, layouts_of
from actop.ops.formula.pairing import pairing_of
from actop.ops.formula.parts import Schedule
from actop.ops.formula.routine import Types
from actop.ops.formula.source import Method, Source
from actop.ops.formula.steps import add_schedule


@final
class Shaped(FormulaOp):
    """Any method of a formula that reduces or indexes, and any formula's methods for fitting."""

    __slots__ = ("_types", "method", "source")

    def __init__(
        self,
        source: Source,
        method: Method,
        types: Types,
        parameters: tuple[float, ...],
        again: Any = None,
    ) -> None:
        self.source, self.method, self._types = source, method, types
        self.parameters, self.again = parameters, again
        plans = source.plans.get(key := (method, types))
        self.plans = source.plans.setdefault(key, Plans()) if plans is None else plans

    @property
    def title(self) -> str:
        name = self.source.functor.name
        return name if self.method.name == "forward" else f"{name}.{self.method.name}"

    @property
    def names(self) -> tuple[str, ...]:
        if self.method.name == "backward_from_output":
            return "dy", "y"
        return *self.source.dy_names[: self.dys], *self.source.names

    @property
    def like(self) -> tuple[int | None, ...]:
        (name, wanted), outputs = self.method, self.source.routine.like
        gradients = tuple(place + self.dys for place in wanted)
        own = {"backward": gradients, "value_and_grad": outputs + gradients}
        return (1,) if name == "backward_from_output" else own.get(name, outputs)

    @property
    def dys(self) -> int:
        return len(self.source.routine.like) if self.method.name.startswith("backward") else 0

    @property
    def types(self) -> Types:
        return self._types

    @property
    def variant(self) -> Variant | None:
        return self.source.variant if self.method.name == "forward" else None

    def schedule(self, shapes: Sequence[Shape]) -> Schedule:
        return self.source.schedule(self.method, self._types, tuple(shapes))

    def part(self, shapes: Sequence[Shape], place: int) -> Bound:
        """One part of a call on inputs of these shapes, as an operation of its own."""
        again = self.again and partial(self.again, part=(tuple(shapes), place))
        return Bound(self.schedule(shapes).parts[place].routine, self.parameters, again)

    def pairing(self, shapes: Sequence[Shape]) -> Pairing:
        return pairing_of(self.source, self.method, tuple(shapes))

    def promoted(self, library: Library, inputs: Sequence[Array]) -> str:
        library.check_dtypes(self.names, inputs)
        source, own = self.source, list(inputs[self.dys :])
        for place in source.indices:
            if not (type(own[place]) is int or _is_integer(library, own[place])):
                kind = getattr(own[place], "dtype", type(own[place]).__name__)
                raise TypeError(
                    f"{self.title}: {source.names[place]} must hold integers, not {kind}"
                )
        values = {place: value for place, value in enumerate(own) if place not in source.indices}
        for place in values if library.is_torch else ():  # where an element does not widen an axis
            views = [view for view in source.views if view.place == place]
            rank = len(shape_of(own[place]))
            if rank and views and not any(view.rank(rank) for view in views):
                values[place] = own[place].new_empty(())
        return self._types.dtype or library.promote(list(values.values()))

    def dtypes(self, library: Library, inputs: Sequence[Array]) -> tuple[str, list[str]]:
        """The dtype that the inputs promote to, and that of each result."""
        dtype = self.promoted(library, inputs)
        working = "float64" if dtype == "float64" or self._types.in_double else "float32"
        gradients = [library.gradient_dtype(value, dtype, working) for value in inputs]
        own = [dtype if like is None else gradients[like] for like in self.like]
        if self.method.name == "hessian":
            own = [
                max((gradients[place] for place in self.method.wanted), key=ITEMSIZE.__getitem__)
            ]
        return dtype, ["float64" if j in self._types.unrounded else t for j, t in enumerate(own)]

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        dtypes, layouts = self.dtypes(library, inputs)[1], layouts_of(library, inputs)
        schedule = self.schedule([layout.shape for layout in layouts])
        shapes = [schedule.shapes[place] for place in schedule.results]
        if self.method.name == "jacobian":  # each column is dense, as kernels and LAPACK like it
            order = Layout.dense("bool", shapes[0][-1:] + shapes[0][:-1]).strides
            return [
                Result(
                    shapes[0], dtypes[0], rules.first_array(layouts), False, order[1:] + order[:1]
                )
            ]
        whole = [view.place + self.dys for view in self.source.views if view.is_whole]
        return [
            rules.result(shape, dtype, layouts, sorted(whole) if like is None else [like])
            for shape, dtype, like in zip(shapes, dtypes, self.like, strict=True)
        ]

    def add_steps(self, draft: Draft) -> bool:
        schedule = self.schedule([view.layout.shape for view in draft.views])
        add_schedule(draft, schedule, self.promoted(draft.library, draft.values))
        return False

    def read_once(self, shapes: Sequence[Shape]) -> list[int]:
        """Those that only the last part reads, element by element, if it writes all the results."""
        schedule = self.schedule(shapes)
        last = schedule.parts[-1] if schedule.parts else None
        if not last or sorted(view.place for view in last.writes) != list(schedule.results):
            return []
        if not all(view.is_whole for view in last.writes):
            return []
        whole = broadcast(view.select(schedule.shapes[view.place]).shape for view in last.reads)
        places = [view.place for part in schedule.parts for view in part.reads]
        views = (view for view in last.reads if not view.chain and view.place < len(shapes))
        return [v.place for v in views if shapes[v.place] == whole and places.count(v.place) == 1]

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _torch_way()(self, inputs)

    def backward(self, wanted: tuple[int, ...]) -> Shaped:
        assert self.method.name == "forward"
        return Shaped(self.source, Method("backward", wanted), self._types, self.parameters)

    def _changed(self, changes: dict[str, Any], again: Any) -> Shaped:
        types = self._types._replace(**changes)
        return Shaped(self.source, self.method, types, self.parameters, again)


def _is_integer(library: Library, value: Array) -> bool:
    name = getattr(getattr(value, "dtype", None), "name", None) or library.dtype(value)
    return name not in (*FLOATS, NUMBER, "bool")


@lazy
def _torch_way() -> Callable[[Shaped, Sequence[Any]], Callable[..., Any]]:
    from actop.interop.torch.formulas import shaped_way_of

    return shaped_way_of
