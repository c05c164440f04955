"""xarray's objects: broadcast by the names of their dimensions, and labelled coming out."""

from typing import Any

import numpy as np
import xarray as xr

from actop.arrays import checks
from actop.arrays.numpy_library import float_name
from actop.arrays.op import as_returned, as_tuple
from actop.functor.axis import Extent
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound

_NAMED = (xr.DataArray, xr.Variable)


def _join() -> Any:
    return xr.get_options()["arithmetic_join"]


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(bound, out, "xarray objects; pass their .data")
    options = xr.get_options()
    dims = {frozenset(value.dims) for value in inputs if isinstance(value, _NAMED)}
    if len(dims) > 1 and not options.get("arithmetic_broadcast", True):
        raise ValueError(f"{bound.routine.title}: xarray's arithmetic_broadcast is switched off")
    routine, datasets = bound.routine, [value for value in inputs if isinstance(value, xr.Dataset)]
    if datasets and (routine.dys or routine.per_row):
        names = [
            name for name in datasets[0].data_vars if all(name in d.data_vars for d in datasets)
        ]
        return (_dataset_gradients if routine.dys else _by_variable)(bound, inputs, names)
    if not routine.dys:
        return as_returned(_forward(bound, inputs))
    return as_returned(_gradients(bound, inputs))


def _forward(bound: Bound, inputs: tuple[Any, ...]) -> list[Any]:
    """apply_ufunc cannot drop a dimension, so it labels a view of each value per row."""
    routine, values = bound.routine, list[Any]()

    def full_size(*arrays: Any) -> Any:
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        values[:] = bound.retyped(keepdims=True).on(*arrays)
        results = enumerate(values)
        return as_returned(
            [np.broadcast_to(y, shape) if j in routine.per_row else y for j, y in results]
        )

    returned = xr.apply_ufunc(
        full_size if routine.per_row else bound.again,
        *inputs,
        output_core_dims=[()] * len(routine.like),
        dask="allowed",
        join=_join(),
        dataset_join="inner",
        keep_attrs=xr.get_options()["keep_attrs"] is not False and "drop_conflicts",
    )
    results = list(as_tuple(returned))
    for place in routine.per_row:
        dim = results[place].dims[axis := rules.axis_of(routine, results[place].ndim)]
        labels = results[place].isel({dim: slice(0)}).any(dim, keep_attrs=True)
        row = labels.copy(data=values[place][(slice(None),) * (axis or 0) + (0, ...)])
        if rules.extents(routine)[1][place] is Extent.KEPT:
            row = (
                row.expand_dims(dim, axis)
                if isinstance(row, xr.DataArray)
                else row.set_dims(results[place].dims)
            )
        results[place] = row
    return results


def _variables(inputs: tuple[Any, ...], name: Any) -> list[Any]:
    return [value[name] if isinstance(value, xr.Dataset) else value for value in inputs]


def _by_variable(bound: Bound, inputs: tuple[Any, ...], names: list[Any]) -> Any:
    results = zip(*(bound.on(*_variables(inputs, name)) for name in names), strict=True)
    return as_returned([xr.Dataset(dict(zip(names, each, strict=True))) for each in results])


def _aligned(inputs: tuple[Any, ...], leading: int) -> list[Any]:
    """Aligns inputs on the labels that the forward call joined. dy has those, so it comes last."""
    labelled = [place for place, value in enumerate(inputs) if isinstance(value, xr.DataArray)]
    values = dict(enumerate(inputs))
    deciding = [place for place in labelled if place >= leading]
    for places, join in (
        (deciding, _join()),
        (labelled, "exact" if _join() == "exact" else "inner"),
    ):
        joined = xr.align(*(values[place] for place in places), join=join, copy=False)
        values.update(zip(places, joined, strict=True))
    return list(values.values())


def _gradients(bound: Bound, inputs: tuple[Any, ...]) -> list[Any]:
    """apply_ufunc cannot give a result with fewer dimensions than the broadcast."""
    kept = [extent is Extent.KEPT for extent in rules.extents(bound.routine)[0]]
    pairs = zip(inputs, kept, strict=True)  # an axis of length 1 would not align with the whole
    inputs = tuple(
        v.squeeze(drop=True) if k and isinstance(v, xr.DataArray) else v for v, k in pairs
    )
    aligned = _aligned(inputs, bound.routine.leading)
    # In the forward call's order, which an axis counts in.
    named = [v for v in (*aligned[bound.routine.leading :], *aligned) if isinstance(v, _NAMED)]
    dims = list(dict.fromkeys(dim for value in named for dim in value.dims))
    if bound.routine.along and all(isinstance(v, _NAMED) or not np.ndim(v) for v in inputs):
        bound = bound.retyped(keepdims=True)  # `spread` gives a dy any dimension that it lacks
    ordered = [
        value.transpose(*dims, missing_dims="ignore") if isinstance(value, _NAMED) else value
        for value in aligned
    ]

    def spread(value: Any) -> Any:
        places = tuple(slice(None) if dim in value.dims else None for dim in dims)
        return value.data[places] if value.dims else value.data  # a scalar dy must stay one

    results = bound.on(*(spread(v) if isinstance(v, _NAMED) else v for v in ordered))
    gradients = []
    for result, like in zip(results, bound.routine.like, strict=True):
        assert like is not None
        own, given = ordered[like], inputs[like]
        if isinstance(own, _NAMED):
            result = own.copy(deep=False, data=result.reshape(own.shape)).transpose(*given.dims)
            if isinstance(given, xr.DataArray):  # the join may have added, dropped or moved labels
                result = _on_labels_of(given, result)
        gradients.append(result)
    return gradients


def _on_labels_of(given: Any, gradient: Any) -> Any:
    if _join() == "override":  # which replaced the labels and moved nothing
        return gradient.assign_coords(given.coords)
    return gradient.reindex_like(given, copy=False, fill_value=gradient.dtype.type(0))


def _dataset_gradients(bound: Bound, inputs: tuple[Any, ...], names: list[Any]) -> Any:
    """Variable by variable. An input shared by all of them gets the sum of its gradients."""
    shared = tuple(
        place
        for place, like in enumerate(bound.routine.like)
        if not isinstance(inputs[like or 0], xr.Dataset)
    )

    each = {name: bound.retyped(unrounded=shared).on(*_variables(inputs, name)) for name in names}
    gradients = []
    for place, like in enumerate(bound.routine.like):
        parts = {name: results[place] for name, results in each.items()}
        own = inputs[like or 0]
        if place not in shared:
            gradients.append(own.assign(parts)[names])
        else:  # summed in float64, and only then rounded
            dtype = getattr(own, "dtype", np.dtype(np.float64))
            total: Any = sum(parts.values())
            gradients.append(total.astype(dtype if float_name(dtype) else np.float64))
    return as_returned(gradients)
