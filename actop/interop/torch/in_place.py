"""An activation that overwrites its input and still has a gradient, as `inplace=True` does."""

from typing import Any

import torch
from torch import Tensor

from actop.interop.route import run
from actop.interop.torch import private
from actop.ops.formula.bound import Bound


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, original: Tensor | None, bound: Bound) -> Tensor:
        """`original` is a copy of x, where the output does not decide the slope."""
        routine: Any = (
            bound.routine.from_output if original is None else bound.routine.backward((0,))
        )
        ctx.gradient = Bound(routine, bound.parameters)
        ctx.save_for_backward(x if original is None else original)
        ctx.mark_dirty(x)
        return bound.again(x, out=x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return run(ctx.gradient, (dy, *ctx.saved_tensors)), None, None


def overwrite(bound: Bound, x: Tensor, *, from_output: bool) -> Tensor:
    """`from_output` says that the output decides the slope, so that no copy of `x` is needed."""
    if not private.is_watched((x,)):
        if not (x.requires_grad and torch.is_grad_enabled()):
            return bound.again(x, out=x)
        # torch would refuse a leaf, and some views, only after the write.
        if not (x.is_leaf or private.is_view(x)):
            return private.direct_apply(_InPlace)(x, None if from_output else x.clone(), bound)
    return x.copy_(bound.again(x.clone()))
