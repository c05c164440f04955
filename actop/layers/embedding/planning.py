"""Checks and plans the lookups that share one choice of options."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from actop.arrays.cuda_libraries import NUMBA, streams_of
from actop.arrays.library import CPU, Array, Library, Result, View, is_number
from actop.arrays.numpy_library import NumpyLike
from actop.arrays.planning import keep_apart
from actop.arrays.routine import Routine
from actop.kernels.embedding.cpu_steps import CpuSteps
from actop.kernels.embedding.gpu_steps import GpuSteps
from actop.kernels.embedding.steps import (
    BadIndexError,
    Features,
    Steps,
    operands_of,
)
from actop.kernels.embedding.work import FURTHER, INDICES, OFFSETS, WEIGHTS, Mode, Pooling, Table
from actop.launch.layout import Layout
from actop.launch.native.short_path import Runnable, short_path
from actop.launch.plan import Allocator, Plan
from actop.launch.planner import Buffer, Planner
from actop.layers.checks import Shape
from actop.layers.embedding import checks

_MOST_PLANS = 4096  # at about 1 KB each


class Source(NamedTuple):
    """What is the same for every lookup in some tables."""

    title: str  # for errors
    tables: Sequence[Table]
    device: int
    padding: int | None = None  # a row that is left out of its bag
    has_last_offset: bool = True


class Options(NamedTuple):
    """All about a call that its arrays' fingerprint does not hold."""

    routine: Routine
    mode: Mode
    features: tuple[int, ...] | None
    is_weighted: bool
    dtype: Any
    checks: bool


def _new(shape: Shape, dtype: str) -> Result:
    return Result(shape, dtype, INDICES, follows_prototype=False)


class LookupPlanner:
    def __init__(
        self, source: Source, options: Options, numbers: tuple[int, ...], features: Features
    ) -> None:
        title, mode = source.title, options.mode
        if mode not in ("sum", "mean", "none"):
            raise ValueError(f'{title}: mode must be "sum", "mean" or "none", not {mode!r}')
        if options.is_weighted and mode != "sum":
            raise ValueError(f'{title}: weights need mode "sum", not {mode!r}')
        if mode == "none" and len(widths := {table.width for table in features.tables}) > 1:
            raise ValueError(
                f'{title}: mode "none" needs tables of one width, not {sorted(widths)}'
            )
        self._title, self._device, self._has_last = title, source.device, source.has_last_offset
        self._options, self._numbers, self._features = options, numbers, features
        self._dtype = checks.dtype_name(title, options.dtype)
        self._pooling = Pooling(mode, options.is_weighted, source.padding is not None)
        self._names = "indices", "offsets", "weights", *options.routine.names[1:]
        self.plans: dict[bytes, Plan] = {}  # by fingerprint
        self._steps: dict[tuple[Any, ...], Steps] = {}  # which calls of other sizes reuse

    def plan_and_run(self, call: Runnable, inputs: tuple[Any, ...], out: Any) -> Any:
        library, arrays = checks.admit(self._title, self._names, inputs, out)
        staged = out if out is None else library.stage(f"{self._title}: out", out)

        def planner(coarse: bytes | None, exact: bytes) -> Plan:
            plan, stretches = self._plan(library, arrays, staged)
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            return self.plans.setdefault(coarse if coarse and stretches else exact, plan)

        y = short_path.call(call, tuple(arrays), staged, False, planner)
        if y is None:
            raise ValueError(f"{self._title}: each array must have memory of its own")
        return y if out is None else library.deliver(out, y)

    def _plan(self, library: Library, arrays: Sequence[Array], out: Any) -> tuple[Plan, bool]:
        """The plan, and whether it serves other counts of indices."""
        views, given = list(map(library.view, arrays)), [a for a in arrays if not is_number(a)]
        if out is None:
            shape, batch = self._checked_shape(views, None)
            layout, allocate = self._allocator(library, shape, arrays[INDICES])
            target, made = View(0, layout, None), (allocate, INDICES)
        else:
            target, made, given = library.view(out), None, [*given, out]
            shape, batch = self._checked_shape(views, target)
        buffers = [Buffer(place, view.layout) for place, view in enumerate([*views, target])]
        planner = Planner(library.backend(given), len(buffers))
        if not made:
            parameters = self._options.routine.program.parameters
            keep_apart(planner, buffers, views, target, parameters, summed=FURTHER)
        streams = tuple(streams_of(given)) if library is NUMBA else ()
        step = self._steps_for((library, streams), planner, buffers).step(buffers, batch)
        results = [_new(each.shape, each.dtype) for each in planner.scratch]
        allocators = made, *[(library.allocator(r, arrays[INDICES])[1], INDICES) for r in results]
        before = None if made else library.before_writing
        plan = Plan((*planner.steps, step), allocators, 1, before, library.after(given, [None]))
        # A coarse fingerprint rounds the length of every list that is as long as the indices.
        others = [view.layout.shape for view in (views[OFFSETS], *views[FURTHER:])]
        is_alone = views[INDICES].layout.shape not in others
        is_free = self._options.mode != "none" or (out is None and len(views) == FURTHER)
        return plan, is_alone and is_free and not planner.steps

    def _allocator(self, library: Library, shape: Shape, like: Array) -> tuple[Layout, Allocator]:
        if self._dtype == "bfloat16" and isinstance(library, NumpyLike):
            importlib.import_module("ml_dtypes")
        layout, allocate = library.allocator(_new(shape, self._dtype), like)

        def for_each_index(indices: Array) -> Array:
            if (own := (indices.shape[0], shape[1])) == shape:
                return allocate(indices)
            return library.allocator(_new(own, self._dtype), indices)[1](indices)

        return layout, for_each_index if self._options.mode == "none" else allocate

    def _checked_shape(self, views: list[View], out: View | None) -> tuple[tuple[int, int], int]:
        """The result's, and the count of samples."""
        title, features, indices = self._title, self._features, views[INDICES].layout
        checks.check_inputs(
            title, (*self._names, "out"), [*views, out] if out else views, self._device
        )
        if self._options.is_weighted:
            checks.check_weights(title, views[WEIGHTS].layout, indices)
        offsets = views[OFFSETS].layout
        batch = checks.batch_of(title, offsets, len(self._numbers), has_last=self._has_last)
        is_pooled = self._options.mode != "none"
        shape = (batch, features.columns) if is_pooled else (indices.size, features.widest)
        checks.check_further(title, self._names, views, shape)
        if out:
            checks.check_out(title, out, views, shape)
        return shape, batch

    def _steps_for(self, backend_key: object, planner: Planner, buffers: list[Buffer]) -> Steps:
        operands = operands_of([buffer.layout for buffer in buffers])
        if (key := (backend_key, operands)) not in self._steps:
            routine, dtype = self._options.routine, operands[-1].dtype
            kind: Any = CpuSteps if self._device == CPU else GpuSteps
            epilogue = routine.lowered(dtype), routine.precision(dtype)
            self._steps[key] = kind(
                planner.backend,
                self._features,
                self._pooling,
                *epilogue,
                operands,
                checks=bool(self._options.checks),
            )
        return self._steps[key]

    def explained(self, error: Exception, inputs: tuple[Any, ...]) -> Exception:
        indices, offsets, *_ = checks.admit(self._title, self._names, inputs, None)[1]
        if isinstance(error, BadIndexError):
            position, feature = error.args
            table, rows = self._numbers[feature], self._features.tables[feature].rows
            return IndexError(
                f"{self._title}: indices[{position}] is {int(indices[position])}, "
                f"out of range for table {table}, which has {rows} rows"
            )
        (position,), count = error.args, indices.shape[0]
        value = int(offsets[position])
        fault = "negative" if value < 0 else f"past the {count} indices"
        if 0 <= value <= count:
            fault = f"falling from {int(offsets[position - 1])}"
        return ValueError(f"{self._title}: offsets[{position}] is {value}, {fault}")
