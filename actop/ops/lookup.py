"""A lookup of embedding bags as an operation. The kernels check what indices and offsets hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np

from actop.arrays.checks import check_broadcast
from actop.arrays.cuda_libraries import NUMBA, streams_of
from actop.arrays.draft import Draft
from actop.arrays.execute import Plans
from actop.arrays.library import CPU, Array, Library, Result, Shape, device_name, shape_of
from actop.arrays.op import Op
from actop.codegen.storage import FLOATS
from actop.interop.route import library_of
from actop.kernels.embedding.cpu_steps import CpuSteps
from actop.kernels.embedding.gpu_steps import GpuSteps
from actop.kernels.embedding.steps import BadIndexError, Features, Steps, operands_of
from actop.kernels.embedding.work import FURTHER, INDICES, OFFSETS, WEIGHTS, Pooling, Table
from actop.launch.memo import remember
from actop.launch.plan import Allocator
from actop.ops.epilogue import Epilogue

NO_WEIGHTS = 1.0  # in their place among the inputs
_MOST_CHOICES = 1024  # of options, for one set of tables
_MOST_STEPS = 64  # for one choice of options; each of numba's streams has its own


@dataclass(eq=False)
class TableSet:
    """What is the same for every lookup in some tables. Its maker keeps their memory alive."""

    title: str  # for errors
    tables: Sequence[Table]
    device: int
    padding: int | None = None  # a row that is left out of its bag
    has_last_offset: bool = True
    choices: dict[tuple[Any, ...], _Choice] = field(default_factory=dict)  # by options
    kept: dict[object, Any] = field(default_factory=dict)  # what their `Features` share


class _Choice(NamedTuple):
    """One choice of a lookup's options, checked, and what its calls have left behind."""

    numbers: tuple[int, ...]  # of the table that each feature reads
    features: Features
    pooling: Pooling
    dtype: str
    checks: bool
    plans: Plans
    steps: dict[tuple[Any, ...], Steps]  # which calls of other sizes reuse

    @classmethod
    def of(
        cls, tables: TableSet, mode: Any, chosen: Any, is_weighted: bool, dtype: Any, check: Any
    ) -> _Choice:
        title, count = tables.title, len(tables.tables)
        numbers = tuple(range(count) if chosen is None else chosen)
        if not numbers or not all(0 <= number < count for number in numbers):
            raise ValueError(
                f"{title}: features must list tables from 0 to {count - 1}, not {chosen}"
            )
        features = Features([tables.tables[n] for n in numbers], tables.padding, tables.kept)
        if mode not in ("sum", "mean", "none"):
            raise ValueError(f'{title}: mode must be "sum", "mean" or "none", not {mode!r}')
        if is_weighted and mode != "sum":
            raise ValueError(f'{title}: weights need mode "sum", not {mode!r}')
        if mode == "none" and len(widths := {table.width for table in features.tables}) > 1:
            raise ValueError(
                f'{title}: mode "none" needs tables of one width, not {sorted(widths)}'
            )
        if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
            name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else name
        if name not in FLOATS:
            raise TypeError(f"{title}: dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
        pooling = Pooling(mode, is_weighted, tables.padding is not None)
        return cls(numbers, features, pooling, name, bool(check), Plans(), {})


@final
class Lookup(Op):
    """epilogue(the pooled rows of each bag). Its inputs start with indices, offsets and weights.

    `options` are the mode, the features, whether there are weights, the dtype, and `check`.
    """

    __slots__ = ("_choice", "_epilogue", "_options", "_tables")

    def __init__(self, tables: TableSet, epilogue: Epilogue, options: tuple[Any, ...]) -> None:
        if (choice := tables.choices.get(key := (epilogue.routine, options))) is None:
            choice = remember(tables.choices, key, _Choice.of(tables, *options), _MOST_CHOICES)
        self._tables, self._epilogue, self._options, self._choice = (
            tables,
            epilogue,
            options,
            choice,
        )
        self.parameters, self.plans = epilogue.all_parameters, choice.plans

    @property
    def title(self) -> str:
        return self._tables.title

    @property
    def names(self) -> tuple[str, ...]:
        return "indices", "offsets", "weights", *self._epilogue.routine.names[1:]

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        title, names, choice, shapes = (
            self.title,
            self.names,
            self._choice,
            [*map(shape_of, inputs)],
        )
        library.check_dtypes([f"{title}: {name}" for name in names], inputs)
        for place in (INDICES, OFFSETS):
            if (dtype := library.dtype(inputs[place])) not in ("int32", "int64"):
                raise TypeError(f"{title}: {names[place]} must be int32 or int64, not {dtype}")
            if len(shape := shapes[place]) != 1:
                raise ValueError(f"{title}: {names[place]} must have one axis, not shape {shape}")
        if (device := library.device(inputs[INDICES])) != self._tables.device:
            own, theirs = map(device_name, (device, self._tables.device))
            raise ValueError(f"{title}: indices is on {own}, and the tables on {theirs}")
        if choice.pooling.is_weighted and shapes[WEIGHTS] != shapes[INDICES]:
            raise ValueError(
                f"{title}: weights must have shape {shapes[INDICES]}, one per index, "
                f"not {shapes[WEIGHTS]}"
            )
        shape = self._batch(*shapes[OFFSETS]), choice.features.columns
        if choice.pooling.mode == "none":
            shape = *shapes[INDICES], choice.features.widest
        check_broadcast(title, dict(list(zip(names, shapes, strict=True))[FURTHER:]), shape)
        return [Result(shape, choice.dtype, INDICES)]

    def _batch(self, offsets: int) -> int:
        features = len(self._choice.numbers)
        batch, rest = divmod(offsets - self._tables.has_last_offset, features)
        if batch < 0 or rest:
            raise ValueError(
                f"{self.title}: for {features} features and B samples there must be "
                f"{features}·B + 1 offsets, not {offsets}: the last is the count of indices"
            )
        return batch

    def add_steps(self, draft: Draft) -> bool:
        buffers, shapes = [*draft.inputs, *draft.outputs], [*map(shape_of, draft.values)]
        if any(buffers[place].place != place for place in (INDICES, OFFSETS)):  # it was copied
            raise ValueError(
                f"{self.title}: out must not share memory with the indices or the offsets"
            )
        self._steps(draft).add(draft.planner, buffers, self._batch(*shapes[OFFSETS]))
        is_pooled = self._choice.pooling.mode != "none"
        if not is_pooled and (origin := draft.origins[0]):
            allocate = partial(_for_each_index, draft.library, draft.results[0], origin[0])
            draft.origins[0] = allocate, INDICES
        # A coarse fingerprint rounds the length of every list that is as long as the indices.
        is_alone = shapes[INDICES] not in (shapes[OFFSETS], *shapes[FURTHER:])
        is_free = is_pooled or (not draft.written and len(shapes) == FURTHER)
        return is_alone and is_free and len(draft.planner.steps) == 1

    def _steps(self, draft: Draft) -> Steps:
        library, choice, routine = draft.library, self._choice, self._epilogue.routine
        operands = operands_of([buffer.layout for buffer in (*draft.inputs, *draft.outputs)])
        key = library, tuple(streams_of(draft.arrays)) if library is NUMBA else (), operands
        if (steps := choice.steps.get(key)) is None:
            kind: Any = CpuSteps if self._tables.device == CPU else GpuSteps
            epilogue = routine.lowered(dtype := operands[-1].dtype), routine.precision(dtype)
            own = draft.planner.backend, choice.features, choice.pooling, *epilogue, operands
            steps = kind(*own, checks=choice.checks)
        return remember(choice.steps, key, steps, _MOST_STEPS)

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        library = library_of(inputs)
        for name, value in zip(self.names, inputs, strict=True):
            library.admit(f"{self.title}: {name}", value)  # which refuses a device without kernels
        raise ValueError(
            f"{self.title}: a lookup has no gradient, and cannot be traced or transformed; "
            "call it eagerly, under torch.no_grad() if a tensor requires grad"
        )

    def in_double(self) -> Lookup:
        return Lookup(self._tables, replace(self._epilogue, is_double=True), self._options)

    def read_once(self, shapes: Sequence[Shape]) -> range:
        return range(FURTHER, len(shapes))

    def explained(self, error: Exception, indices: Array, offsets: Array) -> Exception:
        """The user's form of an error that a kernel has reported."""
        if isinstance(error, BadIndexError):
            position, feature = error.args
            table, rows = self._choice.numbers[feature], self._choice.features.tables[feature].rows
            return IndexError(
                f"{self.title}: indices[{position}] is {int(indices[position])}, "
                f"out of range for table {table}, which has {rows} rows"
            )
        return ValueError(f"{self.title}: {_fault(offsets, error.args[0], indices.shape[0])}")


def _for_each_index(
    library: Library, planned: Result, allocate: Allocator, indices: Array
) -> Array:
    """Allocates an unpooled result, which has as many rows as this call has indices."""
    if (shape := (indices.shape[0], planned.shape[1])) != planned.shape:
        allocate = library.allocator(planned._replace(shape=shape), indices)[1]
    return allocate(indices)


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
