"""Checks and plans the lookups that share one choice of options."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from actop.arrays.cuda_libraries import NUMBA, streams_of
from actop.arrays.library import CPU, Array, Library, Result, View
from actop.arrays.numpy_library import NumpyLike
from actop.arrays.routine import Routine
from actop.kernels.embedding.cpu_steps import CpuSteps
from actop.kernels.embedding.gpu_steps import GpuSteps
from actop.kernels.embedding.steps import BadIndexError, Features, Steps, operands_of
from actop.kernels.embedding.work import FURTHER, INDICES, OFFSETS, WEIGHTS, Mode, Pooling, Table
from actop.launch.memo import remember
from actop.launch.native.short_path import Runnable
from actop.launch.plan import Allocator, Plan
from actop.launch.planner import Buffer, Planner
from actop.layers.checks import Shape, check_further
from actop.layers.embedding import checks
from actop.layers.planning import Draft, run_planned

_MOST_STEPS = 64  # for one choice of options; each of numba's streams has its own


class TableSet(NamedTuple):
    """What is the same for every lookup in some tables."""

    title: str  # for errors
    tables: Sequence[Table]
    device: int
    padding: int | None = None  # a row that is left out of its bag
    has_last_offset: bool = True


class LookupOptions(NamedTuple):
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
        self,
        table_set: TableSet,
        options: LookupOptions,
        numbers: tuple[int, ...],
        features: Features,
    ) -> None:
        title, mode = table_set.title, options.mode
        if mode not in ("sum", "mean", "none"):
            raise ValueError(f'{title}: mode must be "sum", "mean" or "none", not {mode!r}')
        if options.is_weighted and mode != "sum":
            raise ValueError(f'{title}: weights need mode "sum", not {mode!r}')
        if mode == "none" and len(widths := {table.width for table in features.tables}) > 1:
            raise ValueError(
                f'{title}: mode "none" needs tables of one width, not {sorted(widths)}'
            )
        self._title, self._device, self._has_last = (
            title,
            table_set.device,
            table_set.has_last_offset,
        )
        self._options, self._numbers, self._features = options, numbers, features
        self._dtype = checks.dtype_name(title, options.dtype)
        self._pooling = Pooling(mode, options.is_weighted, table_set.padding is not None)
        self._names = "indices", "offsets", "weights", *options.routine.names[1:]
        self.plans: dict[bytes, Plan] = {}  # by fingerprint
        self._steps: dict[tuple[Any, ...], Steps] = {}  # which calls of other sizes reuse

    def plan_and_run(self, call: Runnable, inputs: tuple[Any, ...], out: Any) -> Any:
        library, arrays = checks.admit(self._title, self._names, inputs, out)
        planner = partial(self._plan, library, arrays)
        return run_planned(self._title, library, call, arrays, out, planner)

    def _plan(self, library: Library, arrays: Sequence[Array], out: Any) -> tuple[Plan, bool]:
        """The plan, and whether it serves other counts of indices."""
        views = list(map(library.view, arrays))
        shape, batch = self._checked_shape(views, None if out is None else library.view(out))
        if out is None and self._dtype == "bfloat16" and isinstance(library, NumpyLike):
            importlib.import_module("ml_dtypes")
        draft = Draft(library, arrays, out, _new(shape, self._dtype))
        if draft.allocate and self._options.mode == "none":
            draft.allocate = partial(self._for_each_index, library, shape, draft.allocate)
        draft.keep_apart(self._options.routine.program.parameters, summed=FURTHER)
        planner, buffers = draft.planner, draft.buffers
        streams = tuple(streams_of(draft.arrays)) if library is NUMBA else ()
        self._steps_for((library, streams), planner, buffers).add(planner, buffers, batch)
        # A coarse fingerprint rounds the length of every list that is as long as the indices.
        others = [view.layout.shape for view in (views[OFFSETS], *views[FURTHER:])]
        is_alone = views[INDICES].layout.shape not in others
        is_free = self._options.mode != "none" or (out is None and len(views) == FURTHER)
        return draft.plan(), is_alone and is_free and len(planner.steps) == 1

    def _for_each_index(
        self, library: Library, planned: Shape, allocate: Allocator, indices: Array
    ) -> Array:
        """An unpooled result, which has as many rows as this call has indices."""
        if (shape := (indices.shape[0], planned[1])) == planned:
            return allocate(indices)
        return library.allocator(_new(shape, self._dtype), indices)[1](indices)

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
        shapes = zip(self._names, (view.layout.shape for view in views), strict=True)
        check_further(title, dict(list(shapes)[FURTHER:]), shape)
        if out:
            checks.check_out(title, out, views, shape, self._dtype)
        return shape, batch

    def _steps_for(self, backend_key: object, planner: Planner, buffers: list[Buffer]) -> Steps:
        operands = operands_of([buffer.layout for buffer in buffers])
        if (steps := self._steps.get(key := (backend_key, operands))) is None:
            routine, dtype = self._options.routine, operands[-1].dtype
            kind: Any = CpuSteps if self._device == CPU else GpuSteps
            epilogue = routine.lowered(dtype), routine.precision(dtype)
            steps = kind(
                planner.backend,
                self._features,
                self._pooling,
                *epilogue,
                operands,
                checks=bool(self._options.checks),
            )
        return remember(self._steps, key, steps, _MOST_STEPS)

    def explained(self, error: Exception, inputs: tuple[Any, ...]) -> Exception:
        indices, offsets, *_ = checks.admit(self._title, self._names, inputs, None)[1]
        if isinstance(error, BadIndexError):
            position, feature = error.args
            table, rows = self._numbers[feature], self._features.tables[feature].rows
            return IndexError(
                f"{self._title}: indices[{position}] is {int(indices[position])}, "
                f"out of range for table {table}, which has {rows} rows"
            )
        return ValueError(f"{self._title}: {_fault(offsets, error.args[0], indices.shape[0])}")


def _fault(offsets: Array, position: int, count: int) -> str:
    """Says what is wrong with the offset at this position, for so many indices."""
    if not offsets.shape[0]:
        return f"there are no offsets, so the {count} indices are in no bag"
    value = int(offsets[position])
    if not 0 <= value <= count:
        fault = "negative" if value < 0 else f"past the {count} indices"
    elif position and value < (before := int(offsets[position - 1])):
        fault = f"falling from {before}"
    elif value and not position:
        fault = f"so indices[:{value}] are in no bag: the first offset must be 0"
    else:
        fault = (
            f"so indices[{value}:] are in no bag: the offsets must end with the count of indices, "
            f"{count}. Append it to offsets that only start each bag, as nn.EmbeddingBag's do"
        )
    return f"offsets[{position}] is {value}, {fault}"
