"""What a call becomes under torch.compile: a kernel of actop's, or operations that may be fused."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actop.functor.program import Program
from actop.functor.records import RECORDS
from actop.functor.shapes import broadcast
from actop.interop.torch import private
from actop.ops.formula.bound import Bound

# On the CPU, Inductor's code is quick for what takes a few instructions, and for one of these.
# Such a formula is 1.1 to 1.9 times as quick fused with a neighbour; gelu and tanh are slower.
_AFFORDABLE = ("exp", "expm1", "expit")
_CHEAP = (
    *("clip", "maximum", "minimum", "sign", "detach", "fold", "nonpositive", "largest"),
    *("call", "narrow", "widen", "fitted", "series", "mean_error"),
)


def is_fused(bound: Bound, inputs: Sequence[Any]) -> bool:
    """Whether to spell it out, for the compiler to fuse it with its neighbours."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if private.has_unknown_sizes(tensors):
        return True
    if bound.routine.has_rescues:  # only a kernel has a branch for those
        return False
    if (bound.routine.along and bound.routine.along.picks) or _reduces_a_broadcast(bound, inputs):
        return False  # only a kernel checks the indices, and is sure to store nothing on the way
    is_inherited = bound.routine.types.is_spelled  # by a derivative, from what it is of
    return is_inherited or not all(t.is_cpu for t in tensors) or _is_cheap(bound.routine.program)


def _reduces_a_broadcast(bound: Bound, inputs: Sequence[Any]) -> bool:
    """Whether the inputs broadcast to more elements than any input or result has."""
    routine, shapes = bound.routine, list(map(private.plain_shape, inputs))
    if any(like is None and j not in routine.per_row for j, like in enumerate(routine.like)):
        return False
    return max(map(math.prod, shapes)) < math.prod(broadcast(shapes) or ())


def _is_cheap(program: Program) -> bool:
    costly = [
        value.op
        for value in program.nodes()
        if value.op in RECORDS and RECORDS[value.op].lowering and value.op not in _CHEAP
        if not (value.op == "power" and value.args[1].is_constant(2))
    ]
    return not costly or (len(costly) == 1 and costly[0] in _AFFORDABLE)


def as_tensor(number: Any, like: Tensor, dtype: torch.dtype) -> Any:
    """A float that the compiler has made symbolic, in the one form that it keeps so."""
    if not isinstance(number, torch.SymFloat):
        return number
    return torch.ones((), dtype=dtype, device=like.device) * number  # type: ignore[operator]
