"""Pooling and its gradient, as operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar, final

from actop.arrays.draft import Draft
from actop.arrays.execute import Plans
from actop.arrays.imports import lazy
from actop.arrays.library import HALVES, Array, Library, Result, Shape, shape_of
from actop.arrays.op import Axes, Op
from actop.functor.precision import DOUBLE, SINGLE
from actop.kernels.convolution.geometry import CHANNEL, COLUMN
from actop.kernels.pooling.steps import Steps
from actop.ops.convolution.sums import order_like
from actop.ops.formula.rules import check_dy
from actop.ops.pooling.options import Options
from actop.ops.sums import with_rank

_MOST_IN_SINGLE = 2**24  # taps, whose numbers must be exact


@final
@dataclass(eq=False)
class Pool(Op):
    """The maximum or the average of each window. A maximum may keep its winners for `backward`."""

    is_max: bool
    options: Options
    again: Any = field(default=None, repr=False)
    keeps: int = 0
    is_unrounded: bool = False  # whether a 16-bit result stays in float32

    names, frozen = ("x",), ()
    further: ClassVar[dict[str, str]] = {}

    def __post_init__(self) -> None:
        self.parameters, self.plans, self.count = (), Plans(), 1 + self.keeps

    @property
    def title(self) -> str:
        return "max_pool2d" if self.is_max else "avg_pool2d"

    @cached_property
    def for_vjp(self) -> Pool:
        return replace(self, keeps=int(self.is_max), again=None)

    @cached_property
    def _gradient(self) -> PoolGradient:
        return PoolGradient(self)

    def dtype(self, library: Library, x: Array) -> str:
        library.check_dtypes(self.names, [x])
        dtype = library.promote([x])
        return "float32" if self.is_unrounded and dtype in HALVES else dtype

    def steps(self, library: Library, x: Array, *, is_backward: bool = False) -> Steps:
        is_wide = math.prod(self.options.kernel_size) > _MOST_IN_SINGLE
        precision = DOUBLE if is_wide or self.dtype(library, x) == "float64" else SINGLE
        windows = self.options.windows(self.title, shape_of(x))
        return Steps(*windows, precision, self.is_max, is_backward)

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        (x,), steps = inputs, self.steps(library, inputs[0])
        shape = *x.shape[:-2], steps.rows.outputs, steps.columns.outputs
        order = order_like(library.layout(x))
        dtypes = self.dtype(library, x), steps.precision.name
        return [Result(shape, dtype, order=order) for dtype in dtypes[: self.count]]

    def add_steps(self, draft: Draft) -> bool:
        if draft.outputs[0].layout.size:
            buffers = [with_rank(each, 4) for each in (*draft.inputs, *draft.outputs)]
            self.steps(draft.library, draft.values[0]).add(draft.planner, buffers)
        return False

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        way: Callable[..., Any] = _tensors().way_of_pool(self, inputs)
        return way

    def in_double(self) -> Pool:
        return self

    def unrounded(self, places: tuple[int, ...]) -> Pool:
        return replace(self, is_unrounded=True)

    def backward(self, wanted: tuple[int, ...], cast: str | None = None) -> PoolGradient:
        return self._gradient

    def axes(self, shapes: Sequence[Shape]) -> Axes:
        rank = len(shapes[0])
        return Axes([tuple("ncij"[-rank:])], tuple("nchw"[-rank:]), {"n", "c"})


@final
class PoolGradient(Op):
    """The gradient of `x`, from `dy`, `x` and any winners. Of `x` it reads only the layout."""

    again = None

    def __init__(self, forward: Pool) -> None:
        self.forward, self.parameters, self.plans = forward, (), Plans()

    @property
    def title(self) -> str:
        return f"{self.forward.title}.backward"

    @property
    def names(self) -> tuple[str, ...]:
        return ("dy", "x", "the winners")[: 1 + self.forward.count]

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        dy, x, *_ = inputs
        y = self.forward.results(library, [x])[0]
        library.check_dtypes(["dy"], [dy])
        check_dy(self.title, "dy", shape_of(dy), y.shape)
        return [Result(shape_of(x), library.gradient_dtype(x, y.dtype, y.dtype), 1, order=y.order)]

    def add_steps(self, draft: Draft) -> bool:
        (dy, _, *winners), dx = draft.inputs, with_rank(draft.outputs[0], 4)
        if not dx.layout.size:
            return False
        steps = self.forward.steps(draft.library, draft.values[1], is_backward=True)
        shape = *dx.layout.shape[:2], steps.rows.outputs, steps.columns.outputs
        order, dy = order_like(dx.layout), dy.viewed(shape, dy.layout.strides_over(4))
        axis = CHANNEL if order else COLUMN
        if not dy.layout.strides[axis] == dy.layout.itemsize > 0:
            dy = draft.copied(dy, steps.precision.name, order)
        steps.add(draft.planner, [dx, dy, *(with_rank(each, 4) for each in winners)])
        return False

    def read_once(self, shapes: Sequence[Shape]) -> tuple[int, ...]:
        return (1,)

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        way: Callable[..., Any] = _tensors().gradient
        return way

    def in_double(self) -> PoolGradient:
        return self


@lazy
def _tensors() -> ModuleType:
    from actop.ops.pooling import tensors

    return tensors
