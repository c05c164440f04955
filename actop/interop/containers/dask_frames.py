"""Dask's DataFrames, Series and Indexes stay lazy: each partition is a call on pandas objects."""

from functools import partial
from operator import attrgetter
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

from actop.arrays import checks
from actop.arrays.op import as_returned, as_tuple
from actop.functor.views import UNKNOWN
from actop.ops.formula.base import FormulaOp, Pairing

_PARTITIONED = (dd.DataFrame, dd.Series)  # an Index is a Series


class _OnPartitions:
    """The call with its other inputs bound. `lazy` are the places that each partition fills."""

    def __init__(self, op: FormulaOp, inputs: list[Any], lazy: list[int]) -> None:
        self._again, self._title, self._lazy = op.again, op.title, lazy
        self._inputs = [None if place in lazy else value for place, value in enumerate(inputs)]
        self._is_divided = all(v.known_divisions for v in inputs if isinstance(v, _PARTITIONED))

    def result(self, output: int, *partitions: Any) -> Any:
        indexes = [p.index for p in partitions if isinstance(p, pd.Series | pd.DataFrame)]
        if not (self._is_divided or all(index.equals(indexes[0]) for index in indexes)):
            raise _cannot_align(self._title)
        given = dict(zip(self._lazy, partitions, strict=True))
        results = self._again(*(given.get(place, v) for place, v in enumerate(self._inputs)))
        return as_tuple(results)[output]

    def boxed(self, output: int, *partitions: Any) -> Any:
        """A partition's share of a sum, as the one entry of a Series."""
        return pd.Series([self.result(output, *partitions)], dtype=object)


def _cannot_align(title: str) -> ValueError:
    return ValueError(
        f"{title}: Dask inputs with unknown divisions must have the same labels in each partition; "
        "call set_index on them first"
    )


def _partitioned_alike(
    op: FormulaOp, inputs: tuple[Any, ...], pairing: Pairing, rows: int | None
) -> list[Any]:
    """`rows` is the number of the axis that the partitions cut."""
    title, values = op.title, list(inputs)
    for place, (value, axes) in enumerate(zip(inputs, pairing.inputs, strict=True)):
        if isinstance(value, pd.Series | pd.DataFrame) and axes[:1] == (rows,):
            values[place] = value = dd.from_pandas(value, npartitions=1)
        if not isinstance(value, _PARTITIONED):
            fits = isinstance(value, dd.Scalar) or not (
                dask.is_dask_collection(value) or rows in axes
            )
        elif (place, 0) in pairing.indexed:
            raise TypeError(
                f"{title} indexes {op.names[place]}, and Dask's partitions have no positions: "
                "compute it first"
            )
        else:
            fits = axes[:1] == (rows,)
        if not fits:
            raise TypeError(
                f"{title}: beside a Dask Series or DataFrame, {op.names[place]} must be another "
                "like it with the same rows, a number, or one row in memory"
            )
    frames = [value for value in values if isinstance(value, _PARTITIONED)]
    if len({frame.divisions for frame in frames}) == 1:
        return values
    if not all(frame.known_divisions for frame in frames):
        raise _cannot_align(title)
    edges = sorted({edge for frame in frames for edge in frame.divisions})
    return [v.repartition(edges, force=True) if isinstance(v, _PARTITIONED) else v for v in values]


def _total(boxes: Any, dtype: Any) -> Any:
    """Always with axes, as a partition must be."""
    total: Any = sum(boxes.tolist())
    return total.astype(dtype) if np.ndim(total) else pd.Series([total], dtype=dtype)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (*_PARTITIONED, pd.Series, pd.DataFrame)):
        return (UNKNOWN,) * value.ndim
    return () if isinstance(value, dd.Scalar) else np.shape(value)


def call(op: FormulaOp, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(op, out, "Dask DataFrames, which are lazy")
    pairing = op.pairing(list(map(_shape, inputs)))
    frames = [place for place, value in enumerate(inputs) if isinstance(value, _PARTITIONED)]
    first = max(frames, key=lambda place: (place >= op.dys, inputs[place].ndim))
    rows = next(iter(pairing.inputs[first]), None)
    values = _partitioned_alike(op, inputs, pairing, rows)
    is_joined = rows in pairing.reduced or any(
        axes[:1] != (rows,) or rows in axes[1:] for axes in pairing.outputs
    )
    if is_joined:  # the partitions cannot be computed apart
        values = [
            v.repartition(npartitions=1) if isinstance(v, _PARTITIONED) else v for v in values
        ]
    lazy = [place for place, value in enumerate(values) if dask.is_dask_collection(value)]
    # The first argument sets the partitions, so it must not be a scalar.
    lazy.sort(key=lambda place: isinstance(values[place], dd.Scalar))
    arguments = [values[place] for place in lazy]
    # Stand-ins raise any error now, and give the columns and dtypes.
    stand_in = attrgetter("_meta_nonempty" if is_joined else "_meta")
    samples = op.on(*(stand_in(v) if place in lazy else v for place, v in enumerate(values)))
    results = []
    for output, (axes, sample) in enumerate(zip(pairing.results, samples, strict=True)):
        if sample.ndim and axes[:1] == (rows,):
            function = partial(_OnPartitions(op, values, lazy).result, output)
            # The divisions are labels, which change with an Index's values.
            is_relabelled = isinstance(sample, pd.Index)
            results.append(
                dd.map_partitions(function, *arguments, meta=sample, clear_divisions=is_relabelled)
            )
        else:
            function = partial(
                _OnPartitions(op.retyped(unrounded=(output,)), values, lazy).boxed, output
            )
            boxes = dd.map_partitions(
                function, *arguments, meta=(None, object), clear_divisions=True
            )
            dtype = sample.dtypes if isinstance(sample, pd.DataFrame) else sample.dtype
            meta = sample if sample.ndim else (None, dtype)
            total = boxes.repartition(npartitions=1).map_partitions(_total, dtype, meta=meta)
            results.append(total if sample.ndim else total.max(skipna=False))
    return as_returned(results)
