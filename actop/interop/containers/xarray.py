"""xarray's objects: broadcast by the names of their dimensions, and labelled coming out."""

from typing import Any

import numpy as np
import xarray as xr

from actop.arrays import rules
from actop.arrays.numpy_library import float_name
from actop.arrays.routine import Bound, as_returned

_NAMED = (xr.DataArray, xr.Variable)


def _join() -> Any:
    return xr.get_options()["arithmetic_join"]


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    rules.refuse_out(bound.routine, out, "xarray objects; pass their .data")
    options = xr.get_options()
    dims = {frozenset(value.dims) for value in inputs if isinstance(value, _NAMED)}
    if len(dims) > 1 and not options.get("arithmetic_broadcast", True):
        raise ValueError(f"{bound.routine.title}: xarray's arithmetic_broadcast is switched off")
    if not bound.routine.dys:
        return xr.apply_ufunc(
            bound.again,
            *inputs,
            output_core_dims=[()] * len(bound.routine.like),
            dask="allowed",
            join=_join(),
            dataset_join="inner",
            keep_attrs=options["keep_attrs"] is not False and "drop_conflicts",
        )
    if datasets := [value for value in inputs if isinstance(value, xr.Dataset)]:
        names = [
            name for name in datasets[0].data_vars if all(name in d.data_vars for d in datasets)
        ]
        return _dataset_gradients(bound, inputs, names)
    return as_returned(_gradients(bound, inputs))


def _aligned(inputs: tuple[Any, ...], leading: int) -> list[Any]:
    """On the labels that the forward call joined. dy has those already, so it comes last."""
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
    aligned = _aligned(inputs, bound.routine.leading)
    dims = list(dict.fromkeys(dim for v in aligned if isinstance(v, _NAMED) for dim in v.dims))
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

    def variables(name: Any) -> list[Any]:
        return [value[name] if isinstance(value, xr.Dataset) else value for value in inputs]

    each = {name: bound.unrounded(shared).on(*variables(name)) for name in names}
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
