"""An activation that overwrites its input and still has a gradient, as `inplace=True` does."""

from typing import Any

import torch
from torch import Tensor

from actop.arrays import torch_private
from actop.interop.request import Request
from actop.interop.torch_autograd import call
from actop.interop.torch_ops import compute_into, is_traced


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, original: Tensor | None, request: Request) -> Tensor:
        """`original` is a copy of x, where the output does not decide the slope."""
        method, ctx.parameters, _ = request
        ctx.gradient = method.from_output if original is None else method.backward((0,))
        ctx.save_for_backward(x if original is None else original)
        ctx.mark_dirty(x)
        return compute_into(method, ctx.parameters, (x,), x, accumulate=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return call(ctx.gradient, ctx.parameters, (dy, *ctx.saved_tensors)), None, None


def overwrite(request: Request, x: Tensor, *, from_output: bool) -> Tensor:
    """`from_output` says that the output decides the slope, so that no copy of `x` is needed."""
    is_watched = is_traced((x,)) or torch_private.in_func_transform()
    if not (is_watched or torch_private.forward_ad_level() >= 0):
        if not (x.requires_grad and torch.is_grad_enabled()):
            return request.again(x, out=x)
        # torch would refuse a leaf, and some views, only after the write.
        if not (x.is_leaf or torch_private.is_view(x)):
            return torch_private.direct_apply(_InPlace)(
                x, None if from_output else x.clone(), request
            )
    return x.copy_(request.again(x.clone()))
