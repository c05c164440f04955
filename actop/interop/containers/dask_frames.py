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
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound

_PARTITIONED = (dd.DataFrame, dd.Series)  # an Index is a Series


class _OnPartitions:
    """The call with its other inputs bound. `lazy` are the places that each partition fills."""

    def __init__(self, bound: Bound, inputs: list[Any], lazy: list[int]) -> None:
        self._again, self._title, self._lazy = bound.again, bound.routine.title, lazy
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
        """A partition's share of a summed gradient, as the one entry of a Series."""
        return pd.Series([self.result(output, *partitions)], dtype=object)


def _cannot_align(title: str) -> ValueError:
    return ValueError(
        f"{title}: Dask inputs with unknown divisions must have the same labels in each partition; "
        "call set_index on them first"
    )


def _partitioned_alike(title: str, inputs: tuple[Any, ...]) -> list[Any]:
    ndim = max(value.ndim for value in inputs if isinstance(value, _PARTITIONED))
    values = list(inputs)
    for place, value in enumerate(values):
        if isinstance(value, pd.Series | pd.DataFrame) and value.ndim == ndim:
            values[place] = value = dd.from_pandas(value, npartitions=1)
        if isinstance(value, _PARTITIONED):
            fits = value.ndim == ndim
        else:
            fits = isinstance(value, dd.Scalar) or not (
                dask.is_dask_collection(value) or np.ndim(value) >= ndim
            )
        if not fits:
            raise TypeError(
                f"{title}: beside Dask's {('Series', 'DataFrame')[ndim - 1]}, an input must be "
                "another like it, a number, or one row in memory"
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


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(bound, out, "Dask DataFrames, which are lazy")
    values = _partitioned_alike(bound.routine.title, inputs)
    routine, rank = bound.routine, max(v.ndim for v in values if isinstance(v, _PARTITIONED))
    if (axis := rules.axis_of(routine, rank)) == 0:  # a row must lie in one partition
        values = [
            v.repartition(npartitions=1) if isinstance(v, _PARTITIONED) else v for v in values
        ]
    lazy = [place for place, value in enumerate(values) if dask.is_dask_collection(value)]
    # The first argument sets the partitions, so it must not be a scalar.
    lazy.sort(key=lambda place: isinstance(values[place], dd.Scalar))
    arguments = [values[place] for place in lazy]
    # Stand-ins raise any error now, and give the columns and dtypes.
    stand_in = attrgetter("_meta_nonempty" if axis == 0 else "_meta")
    samples = bound.on(*(stand_in(v) if place in lazy else v for place, v in enumerate(values)))
    results = []
    for output, (like, sample) in enumerate(zip(bound.routine.like, samples, strict=True)):
        if sample.ndim and (like is None or isinstance(values[like], _PARTITIONED)):
            function = partial(_OnPartitions(bound, values, lazy).result, output)
            # The divisions are labels, which change with an Index's values, or are reduced away.
            is_relabelled = isinstance(sample, pd.Index) or (
                axis == 0 and output in routine.per_row
            )
            results.append(
                dd.map_partitions(function, *arguments, meta=sample, clear_divisions=is_relabelled)
            )
        else:
            function = partial(
                _OnPartitions(bound.retyped(unrounded=(output,)), values, lazy).boxed, output
            )
            boxes = dd.map_partitions(
                function, *arguments, meta=(None, object), clear_divisions=True
            )
            meta = sample if sample.ndim else (None, sample.dtype)
            total = boxes.repartition(npartitions=1).map_partitions(_total, sample.dtype, meta=meta)
            results.append(total if sample.ndim else total.max(skipna=False))
    return as_returned(results)
