"""Series, DataFrames and Indexes: aligned by label going in, and labelled coming out."""

from typing import Any

import numpy as np
import pandas as pd

from actop.arrays import checks
from actop.arrays.numpy_library import NUMBERS
from actop.arrays.op import as_returned
from actop.functor.views import UNKNOWN
from actop.interop.containers import labels
from actop.ops.formula.base import FormulaOp, Numbers
from actop.ops.formula.bound import Bound

_LABELLED = (pd.Series, pd.DataFrame)
_PANDAS = (*_LABELLED, pd.Index)
_At = tuple[int, int]
"""The place of an input, and one of its axes."""
Indexer = Any
"""For each joined label, its position in one input's axis or -1. None if the two are the same."""


def _dtypes(value: Any) -> list[Any]:
    return list(value.dtypes) if isinstance(value, pd.DataFrame) else [value.dtype]


def _is_arrow(value: Any) -> bool:
    return any(isinstance(dtype, pd.ArrowDtype) for dtype in _dtypes(value))


def _is_nullable(value: Any) -> bool:
    return any(getattr(dtype, "na_value", None) is pd.NA for dtype in _dtypes(value))


def _values(value: Any, *, is_index: bool = False) -> Any:
    plain = [getattr(dtype, "numpy_dtype", dtype) for dtype in _dtypes(value)]
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in plain):
        return value.to_numpy()  # for the usual error
    common = np.result_type(*plain) if plain else np.dtype(float)
    if not _is_nullable(value) or (is_index and not np.any(value.isna())):
        return value.to_numpy(common)
    # The float types that pandas' own functions give.
    if _is_arrow(value):
        return value.to_numpy(common if common.kind == "f" else float, na_value=np.nan)
    return value.to_numpy(np.result_type(np.float32, common), na_value=np.nan)


def _join(axes: dict[_At, Any]) -> tuple[Any, dict[_At, Indexer]]:
    """The outer join of pandas arithmetic, which matches levels by name and repeats duplicates."""
    joined = next(iter(axes.values()))
    indexers: dict[_At, Indexer] = {}
    for at, axis in axes.items():
        own = None
        if not axis.equals(joined):
            joined, moved, own = joined.join(axis, how="outer", return_indexers=True)
            if moved is not None:
                indexers = {
                    earlier: moved if indexer is None else np.append(indexer, -1)[moved]
                    for earlier, indexer in indexers.items()
                }
        indexers[at] = own
    return joined, indexers


class _Alignment:
    """Inputs on joined labels. Axes are joined where NumPy's shapes make them meet."""

    def __init__(self, op: FormulaOp, inputs: tuple[Any, ...]) -> None:
        self._op, self.inputs = op, inputs
        shapes = [(UNKNOWN,) * v.ndim if isinstance(v, _PANDAS) else np.shape(v) for v in inputs]
        self.pairing = pairing = op.pairing(shapes)
        # Frames come first, as in pandas.
        places = [place for place, value in enumerate(inputs) if isinstance(value, _PANDAS)]
        self._order = sorted(places, key=lambda place: (place < op.dys, -inputs[place].ndim))
        meeting: dict[int | None, dict[_At, Any]] = {}
        for place in self._order:
            axes = getattr(inputs[place], "axes", ())
            if len(axes) == 2 and (place, 0) in pairing.indexed:
                raise TypeError(
                    f"{op.title} indexes the first axis of {op.names[place]}, where a DataFrame "
                    "might mean a column: pass a plain array"
                )
            for axis, (number, own) in enumerate(zip(pairing.inputs[place], axes, strict=False)):
                if number is not None:
                    meeting.setdefault(number, {})[place, axis] = own
        self.labels: dict[int | None, Any] = {}
        self.indexers: dict[_At, Indexer] = {}
        for number, axes in meeting.items():
            self.labels[number] = self._joined(axes)
        for place, axis, number, positions in labels.sliced(op, pairing, inputs):
            if isinstance(inputs[place], _LABELLED):
                own = inputs[place].axes[axis].take(positions)
                if not self.labels.setdefault(number, own).equals(own):
                    raise labels.mismatch(op, place, axis, "the formula slices it by position")

    def _joined(self, axes: dict[_At, Any]) -> Any:
        """A dy only follows the labels that the forward call joined."""
        op = self._op
        deciding = {at: own for at, own in axes.items() if at[0] >= op.dys} or axes
        joined, indexers = _join(deciding)
        self.indexers |= indexers
        for at, own in axes.items():
            if at in deciding:
                labels.check_join(op, self.pairing, at, own, joined)
            elif not own.equals(joined):
                same, _, self.indexers[at] = joined.join(own, how="left", return_indexers=True)
                if not same.equals(joined):
                    raise labels.mismatch(op, *at, "some of them repeat")
        return joined

    def _moves(self, place: int) -> list[tuple[int, Indexer]]:
        pairs = self.indexers.items()
        return [(axis, moved) for (own, axis), moved in pairs if own == place and moved is not None]

    def array(self, place: int) -> Any:
        """An input's values at the joined labels, and NaN at those that it lacks."""
        if place not in self._order:
            return self.inputs[place]
        values = _values(self.inputs[place], is_index=labels.is_index(self._op, place))
        for axis, indexer in self._moves(place):
            if (indexer < 0).any():  # -1 then takes the NaN at the end
                widths = [(0, int(each == axis)) for each in range(values.ndim)]
                floats = values.astype(float) if values.dtype.kind in "iub" else values
                values = np.pad(floats, widths, constant_values=np.nan)
            values = values.take(indexer, axis)
        return values

    def result(self, values: Any, numbers: Numbers) -> Any:
        """A result that is no gradient. An axis that keepdims has left has the one label 0."""
        op, axes = self._op, [self.labels.get(number) for number in numbers]
        places = [place for place in self._order if labels.of_outputs(self.pairing, place)]
        sources = [self.inputs[place] for place in places if not labels.is_index(op, place)]
        known = [axis for axis in axes if axis is not None]
        if labels.method_of(op) in ("hessian", "jacobian"):
            if not known or values.ndim > 2:
                return values
        elif not (values.ndim and places):
            return values
        elif len(known) < len(numbers) - numbers.count(None):  # an Index's axis, or an array's
            return _label(values, known, [self.inputs[place] for place in places])
        pairs = zip(axes, values.shape, strict=True)
        return _label(values, [pd.RangeIndex(n) if a is None else a for a, n in pairs], sources)

    def gradient(self, values: Any, place: int) -> Any:
        """Back on an input's own labels, summed where the join repeated one."""
        if place not in self._order:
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
    shape = tuple(map(len, axes[:2])) or sources[0].shape
    if values.shape != shape:
        raise ValueError(f"a pandas object of shape {shape} cannot grow to {values.shape}")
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


def _by_column(op: FormulaOp, inputs: tuple[Any, ...], alignment: _Alignment) -> Any:
    """Runs a call on each column of a mixed frame, in its own dtype. Other inputs are numbers."""

    def column(place: int, joined: int) -> Any:
        if not isinstance(frame := inputs[place], pd.DataFrame):
            return frame
        indexer = alignment.indexers.get((place, 1))
        own = joined if indexer is None else indexer[joined]
        return frame.iloc[:, own] if own >= 0 else pd.Series(np.nan, frame.index)

    names = alignment.labels[-1]
    columns = [
        op.on(*(column(place, joined) for place in range(len(inputs))))
        for joined in range(len(names))
    ]
    sources = [v for v in inputs[op.dys :] if isinstance(v, pd.DataFrame)]
    frames = (pd.concat(each, axis=1) for each in zip(*columns, strict=True))
    return as_returned([_with_attrs(f.set_axis(names, axis=1), sources) for f in frames])


def _goes_by_column(op: FormulaOp, inputs: tuple[Any, ...], alignment: _Alignment) -> bool:
    arrays = [value for value in inputs if type(value) not in NUMBERS]
    if not (isinstance(op, Bound) and all(isinstance(value, pd.DataFrame) for value in arrays)):
        return False
    owners = [inputs[like] for like in op.like if like is not None]
    keeps_columns = all(alignment.labels[-1].equals(getattr(v, "columns", None)) for v in owners)
    return keeps_columns and any(len(set(_dtypes(frame))) > 1 for frame in arrays)


def call(op: FormulaOp, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    outs = checks.outputs_of(op, out, accumulate)
    if any(isinstance(entry, _PANDAS) for entry in outs):
        raise TypeError(f"{op.title}: out must be a NumPy array, not a pandas object")
    alignment = _Alignment(op, inputs)
    if out is None and _goes_by_column(op, inputs, alignment):
        return _by_column(op, inputs, alignment)
    arrays = [alignment.array(place) for place in range(len(inputs))]
    if out is not None:
        return op.again(*arrays, out=out, accumulate=accumulate)
    results = zip(op.on(*arrays), op.like, alignment.pairing.results, strict=True)
    return as_returned(
        [
            alignment.result(values, numbers) if like is None else alignment.gradient(values, like)
            for values, like, numbers in results
        ]
    )
