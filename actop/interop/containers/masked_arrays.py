"""Masked arrays: a result is masked wherever an input is, and reductions leave those places out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays import checks
from actop.arrays.execute import execute
from actop.arrays.library import Library, Shape
from actop.arrays.numpy_library import NUMPY, numpy_dtype
from actop.arrays.op import as_returned, as_tuple
from actop.functor.axis import is_reduction
from actop.functor.expression import walk
from actop.functor.shapes import long_axes
from actop.interop.containers.subclasses import takes_over
from actop.ops.formula import rules
from actop.ops.formula.bound import COPY, Bound
from actop.ops.formula.composed import Kit, compose
from actop.ops.formula.shaped import Shaped


def _data(value: Any) -> Any:
    return value.data if isinstance(value, np.ma.MaskedArray) else value


def _reduced(mask: Any, shape: Shape) -> Any:
    """A sum is masked only where all its terms are."""
    extra = mask.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, extent in enumerate(shape) if extent == 1))
    return np.array(mask.all(axes, keepdims=True).reshape(shape) if axes else mask)


def check_reductions(op: Shaped, shapes: Sequence[Shape], masks: dict[int, Any]) -> None:
    """Raises if a reduction would leave out the masked places of an input that it does not read.

    A kernel has one mask for all its inputs. `masks` has one for each place that may have any.
    """
    masks = {place - op.dys: mask for place, mask in masks.items()}
    for section in op.source.sections(tuple(shapes[op.dys :])).each if masks else ():
        axes = section.along.axes if section.along else ()
        masked = [view for view in section.reads if view.place in masks and axes]
        if masked and section.along and section.along.picks:
            name = op.source.names[masked[0].place]
            raise TypeError(f"{op.title}: {name} has a mask, and a gather has none: fill it first")
        for reduction in filter(is_reduction, walk(section.outputs)):
            inputs = (v for v in walk(reduction.args, is_reduction) if v.op == "input")
            read = [view for v in inputs if (view := section.reads[v.payload]) in masked]
            for view in (each for each in masked if each not in read):
                own, shape = masks[view.place], view.select(shapes[view.place + op.dys]).shape
                alike = (masks[other.place] for other in read if other.chain == view.chain)
                is_covered = own is not None and any(np.array_equal(own, m) for m in alike)
                if not (is_covered or long_axes(shape).isdisjoint(axes)):
                    raise ValueError(
                        f"{op.title}: {op.source.names[view.place]} has a mask, but one of the "
                        "reductions does not read it: give all the inputs one mask, or fill it"
                    )


class Arrays(Kit):
    """The `Kit` for masked arrays. Dask's is made from it."""

    library: Library = NUMPY

    def run(self, bound: Bound, inputs: tuple[Any, ...]) -> Any:
        return call(bound, inputs, None, False)

    def array(self, number: Any, like: Any) -> Any:
        return np.asarray(number)

    def zeros(self, like: Any, shape: Sequence[Any], dtype: str) -> Any:
        return np.ma.zeros(tuple(shape), numpy_dtype(dtype))

    def converted(self, array: Any, dtype: str) -> Any:
        return array if NUMPY.dtype(array) == dtype else array.astype(numpy_dtype(dtype))

    def term(self, gradient: Any) -> Any:
        return np.ma.filled(gradient, 0)


def _broadcasting(
    bound: Bound, inputs: tuple[Any, ...], outs: tuple[Any, ...], accumulate: bool
) -> list[tuple[Any, Any]]:
    """The data and the mask of each result."""
    routine, shapes = bound.routine, [np.shape(value) for value in inputs]
    mask, data = np.zeros(rules.domain(routine, shapes), bool), list(map(_data, inputs))
    for value in inputs:
        mask |= np.ma.getmask(value)
    is_summed = any(like is not None and shapes[like] != mask.shape for like in routine.like)
    if (routine.along or is_summed) and mask.any():
        _check_plain(bound, inputs)
        skipping = Bound(routine.with_mask, bound.parameters)
        results = as_tuple(execute(NUMPY, skipping, (*data, mask), outs, accumulate))
    else:
        results = bound.on(*data, out=outs, accumulate=accumulate)
    return [(result, _reduced(mask, np.shape(result))) for result in results]


def _shaped(
    op: Shaped, inputs: tuple[Any, ...], outs: tuple[Any, ...], accumulate: bool
) -> list[tuple[Any, Any]]:
    """The data and the mask of each result."""
    masks = {place: v.mask for place, v in enumerate(inputs) if np.ma.is_masked(v)}
    if not masks:
        results = op.on(*map(_data, inputs), out=outs, accumulate=accumulate)
        return [(result, np.zeros(np.shape(result), bool)) for result in results]
    _check_plain(op, inputs)
    data = list(map(NUMPY.as_array, op.names, inputs))
    checks.check_writable(op, NUMPY, outs)
    checks.checked_results(op, NUMPY, data, outs)
    check_reductions(op, shapes := list(map(np.shape, data)), masks)
    arrays = [v if place in masks else data[place] for place, v in enumerate(inputs)]
    op = op.unrounded((*op.types.unrounded, *(place for place, *_ in checks.given(op, outs))))
    pairs = []
    for y, like, out in zip(
        as_tuple(compose(Arrays(), op, arrays, shapes)), op.like, outs, strict=True
    ):
        values = np.ma.getdata(y)[()]
        values = values if out is None else execute(NUMPY, COPY, (values,), out, accumulate)
        pairs.append(
            (values, np.ma.getmaskarray(y) | (like is not None and masks.get(like, False)))
        )
    return pairs


def _check_plain(op: Bound | Shaped, inputs: Sequence[Any]) -> None:
    for name, value in zip(op.names, map(_data, inputs), strict=True):
        if takes_over(value):
            kind = type(value).__name__
            raise TypeError(f"{op.title}: {name} is a {kind}: beside a mask, pass plain numbers")


def call(op: Bound | Shaped, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    outs = checks.outputs_of(op, out, accumulate)
    masked = [value for value in inputs if isinstance(value, np.ma.MaskedArray)]
    is_plain = (each is not None and not np.ma.isMaskedArray(each) for each in outs)
    if any(is_plain) and any(map(np.ma.is_masked, masked)):
        raise TypeError(f"{op.title}: out must be a masked array, since an input has a mask")
    run: Any = _shaped if isinstance(op, Shaped) else _broadcasting
    results = run(op, inputs, tuple(map(_data, outs)), accumulate)
    wrapped = []
    for (result, own), given in zip(results, outs, strict=True):
        if given is None and not own.ndim:
            given = np.ma.masked if own else result
        elif given is None:
            same = [value for value in masked if value.dtype == result.dtype and value.ndim]
            given = np.ma.MaskedArray(result, own, fill_value=same[-1].fill_value if same else None)
        elif np.ma.isMaskedArray(given):
            given.mask = own | np.ma.getmask(given) if accumulate else own
        wrapped.append(given)
    return as_returned(wrapped)
