"""From the arguments of a lookup in some tables to its operation."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from actop.arrays.numpy_library import NUMPY
from actop.interop.containers import plain
from actop.interop.route import library_of, route
from actop.kernels.embedding.steps import BadIndexError, BadOffsetError
from actop.kernels.embedding.work import Mode
from actop.launch.native.short_path import short_path
from actop.layers.activation import FIXED, ActivationLike, Applied
from actop.ops.epilogue import Epilogue
from actop.ops.lookup import NO_WEIGHTS, Lookup, TableSet


def look_up(
    tables: TableSet,
    indices: Any,
    offsets: Any,
    weights: Any,
    mode: Mode,
    features: Sequence[int] | None,
    activation: ActivationLike,
    dtype: Any,
    check: bool,
    out: Any,
) -> Any:
    epilogue, further = (_kept if type(activation) in FIXED else _new)(tables.title, activation)
    chosen = None if features is None else tuple(map(operator.index, features))
    lookup = Lookup(tables, epilogue, (mode, chosen, weights is not None, dtype, check))
    inputs = indices, offsets, NO_WEIGHTS if weights is None else weights, *further
    try:
        if (y := short_path.call(lookup, inputs, out, False, None)) is not None:
            return y
        if library_of(inputs[:1]) is NUMPY:  # the indices decide, and others are read as arrays
            inputs = tuple(map(_as_array, lookup.names, inputs))
        return route(lookup, inputs, out, False)
    except (BadOffsetError, BadIndexError) as error:
        raise lookup.explained(error, *inputs[:2]) from None


def _new(title: str, activation: ActivationLike) -> tuple[Epilogue, tuple[Any, ...]]:
    applied = Applied.of(title, activation)
    return applied.epilogue(title), tuple(applied.further.values())


_kept = lru_cache(256)(_new)


def _as_array(name: str, value: Any) -> Any:
    is_empty = isinstance(value, list | tuple) and not value  # which NumPy takes for floats
    return np.empty(0, np.int64) if is_empty else plain.as_array(name, value)
