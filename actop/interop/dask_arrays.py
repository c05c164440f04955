"""Dask arrays stay lazy: one task per block, which yields every gradient of that block at once."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from actop.arrays import rules
from actop.arrays.numpy_kind import NUMBERS
from actop.interop.request import Request


def _on_blocks(again: Callable[..., Any], *blocks: Any) -> Any:
    results = again(*blocks)
    return (
        tuple(map(np.asanyarray, results)) if isinstance(results, tuple) else np.asanyarray(results)
    )


def _shape(array: Any) -> tuple[int, ...]:
    """An extent that Dask does not know yet is NaN, which would equal nothing."""
    return tuple(-1 if np.isnan(extent) else extent for extent in np.shape(array))


def call(request: Request, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    request.refuse_out(out, "Dask arrays, which are lazy")
    method = request.method
    arrays = [v if type(v) in NUMBERS else da.asanyarray(v) for v in inputs]
    shapes = [_shape(array) for array in arrays]
    shape = rules.domain(method, shapes)
    # Empty stand-ins raise any error now, and give the kind and dtype of the blocks.
    empty = [da.utils.meta_from_array(a, ndim=1) if isinstance(a, da.Array) else a for a in arrays]
    if method.leading and not isinstance(arrays[0], da.Array):
        empty = [np.zeros(0, np.result_type(value)) for value in empty]
    samples = [da.utils.meta_from_array(np.asanyarray(y), len(shape)) for y in request.on(*empty)]

    index = tuple(range(len(shape)))
    arguments: list[Any] = [request.again, None]
    for array, own in zip(arrays, shapes, strict=True):
        arguments += [
            array,
            index[len(shape) - len(own) :] if isinstance(array, da.Array) else None,
        ]
    blocks = da.blockwise(
        _on_blocks, index, *arguments, meta=samples[0], token=method.title.split(".")[0]
    )
    if len(samples) == 1:
        return blocks
    owns = [shapes[like or 0] for like in method.like]
    return tuple(
        _gradient(blocks, place, shape, owns[place], samples[place]) for place in range(len(owns))
    )


def _gradient(
    blocks: Any, place: int, shape: tuple[int, ...], own: tuple[int, ...], sample: Any
) -> Any:
    """One gradient out of the tuples in `blocks`, with the blocks' partial sums added up."""
    extra = len(shape) - len(own)
    summed = tuple(a for a in range(len(shape)) if a < extra or own[a - extra] != shape[a])
    chunks = [
        (1,) * len(sizes) if axis in summed else sizes for axis, sizes in enumerate(blocks.chunks)
    ]
    parts = da.map_blocks(_pick, blocks, place, extra, chunks=tuple(chunks), meta=sample)
    if not summed:
        return parts
    return parts.sum(summed, dtype=np.float64, keepdims=True)[(0,) * extra].astype(sample.dtype)


def _pick(results: tuple[Any, ...], place: int, extra_axes: int) -> Any:
    return results[place][(np.newaxis,) * extra_axes + (...,)]
