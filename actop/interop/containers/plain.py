"""A layer pairs elements by position and returns plain arrays, whatever container it is given.

So it refuses a container whose mask, unit or labels would give its numbers another meaning.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays import checks
from actop.arrays.execute import execute
from actop.arrays.library import COMPLEX
from actop.arrays.numpy_library import NUMPY
from actop.arrays.op import Op
from actop.interop.containers.subclasses import takes_over


def call(op: Op, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    arrays = unwrapped(op, inputs, checks.outputs_of(op, out, accumulate))
    return execute(NUMPY, op, arrays, out, accumulate)


def unwrapped(op: Op, inputs: Sequence[Any], outs: Sequence[Any] = ()) -> list[Any]:
    """A call's inputs as NumPy arrays and numbers."""
    for _, name, out in checks.given(op, outs):
        check_plain(name, out)
    arrays = list(map(as_array, op.names, inputs))
    _check_labels(op, inputs, arrays)
    return arrays


def as_array(name: str, value: Any) -> Any:
    """An input as a NumPy array or a number. An array is never copied."""
    check_plain(name, value)
    array = NUMPY.as_array(name, value)
    if not isinstance(value, np.ndarray):
        read = f"{name}, a {type(value).__name__} as NumPy reads it,"
        NUMPY.check_dtypes([read], [array], *COMPLEX)
    return array


def check_plain(name: str, value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and a layer has no masks: fill it first")
    if takes_over(value):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a layer plain numbers")


def _check_labels(op: Op, inputs: Sequence[Any], arrays: Sequence[Any]) -> None:
    """Raises if two axes that meet have the same labels, of pandas or xarray, in another order."""
    if len([value for value in inputs if hasattr(value, "reindex")]) < 2:
        return
    op.results(NUMPY, arrays)  # for its checks, which `axes` relies on
    axes, seen = op.axes(list(map(np.shape, arrays))), dict[Any, tuple[str, Any]]()
    for name, value, own in zip(op.names, inputs, axes.inputs if axes else (), strict=False):
        for axis, index in zip(own, _labels(value), strict=False):
            if index is None:
                continue
            other, known = seen.setdefault(axis, (name, index))
            if not index.equals(known) and set(index) == set(known):
                raise ValueError(
                    f"{op.title}: {other} and {name} have the same labels in different orders, and "
                    "a layer pairs elements by position: reindex one, or pass plain arrays"
                )


def _labels(value: Any) -> list[Any]:
    """An index or None for each axis. A plain array has no entries."""
    if hasattr(value, "indexes"):
        return [value.indexes.get(name) for name in value.dims]
    return list(value.axes) if hasattr(value, "reindex") else []
