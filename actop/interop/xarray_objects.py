"""xarray's objects: broadcast by the names of their dimensions, and labelled coming out."""

from typing import Any

import xarray as xr

from actop.interop.request import Request

_NAMED = (xr.DataArray, xr.Variable)


def call(request: Request, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    request.refuse_out(out, "xarray objects; pass their .data")
    if not request.method.leading:
        return xr.apply_ufunc(request.again, *inputs, dask="allowed", join="inner", keep_attrs=True)
    if datasets := [value for value in inputs if isinstance(value, xr.Dataset)]:
        return _dataset_gradients(request, inputs, list(datasets[0].data_vars))
    return request.give(_gradients(request, inputs))


def _gradients(request: Request, inputs: tuple[Any, ...]) -> list[Any]:
    """apply_ufunc cannot give a result with fewer dimensions than the broadcast."""
    joined = iter(
        xr.align(*(v for v in inputs if isinstance(v, xr.DataArray)), join="inner", copy=False)
    )
    aligned = [next(joined) if isinstance(value, xr.DataArray) else value for value in inputs]
    dims = list(dict.fromkeys(dim for v in aligned if isinstance(v, _NAMED) for dim in v.dims))
    ordered = [
        value.transpose(*dims, missing_dims="ignore") if isinstance(value, _NAMED) else value
        for value in aligned
    ]

    def spread(value: Any) -> Any:
        return value.data[tuple(slice(None) if dim in value.dims else None for dim in dims)]

    results = request.on(*(spread(v) if isinstance(v, _NAMED) else v for v in ordered))
    gradients = []
    for result, like in zip(results, request.method.like, strict=True):
        assert like is not None
        own, given = ordered[like], inputs[like]
        if isinstance(own, _NAMED):
            result = own.copy(deep=False, data=result.reshape(own.shape)).transpose(*given.dims)
            if result.shape != given.shape:  # the join left some of its labels out
                result = result.reindex_like(given, fill_value=0)
        gradients.append(result)
    return gradients


def _dataset_gradients(request: Request, inputs: tuple[Any, ...], names: list[Any]) -> Any:
    """Variable by variable. An input shared by all of them gets the sum of its gradients."""
    each = {
        n: request.on(*(v[n] if isinstance(v, xr.Dataset) else v for v in inputs)) for n in names
    }
    gradients = []
    for place, like in enumerate(request.method.like):
        parts = {name: results[place] for name, results in each.items()}
        own = inputs[like or 0]
        gradients.append(
            own.assign(parts)[names] if isinstance(own, xr.Dataset) else sum(parts.values())
        )
    return request.give(gradients)
