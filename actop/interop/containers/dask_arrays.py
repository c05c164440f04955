"""Dask arrays stay lazy: one task per block, which yields every result of that block at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.utils import parse_bytes

from actop.arrays import checks
from actop.arrays.numpy_library import NUMBERS, NUMPY, numpy_dtype
from actop.arrays.op import Op, as_returned, as_tuple
from actop.interop.containers import plain
from actop.interop.containers.rows import Kept
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound


def _stays(value: Any) -> bool:
    """A NumPy scalar made into a Dask array would be a host array, which no GPU block accepts."""
    return type(value) in NUMBERS or isinstance(value, np.generic | da.Array)


def _as_block(result: Any) -> Any:
    """A scalar as an array. A CuPy block must stay what it is."""
    return np.asanyarray(result) if isinstance(result, np.generic) else result


def _on_blocks(again: Callable[..., Any], *blocks: Any) -> Any:
    return as_returned([_as_block(result) for result in as_tuple(again(*blocks))])


def _shape(array: Any) -> tuple[int, ...]:
    """An extent that Dask does not know yet is NaN, which would equal nothing."""
    return tuple(-1 if np.isnan(extent) else extent for extent in getattr(array, "shape", ()))


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(bound, out, "Dask arrays, which are lazy")
    routine = bound.routine
    arrays = [v if _stays(v) else da.asanyarray(v) for v in inputs]
    shape = rules.domain(routine, [_shape(array) for array in arrays])
    kept = Kept(bound, arrays, len(shape))
    bound, arrays = kept.bound, [_with_whole_rows(a, kept.axis, len(shape)) for a in kept.inputs]
    shapes = [_shape(array) for array in arrays]
    # Empty stand-ins raise any error now, and give the kind and dtype of the blocks.
    empty = [meta_from_array(a, ndim=1) if isinstance(a, da.Array) else a for a in arrays]
    if routine.dys and not any(map(np.ndim, empty[routine.dys :])):  # only a dy is lazy
        sample = next(a for a in empty if np.ndim(a))
        empty[-1] = np.zeros_like(sample, np.result_type(empty[-1]))
    if routine.along:  # no rows, of one element each
        empty = [a[:, None] if np.ndim(a) else a for a in empty]
    trial = bound.retyped(axis=1) if routine.along else bound
    samples = [meta_from_array(_as_block(y), len(shape)) for y in trial.on(*empty)]

    index = tuple(range(len(shape)))
    summed = tuple(j for j, i in enumerate(routine.like) if i is not None and shapes[i] != shape)
    # A block's share of a sum may not fit the sum's dtype, and must not be rounded to it.
    arguments: list[Any] = [bound.retyped(unrounded=summed).again, None]
    for array, own in zip(arrays, shapes, strict=True):
        arguments += [
            array,
            index[len(shape) - len(own) :] if isinstance(array, da.Array) else None,
        ]
    blocks = da.blockwise(
        _on_blocks, index, *arguments, meta=samples[0], token=routine.title.split(".")[0]
    )
    if len(samples) == 1 and not (summed or routine.per_row):
        return blocks
    results = []
    for place, (like, sample) in enumerate(zip(routine.like, samples, strict=True)):
        if place in routine.per_row:
            chunks = [
                (1,) if axis == kept.axis else sizes for axis, sizes in enumerate(blocks.chunks)
            ]
            rows = da.map_blocks(_pick, blocks, place, 0, chunks=tuple(chunks), meta=sample)
            results.append(kept.returned(place, rows))
        else:
            results.append(
                _result(blocks, place, shape, shape if like is None else shapes[like], sample)
            )
    return as_returned(results)


def _with_whole_rows(array: Any, axis: int | None, rank: int) -> Any:
    """Other axes are cut finer if the blocks would grow too large."""
    if axis is None or not isinstance(array, da.Array) or (own := axis - rank + array.ndim) < 0:
        return array
    if array.numblocks[own] == 1:
        return array
    whole = array.rechunk({own: -1})
    limit = parse_bytes(dask.config.get("array.chunk-size"))
    is_large = math.prod(map(max, whole.chunks)) * whole.dtype.itemsize > limit
    return (
        array.rechunk({a: -1 if a == own else "auto" for a in range(array.ndim)})
        if is_large
        else whole
    )


def _result(
    blocks: Any, place: int, shape: tuple[int, ...], own: tuple[int, ...], sample: Any
) -> Any:
    """One result out of `blocks`, which may be tuples, with the blocks' partial sums added up."""
    extra = len(shape) - len(own)
    summed = tuple(a for a in range(len(shape)) if a < extra or own[a - extra] != shape[a])
    chunks = [
        (1,) * len(sizes) if axis in summed else sizes for axis, sizes in enumerate(blocks.chunks)
    ]
    meta = sample.astype(np.float64) if summed else sample
    parts = da.map_blocks(_pick, blocks, place, extra, chunks=tuple(chunks), meta=meta)
    if not summed:
        return parts
    return parts.sum(summed, keepdims=True)[(0,) * extra].astype(sample.dtype)


def _pick(results: Any, place: int, extra_axes: int) -> Any:
    return as_tuple(results)[place][(np.newaxis,) * extra_axes + (...,)]


class _Phantom(NamedTuple):
    """Stands in for a lazy array in an operation's checks."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]


def by_axes(op: Op, inputs: Sequence[Any], out: Any, _: bool, each_block: Any = None) -> Any:
    """Runs an operation other than a formula, cut along the axes that it leaves independent."""
    checks.refuse_out(op, out, "Dask arrays, which are lazy")
    like = next(meta_from_array(value) for value in inputs if isinstance(value, da.Array))
    arrays = list(map(_as_lazy, op.names, inputs))
    shapes = list(map(_shape, arrays))
    phantoms = [
        _Phantom(shape, array.dtype, (0,) * len(shape)) if isinstance(array, da.Array) else array
        for array, shape in zip(arrays, shapes, strict=True)
    ]
    result = op.results(NUMPY, phantoms)[0]
    if (axes := op.axes(list(map(len, shapes)))) is None or op.again is None:
        raise TypeError(f"{op.title}: gradients take no Dask arrays; map them over the blocks")
    arguments: list[Any] = [each_block or op.again, None]
    for name, array, shape, own in zip(op.names, arrays, shapes, axes.inputs, strict=True):
        whole = {place: -1 for place, axis in enumerate(own) if axis not in axes.independent}
        if any(shape[place] == -1 for place in whole):
            raise ValueError(
                f"{op.title}: only the batch of {name} may have unknown chunks: "
                "call compute_chunk_sizes"
            )
        arguments += [array.rechunk(whole), own] if isinstance(array, da.Array) else [array, None]
    extents = zip(axes.result, result.shape, strict=True)
    return da.blockwise(
        _on_blocks,
        axes.result,
        *arguments,
        new_axes={axis: extent for axis, extent in extents if axis not in axes.independent},
        concatenate=True,
        meta=np.empty_like(like, numpy_dtype(result.dtype), shape=(0,) * len(result.shape)),
        token=op.title,
    )


def _as_lazy(name: str, value: Any) -> Any:
    """An array that is not lazy becomes one block, so that only the batch decides the cuts."""
    plain.check_plain(name, meta_from_array(value) if isinstance(value, da.Array) else value)
    if _stays(value):
        return value if isinstance(value, da.Array) else NUMPY.admit(name, value)
    array = value if hasattr(value, "__array_function__") else np.asarray(value)
    return da.from_array(array, chunks=-1, asarray=False)
