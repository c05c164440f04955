"""Masked arrays: a result is masked wherever an input is, and reductions leave those places out."""

from typing import Any

import numpy as np

from actop.arrays import checks
from actop.arrays.execute import execute
from actop.arrays.numpy_library import NUMPY
from actop.arrays.op import as_returned, as_tuple
from actop.interop.containers.rows import Kept
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound


def _data(value: Any) -> Any:
    return value.data if isinstance(value, np.ma.MaskedArray) else value


def _reduced(mask: Any, shape: tuple[int, ...]) -> Any:
    """A summed gradient is masked only where all its terms are."""
    extra = mask.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, extent in enumerate(shape) if extent == 1))
    return np.array(mask.all(axes, keepdims=True).reshape(shape) if axes else mask)


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    routine = bound.routine
    outs = checks.outputs_of(bound, out, accumulate)
    shape = rules.domain(routine, [np.shape(value) for value in inputs])
    masked = [value for value in inputs if isinstance(value, np.ma.MaskedArray)]
    mask, kept = np.zeros(shape, bool), Kept(bound, inputs, len(shape))
    for value in kept.inputs:
        mask |= np.ma.getmask(value)
    if mask.any() and any(o is not None and not np.ma.isMaskedArray(o) for o in outs):
        raise TypeError(f"{routine.title}: out must be a masked array, since an input has a mask")

    data, targets = [_data(value) for value in inputs], tuple(map(_data, outs))
    if routine.along and mask.any():
        skipping = Bound(routine.with_mask, bound.parameters)
        results = as_tuple(execute(NUMPY, skipping, (*data, mask), targets, accumulate))
    else:
        if (
            routine.dys
            and any(np.shape(value) != shape for value in data[routine.dys :])
            and mask.any()
        ):
            # What lies under a mask may be NaN, which a zero dy would not keep out of a sum.
            data = [v.filled(1) if isinstance(v, np.ma.MaskedArray) else v for v in inputs]
            data[: routine.dys] = [np.where(mask, False, dy) for dy in data[: routine.dys]]
        results = bound.on(*data, out=targets, accumulate=accumulate)

    wrapped = []
    for place, (result, given) in enumerate(zip(results, outs, strict=True)):
        if place in routine.per_row:
            own = np.array(mask.all(kept.axis)).reshape(np.shape(result))
        else:
            own = _reduced(mask, np.shape(result))
        if given is None and not own.ndim:
            given = np.ma.masked if own else result
        elif given is None:
            same = [value for value in masked if value.dtype == result.dtype and value.ndim]
            given = np.ma.MaskedArray(result, own, fill_value=same[-1].fill_value if same else None)
        elif np.ma.isMaskedArray(given):
            given.mask = own | np.ma.getmask(given) if accumulate else own
        wrapped.append(given)
    return as_returned(wrapped)
