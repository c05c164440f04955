"""Masked arrays: a result is masked wherever an input is, and a sum leaves those places out."""

from typing import Any

import numpy as np

from actop.arrays import rules
from actop.arrays.routine import Bound, as_returned


def _data(value: Any) -> Any:
    return value.data if isinstance(value, np.ma.MaskedArray) else value


def _reduced(mask: Any, shape: tuple[int, ...]) -> Any:
    """A summed gradient is masked only where all its terms are."""
    extra = mask.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, extent in enumerate(shape) if extent == 1))
    return np.array(mask.all(axes, keepdims=True).reshape(shape) if axes else mask)


def call(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    routine = bound.routine
    outs = rules.outputs_of(routine, out, accumulate)
    shapes = [np.shape(value) for value in inputs]
    masked = [value for value in inputs if isinstance(value, np.ma.MaskedArray)]
    mask = np.zeros(rules.domain(routine, shapes), bool)
    for value in masked:
        mask |= np.ma.getmask(value)
    if mask.any() and any(o is not None and not np.ma.isMaskedArray(o) for o in outs):
        raise TypeError(f"{routine.title}: out must be a masked array, since an input has a mask")

    data = [_data(value) for value in inputs]
    if routine.dys and any(shape != mask.shape for shape in shapes[routine.dys :]):
        # What lies under a mask may be NaN, which a zero dy would not keep out of a sum.
        data = [v.filled(1) if isinstance(v, np.ma.MaskedArray) else v for v in inputs]
        data[: routine.dys] = [np.where(mask, False, dy) for dy in data[: routine.dys]]
    results = bound.on(*data, out=tuple(map(_data, outs)), accumulate=accumulate)

    wrapped = []
    for result, given in zip(results, outs, strict=True):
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
