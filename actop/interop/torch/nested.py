"""Nested tensors, by actop's kernels on the dense tensors that they hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays.op import as_returned, as_tuple
from actop.interop.torch import private
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound


def call(
    dense: Callable[[Bound, tuple[Any, ...]], Any], bound: Bound, inputs: Sequence[Any]
) -> Any:
    """Runs `dense` on the values that nested tensors hold, or gives None if that is not enough."""
    routine, nested = bound.routine, [v for v in inputs if isinstance(v, Tensor) and v.is_nested]
    first, others = nested[0], [v for v in inputs if isinstance(v, Tensor) and not v.is_nested]
    if any(like is not None for like in routine.like):
        return None
    if (axis := rules.axis_of(routine, first.ndim)) == 0:
        raise ValueError(f"{routine.title}: a nested tensor cannot be reduced along its batch")
    own = bound if axis is None else bound.with_types(axis=axis - first.ndim)
    is_alike = all((each.layout, each.ndim) == (first.layout, first.ndim) for each in nested)
    if not is_alike or any(each.ndim >= first.ndim for each in others):
        return None
    if first.layout is torch.strided:
        parts = {id(each): each.unbind() for each in nested}
        rows = zip(*(parts.get(id(v)) or [v] * first.size(0) for v in inputs), strict=True)
        results = zip(*(as_tuple(dense(own, row)) for row in rows), strict=True)
        return as_returned([torch.nested.as_nested_tensor(list(each)) for each in results])
    jagged: Any = first
    is_packed = isinstance(first.shape[1], torch.SymInt) and jagged.lengths() is None
    is_shared = all(each.shape[:2] == first.shape[:2] for each in nested)
    if not (is_packed and is_shared) or axis == 1 or any(v.ndim > first.ndim - 2 for v in others):
        return None
    values = tuple(v.values() if isinstance(v, Tensor) and v.is_nested else v for v in inputs)
    wrap, lengths = torch.nested.nested_tensor_from_jagged, private.known_lengths(first)
    return as_returned([wrap(y, jagged.offsets(), **lengths) for y in as_tuple(dense(own, values))])
