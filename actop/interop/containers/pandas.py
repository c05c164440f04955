"""Series, DataFrames and Indexes: aligned by label going in, and labelled coming out."""

from typing import Any

import numpy as np
import pandas as pd

from actop.arrays import checks
from actop.arrays.numpy_library import NUMBERS
from actop.arrays.op import as_returned
from actop.functor.axis import Extent
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound
from actop.ops.formula.routine import Routine

_LABELLED = (pd.Series, pd.DataFrame)
_PANDAS = (*_LABELLED, pd.Index)
Indexer = Any
"""For each joined label, its position in one input's axis or -1. None if the two are the same."""


def _dtypes(value: Any) -> list[Any]:
    return list(value.dtypes) if isinstance(value, pd.DataFrame) else [value.dtype]


def _is_arrow(value: Any) -> bool:
    return any(isinstance(dtype, pd.ArrowDtype) for dtype in _dtypes(value))


def _is_nullable(value: Any) -> bool:
    return any(getattr(dtype, "na_value", None) is pd.NA for dtype in _dtypes(value))


def _values(value: Any) -> Any:
    plain = [getattr(dtype, "numpy_dtype", dtype) for dtype in _dtypes(value)]
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in plain):
        return value.to_numpy()  # for the usual error
    common = np.result_type(*plain) if plain else np.dtype(float)
    if not _is_nullable(value):
        return value.to_numpy(common)
    # The float types that pandas' own functions give.
    if _is_arrow(value):
        return value.to_numpy(common if common.kind == "f" else float, na_value=np.nan)
    return value.to_numpy(np.result_type(np.float32, common), na_value=np.nan)


def _join(axes: dict[int, Any]) -> tuple[Any, dict[int, Indexer]]:
    """The outer join of pandas arithmetic, which matches levels by name and repeats duplicates."""
    joined = next(iter(axes.values()), None)
    indexers: dict[int, Indexer] = {}
    for place, axis in axes.items():
        own = None
        if not axis.equals(joined):
            joined, moved, own = joined.join(axis, how="outer", return_indexers=True)  # type: ignore[union-attr]
            if moved is not None:
                indexers = {
                    earlier: moved if indexer is None else np.append(indexer, -1)[moved]
                    for earlier, indexer in indexers.items()
                }
        indexers[place] = own
    return joined, indexers


class _Alignment:
    """Inputs on joined labels. Beside a frame, a Series runs along the columns."""

    def __init__(self, inputs: tuple[Any, ...], leading: int) -> None:
        self.inputs = inputs
        # Frames come first, as in pandas. dy has the joined labels already, so it comes last.
        places = [place for place, value in enumerate(inputs) if isinstance(value, _PANDAS)]
        self.order = sorted(places, key=lambda place: (place < leading, -inputs[place].ndim))
        labelled = {p: inputs[p] for p in self.order if isinstance(inputs[p], _LABELLED)}
        self.last, along_last = _join({p: value.axes[-1] for p, value in labelled.items()})
        self.rows, along_rows = _join({p: v.index for p, v in labelled.items() if v.ndim == 2})
        self.indexers = {
            place: [along_rows.get(place), along_last[place]][-value.ndim :]
            for place, value in labelled.items()
        }

    def _moves(self, place: int) -> list[tuple[int, Indexer]]:
        return [pair for pair in enumerate(self.indexers.get(place, ())) if pair[1] is not None]

    def array(self, place: int) -> Any:
        """An input's values at the joined labels, and NaN at those that it lacks."""
        if place not in self.order:
            return self.inputs[place]
        values = _values(self.inputs[place])
        for axis, indexer in self._moves(place):
            if (indexer < 0).any():  # -1 then takes the NaN at the end
                widths = [(0, int(each == axis)) for each in range(values.ndim)]
                floats = values.astype(float) if values.dtype.kind in "iub" else values
                values = np.pad(floats, widths, constant_values=np.nan)
            values = values.take(indexer, axis)
        return values

    @property
    def axes(self) -> list[Any]:
        return [axis for axis in (self.rows, self.last) if axis is not None]

    def result(self, values: Any) -> Any:
        return _label(values, self.axes, [self.inputs[place] for place in self.order])

    def reduced(self, values: Any, axis: Any) -> Any:
        """A result with one value for each row. An axis that is kept has the one label 0."""
        if not (values.ndim and self.axes):
            return values
        kept = [pd.RangeIndex(1)] * (values.ndim >= len(self.axes))
        axes = [*self.axes[:axis], *kept, *self.axes[axis + 1 :]]
        return _label(values, axes, [self.inputs[place] for place in self.order])

    def per_row(self, dy: Any, axis: Any) -> Any:
        """The values of such a result's gradient, in the order of the joined labels."""
        if isinstance(dy, _LABELLED) and len(self.axes) == 2:
            labels, own = self.axes[1 - axis], min(1 - axis, dy.ndim - 1)
            dy = dy if dy.axes[own].equals(labels) else dy.reindex(labels, axis=own)
        return _values(dy) if isinstance(dy, _PANDAS) else dy

    def gradient(self, values: Any, place: int) -> Any:
        """Back on an input's own labels, summed where the join repeated one."""
        if place not in self.order:
            return values
        own, dtype = self.inputs[place], values.dtype
        for axis, indexer in self._moves(place):
            terms = np.moveaxis(values, axis, 0)
            sums = np.zeros((own.shape[axis] + 1, *terms.shape[1:]))  # the last one collects -1
            np.add.at(sums, indexer, terms)
            values = np.moveaxis(sums[:-1], 0, axis)
        return _label(values.astype(dtype, copy=False), getattr(own, "axes", []), [own])


def _label(values: Any, axes: list[Any], sources: list[Any]) -> Any:
    """Gives a result the labels of its sources. Without axes, those are all Indexes."""
    shape = tuple(map(len, axes)) or sources[0].shape
    if values.shape != shape:
        raise ValueError(
            f"a {type(sources[0]).__name__} of shape {shape} cannot grow to {values.shape}"
        )
    if axes:
        labelled = _with_attrs(
            (pd.Series, pd.DataFrame)[len(axes) - 1](values, *axes, copy=False), sources
        )
    else:
        labelled = pd.Index(values)
    if len(axes) < 2:
        names = {value.name if value.ndim == 1 else None for value in sources}
        labelled.name = names.pop() if len(names) == 1 else None
    if any(map(_is_arrow, sources)):
        return labelled.astype(f"{values.dtype}[pyarrow]")
    if any(map(_is_nullable, sources)):
        return labelled.astype("Float32" if values.dtype == np.float32 else "Float64")
    return labelled


def _with_attrs(result: Any, sources: list[Any]) -> Any:
    """Gives a result a deep copy of the last `attrs` that are not empty, as pandas does."""
    for source in sources:
        result.__finalize__(source)
    return result


def _by_column(bound: Bound, inputs: tuple[Any, ...], alignment: _Alignment) -> Any:
    """Runs a call on each column of a mixed frame, in its own dtype. Other inputs are numbers."""

    def column(place: int, joined: int) -> Any:
        if place not in alignment.indexers:
            return inputs[place]
        frame, indexer = inputs[place], alignment.indexers[place][-1]
        own = joined if indexer is None else indexer[joined]
        return frame.iloc[:, own] if own >= 0 else pd.Series(np.nan, frame.index)

    columns = [
        bound.on(*(column(place, joined) for place in range(len(inputs))))
        for joined in range(len(alignment.last))
    ]
    sources = [v for v in inputs[bound.routine.leading :] if isinstance(v, pd.DataFrame)]
    frames = (pd.concat(each, axis=1) for each in zip(*columns, strict=True))
    return as_returned([_with_attrs(f.set_axis(alignment.last, axis=1), sources) for f in frames])


def _goes_by_column(routine: Routine, inputs: tuple[Any, ...], alignment: _Alignment) -> bool:
    arrays = [value for value in inputs if type(value) not in NUMBERS]
    if routine.along or not all(isinstance(value, pd.DataFrame) for value in arrays):
        return False
    owners = [inputs[like] for like in routine.like if like is not None]
    keeps_columns = all(alignment.last.equals(getattr(own, "columns", None)) for own in owners)
    return keeps_columns and any(len(set(_dtypes(frame))) > 1 for frame in arrays)


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    routine = bound.routine
    outs = checks.outputs_of(bound, out, accumulate)
    if any(isinstance(entry, _PANDAS) for entry in outs):
        raise TypeError(f"{routine.title}: out must be a NumPy array, not a pandas object")
    # A dy with one value for each row has no part in the join.
    per_row = [p for p, extent in enumerate(rules.extents(routine)[0]) if extent is not Extent.FULL]
    alignment = _Alignment(
        tuple(0 if p in per_row else v for p, v in enumerate(inputs)), routine.leading
    )
    if out is None and _goes_by_column(routine, inputs, alignment):
        return _by_column(bound, inputs, alignment)
    arrays = [alignment.array(place) for place in range(len(inputs))]
    axis = rules.axis_of(routine, max(map(np.ndim, arrays[routine.leading :])))
    for place in per_row:
        arrays[place] = alignment.per_row(inputs[place], axis)
    if out is not None:
        return bound.again(*arrays, out=out, accumulate=accumulate)
    results = []
    for place, (values, like) in enumerate(zip(bound.on(*arrays), routine.like, strict=True)):
        if place in routine.per_row:
            results.append(alignment.reduced(values, axis))
        else:
            results.append(
                alignment.result(values) if like is None else alignment.gradient(values, like)
            )
    return as_returned(results)
