"""Series, DataFrames and Indexes: aligned by label going in, and labelled coming out."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from actop.arrays import rules
from actop.interop.request import Request

_LABELLED = (pd.Series, pd.DataFrame)
_PANDAS = (*_LABELLED, pd.Index)


def _dtypes(value: Any) -> list[Any]:
    return list(value.dtypes) if isinstance(value, pd.DataFrame) else [value.dtype]


def _is_nullable(value: Any) -> bool:
    return any(getattr(dtype, "na_value", None) is pd.NA for dtype in _dtypes(value))


def _values(value: Any) -> Any:
    if not isinstance(value, _PANDAS):
        return value
    plain = [getattr(dtype, "numpy_dtype", dtype) for dtype in _dtypes(value)]
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in plain):
        return value.to_numpy()  # for the usual error
    if _is_nullable(value):
        return value.to_numpy(np.result_type(np.float32, *plain), na_value=np.nan)
    return value.to_numpy(np.result_type(*plain) if plain else float)


def _align(inputs: tuple[Any, ...]) -> list[Any]:
    """An outer join, as in pandas arithmetic. Beside a frame, a Series runs along the columns."""

    def union(indexes: list[Any]) -> Any:
        return reduce(lambda a, b: a if a.equals(b) else a.union(b), indexes) if indexes else None

    labelled = [value for value in inputs if isinstance(value, _LABELLED)]
    last = union([value.axes[-1] for value in labelled])
    rows = union([value.index for value in labelled if value.ndim == 2])

    def conform(value: Any) -> Any:
        axes = [rows, last][-value.ndim :]
        if all(own.equals(axis) for own, axis in zip(value.axes, axes, strict=True)):
            return value
        return value.reindex(**dict(zip(("index", "columns"), axes, strict=False)))

    return [conform(value) if isinstance(value, _LABELLED) else value for value in inputs]


def _label(result: Any, sources: list[Any]) -> Any:
    sources = [value for value in sources if isinstance(value, _PANDAS)]
    if not sources:
        return result
    model = max(sources, key=lambda value: (value.ndim, isinstance(value, _LABELLED)))
    if result.shape != model.shape:
        raise ValueError(
            f"a {type(model).__name__} of shape {model.shape} cannot grow to {result.shape}"
        )
    if isinstance(model, pd.DataFrame):
        labelled = pd.DataFrame(result, model.index, model.columns, copy=False)
    else:
        name = model.name if all(value.name == model.name for value in sources) else None
        if isinstance(model, pd.Index):
            return pd.Index(result, name=name)
        labelled = pd.Series(result, model.index, name=name, copy=False)
    labelled.attrs = model.attrs
    if any(map(_is_nullable, sources)):
        return labelled.astype("Float32" if result.dtype == np.float32 else "Float64")
    return labelled


def _by_column(request: Request, frames: list[Any]) -> Any:
    """Each column of a mixed frame keeps its own dtype."""
    model = frames[-1]
    columns = [
        request.again(*(f.iloc[:, place] for f in frames)) for place in range(model.shape[1])
    ]
    result = pd.concat(columns, axis=1).set_axis(model.columns, axis=1)
    result.attrs = model.attrs
    return result


def call(request: Request, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    method = request.method
    outs = rules.outputs_of(method, out, accumulate)
    if any(isinstance(entry, _PANDAS) for entry in outs):
        raise TypeError(f"{method.title}: out must be a NumPy array, not a pandas object")
    aligned = _align(inputs)
    if out is not None:
        return request.again(*map(_values, aligned), out=out, accumulate=accumulate)
    all_frames = all(isinstance(value, pd.DataFrame) for value in aligned)
    if all_frames and len(method.like) == 1 and any(len(set(_dtypes(f))) > 1 for f in aligned):
        return _by_column(request, aligned)
    results = []
    for result, like in zip(request.on(*map(_values, aligned)), method.like, strict=True):
        labelled = _label(result, aligned if like is None else [aligned[like]])
        if like is not None and aligned[like] is not inputs[like]:
            labelled = labelled.reindex_like(inputs[like])
        results.append(labelled)
    return request.give(results)
