"""Changes of dtype, and new arrays like another."""

from typing import Any

import numpy as np

from actop.functor import dtypes
from actop.functor.expression import Value, ValueLike, apply, node, number, truth_of
from actop.functor.functions import trunc
from actop.functor.precision import FORMATS
from actop.functor.records import composite, record


@composite(numpy="astype", torch="type")
def astype(x: Value, dtype: Any, copy: bool = True) -> Value:
    name = dtypes.name_of(dtype)
    if name == "bool":
        return truth_of(x)
    if x.is_condition or dtypes.is_current(name):
        return number(x)
    if name not in FORMATS:
        return trunc(x) + 0  # an integer has one zero
    return apply("widen", x) if name == "float64" else node("narrow", x, payload=name)


@composite(torch="to type_as")
def _to(x: Value, *targets: Any, dtype: Any = None, **_: Any) -> Value:
    """Converts x to any dtype among the targets, and ignores a device."""
    for target in (*targets, dtype):
        if isinstance(target, Value):
            x = truth_of(x) if target.is_condition else number(x)
        elif isinstance(target, np.dtype) or hasattr(target, "is_floating_point"):
            x = astype(x, getattr(target, "dtype", target))  # a dtype, or a tensor's
    return x


for _name, _dtype in {
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "long": "int64",
    "bool": "bool",
}.items():
    record(_name, torch=_name, call=lambda x, dtype=_dtype: astype(x, dtype))


@composite(numpy="copy real", torch="clone contiguous real")
def _copy(a: Value, order: Any = None, *, memory_format: Any = None) -> Value:
    return a


@composite(numpy="full_like", torch="full_like")
def _full_like(a: Value, fill_value: ValueLike, dtype: Any = None, **placement: Any) -> Value:
    if unknown := placement.keys() - {"order", "device", "layout", "memory_format"}:
        raise TypeError(f"an activation cannot pass {min(unknown)}= for an array like another")
    fill = node("like", number(fill_value), a)  # it has the axes of `a`: see `axis`
    if dtype is None:
        return truth_of(fill) if a.is_condition else fill
    is_plain = dtypes.name_of(dtype) == "float64"  # which must not widen the whole formula
    return fill if is_plain else astype(fill, dtype)


for _name, _fill in (("zeros_like", 0), ("ones_like", 1)):
    record(
        _name,
        numpy=_name,
        torch=_name,
        call=lambda a, *rest, fill=_fill, **keywords: _full_like(a, fill, *rest, **keywords),
    )
