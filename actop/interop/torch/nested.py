"""Nested tensors, by actop's kernels on the dense tensors that they hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays.op import as_returned, as_tuple
from actop.functor.views import UNKNOWN
from actop.interop.torch import private
from actop.ops.formula.base import FormulaOp


def call(
    dense: Callable[[FormulaOp, tuple[Any, ...]], Any], bound: FormulaOp, inputs: Sequence[Any]
) -> Any:
    """Runs `dense` on the values that nested tensors hold, or gives None if that is not enough."""
    nested = [v for v in inputs if isinstance(v, Tensor) and v.is_nested]
    first = nested[0]
    if any(like is not None for like in bound.like):
        return None
    pairing = bound.pairing([(UNKNOWN,) * getattr(value, "ndim", 0) for value in inputs])
    owns = list(zip(inputs, pairing.inputs, strict=True))
    leads = [axes[:2] for value, axes in owns if getattr(value, "is_nested", False)]
    if leads[0][0] in pairing.reduced or any(axes[:1] != leads[0][:1] for axes in pairing.results):
        raise ValueError(f"{bound.title}: a nested tensor cannot be reduced along its batch")
    beside = {
        axis for value, axes in owns if not getattr(value, "is_nested", True) for axis in axes
    }
    is_alike = all(each.layout == first.layout for each in nested) and len({*leads}) == 1
    if not is_alike or leads[0][0] in beside or None in leads[0]:
        return None

    def on(values: Sequence[Any]) -> list[Tensor]:
        """Each stands for a batch of one, so that the formula's axes keep their numbers."""
        pairs = zip(inputs, values, strict=True)
        batches = tuple(v[None] if getattr(own, "is_nested", False) else v for own, v in pairs)
        return [y[0] for y in as_tuple(dense(bound, batches))]

    if first.layout is torch.strided:
        parts = {id(each): each.unbind() for each in nested}
        rows = zip(*(parts.get(id(v)) or [v] * first.size(0) for v in inputs), strict=True)
        results = zip(*map(on, rows), strict=True)
        return as_returned([torch.nested.as_nested_tensor(list(each)) for each in results])
    jagged: Any = first
    is_packed = isinstance(first.shape[1], torch.SymInt) and jagged.lengths() is None
    is_shared = all(each.shape[:2] == first.shape[:2] for each in nested)
    keeps_rows = all(axes[:2] == leads[0] for axes in pairing.results)
    if not (is_packed and is_shared and keeps_rows) or leads[0][1] in (*pairing.reduced, *beside):
        return None
    values = tuple(v.values() if isinstance(v, Tensor) and v.is_nested else v for v in inputs)
    wrap, lengths = torch.nested.nested_tensor_from_jagged, private.known_lengths(first)
    return as_returned([wrap(y, jagged.offsets(), **lengths) for y in on(values)])
