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
from actop.functor.axis import is_reduction
from actop.functor.expression import Value, number, walk
from actop.functor.views import UNKNOWN, Shape
from actop.interop.containers import masked_arrays, plain
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound
from actop.ops.formula.composed import compose
from actop.ops.formula.routine import Routine
from actop.ops.formula.shaped import Shaped


def _stays(value: Any) -> bool:
    """A NumPy scalar made into a Dask array would be a host array, which no GPU block accepts."""
    return type(value) in NUMBERS or isinstance(value, np.generic | da.Array)


def _as_block(result: Any) -> Any:
    """A scalar as an array. A CuPy block must stay what it is."""
    return np.asanyarray(result) if isinstance(result, np.generic) else result


def _on_blocks(again: Callable[..., Any], *blocks: Any) -> Any:
    return as_returned([_as_block(result) for result in as_tuple(again(*blocks))])


def _shape(array: Any) -> Shape:
    """An extent that Dask does not know yet is NaN, which would equal nothing."""
    return tuple(UNKNOWN if np.isnan(n) else n for n in getattr(array, "shape", ()))


def _is_masked(array: Any) -> bool:
    return isinstance(array, da.Array) and np.ma.isMaskedArray(meta_from_array(array))


class _Lazy(masked_arrays.Arrays):
    """The `Kit` for one call on Dask arrays."""

    def __init__(self, title: str, inputs: Sequence[Any]) -> None:
        self._title, self._first = title, next(v for v in inputs if isinstance(v, da.Array))

    def run(self, bound: Bound, inputs: tuple[Any, ...]) -> Any:
        if not any(isinstance(value, da.Array) for value in inputs):
            inputs = da.asanyarray(inputs[0]), *inputs[1:]
        return _broadcasting(bound, inputs)

    def zeros(self, like: Any, shape: Sequence[Any], dtype: str) -> Any:
        if not all(extent >= 0 for extent in shape):
            raise ValueError(f"{self._title} needs known chunks here: call compute_chunk_sizes")
        if not hasattr(da.Array, "__setitem__"):
            raise TypeError(
                f"{self._title} assigns to parts of an array, which Dask cannot do under its "
                "setting array.query-planning"
            )
        like = like if isinstance(like, da.Array) else self._first
        cuts = dict(zip(like.shape, like.chunks, strict=True))
        chunks = tuple(cuts.get(extent, "auto") for extent in shape)
        return da.zeros_like(like, numpy_dtype(dtype), chunks=chunks, shape=tuple(shape))

    def term(self, gradient: Any) -> Any:
        return da.ma.filled(gradient, 0) if _is_masked(gradient) else gradient


def call(op: Bound | Shaped, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(op, out, "Dask arrays, which are lazy")
    if isinstance(op, Bound):
        return _broadcasting(op, inputs)
    arrays = [v if _stays(v) or hasattr(v, "__array_function__") else np.asarray(v) for v in inputs]
    shapes = list(map(_shape, arrays))
    masks = {place: None for place, v in enumerate(arrays) if _is_masked(v) or np.ma.is_masked(v)}
    masked_arrays.check_reductions(op, shapes, masks)
    return compose(_Lazy(op.title, arrays), op, arrays, shapes)


def _broadcasting(bound: Bound, inputs: Sequence[Any]) -> Any:
    routine = bound.routine
    arrays = [v if _stays(v) else da.asanyarray(v) for v in inputs]
    shapes = list(map(_shape, arrays))
    shape = rules.domain(routine, shapes)
    if routine.along and not _adds_up(routine):
        arrays = [_with_whole_rows(array, routine.along.axes) for array in arrays]
    # Empty stand-ins raise any error now, and give the kind and dtype of the blocks.
    empty = [meta_from_array(a, ndim=1) if isinstance(a, da.Array) else a for a in arrays]
    if routine.dys and not any(map(np.ndim, empty[routine.dys :])):  # only a dy is lazy
        sample = next(a for a in empty if np.ndim(a))
        empty[-1] = np.zeros_like(sample, np.result_type(empty[-1]))
    if routine.along:  # no rows, of one element each
        empty = [a[(..., *[None] * len(shape))] if np.ndim(a) else a for a in empty]
    samples = [meta_from_array(_as_block(y), len(shape)) for y in bound.on(*empty)]

    owns = [
        shapes[like]
        if like is not None
        else rules.row_shape(routine, shape)
        if place in routine.per_row
        else shape
        for place, like in enumerate(routine.like)
    ]
    index = tuple(range(len(shape)))
    axes = {a for v in arrays for a in range(-len(_shape(v)), 0) if v.numblocks[a] > 1}
    sums = [[a for a in sorted(axes) if a < -len(own) or own[a] == 1] for own in owns]
    # A block's share of a sum may not fit the sum's dtype, and must not be rounded to it.
    unrounded = {*bound.types.unrounded, *(place for place, own in enumerate(sums) if own)}
    arguments: list[Any] = [bound.retyped(unrounded=tuple(sorted(unrounded))).again, None]
    for array, own in zip(arrays, shapes, strict=True):
        arguments += [
            array,
            index[len(shape) - len(own) :] if isinstance(array, da.Array) else None,
        ]
    blocks = da.blockwise(
        _on_blocks, index, *arguments, meta=samples[0], token=routine.title.split(".")[0]
    )
    if owns == [shape] and not sums[0]:
        return blocks
    each = enumerate(zip(owns, sums, samples, strict=True))
    return as_returned([_result(blocks, place, *details) for place, details in each])


def _adds_up(routine: Routine) -> bool:
    """Whether the pieces of a row may be taken apart, and their results per row be added."""

    def is_local(value: Value) -> bool:
        return not any(is_reduction(v) or v.op in ("count", "position") for v in walk([value]))

    def is_linear(value: Value) -> bool:
        if value.op in ("negative", "add", "subtract"):
            return all(map(is_linear, value.args))
        if value.op in ("multiply", "divide", "times", "over"):
            a, b = value.args
            if value.op in ("multiply", "times") and is_local(a):
                a, b = b, a
            return is_linear(a) and is_local(b)
        return is_local(value.args[0]) if value.op == "sum" else value is number(0)

    outputs = enumerate(routine.program.outputs)
    return all((is_linear if j in routine.per_row else is_local)(y) for j, y in outputs)


def _with_whole_rows(array: Any, axes: Sequence[int]) -> Any:
    """Other axes are cut finer if the blocks would grow too large."""
    own = {axis + array.ndim: -1 for axis in axes if axis >= -len(_shape(array))}
    if all(array.numblocks[axis] == 1 for axis in own):
        return array
    whole = array.rechunk(own)
    limit = parse_bytes(dask.config.get("array.chunk-size"))
    is_large = math.prod(map(max, whole.chunks)) * whole.dtype.itemsize > limit
    return array.rechunk(dict.fromkeys(range(array.ndim), "auto") | own) if is_large else whole


def _result(blocks: Any, place: int, own: Shape, summed: Sequence[int], sample: Any) -> Any:
    """One result out of `blocks`, which may be tuples, with the blocks' partial sums added up."""
    extra = blocks.ndim - len(own)
    pairs = zip((1,) * extra + own, blocks.chunks, strict=True)
    chunks = tuple((1,) * len(sizes) if extent == 1 else sizes for extent, sizes in pairs)
    meta = sample.astype(np.float64) if summed else sample
    result = da.map_blocks(_pick, blocks, place, extra, chunks=chunks, meta=meta)
    if summed:
        result = result.sum(tuple(summed), keepdims=True).astype(sample.dtype)
    return result[(0,) * extra + (...,)] if extra else result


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
    if (axes := op.axes(shapes)) is None or op.again is None:
        raise TypeError(f"{op.title}: gradients take no Dask arrays; map them over the blocks")
    arguments: list[Any] = [each_block or op.again, None]
    for name, array, shape, own in zip(op.names, arrays, shapes, axes.inputs, strict=True):
        whole = {place: -1 for place, axis in enumerate(own) if axis not in axes.independent}
        if any(shape[place] == UNKNOWN for place in whole):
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
