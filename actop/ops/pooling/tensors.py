"""Pooling that torch can follow. Autograd records actop's kernels, and any tool sees torch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.interop.route import has_proxy
from actop.interop.torch import fx, private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import Setting, at_least_single, is_unusual, setting_of
from actop.ops.pooling.op import Pool, PoolGradient


def way_of_pool(op: Pool, inputs: Sequence[Any]) -> Callable[..., Any]:
    if has_proxy(inputs):
        return lambda op, *inputs: fx.opaque(op.again, inputs, {}, inputs)
    (x,), setting = inputs, setting_of(inputs)
    with private.unseen():
        if x.is_nested or is_unusual(x):
            TORCH.check_dtypes(op.names, [TORCH.admit("x", x)])  # which says why not
        if setting is Setting.PLAIN:
            op.options.windows(op.title, private.plain_shape(x))
    if setting is not Setting.PLAIN or private.is_watched(inputs):
        return _with_nothing_kept if op.keeps else _stock
    node = node_of(op.title)
    return node if op.keeps or not op.is_max else lambda op, x: node(op.for_vjp, x)[0]


def _with_nothing_kept(op: Pool, x: Tensor) -> tuple[Tensor, Tensor]:
    return (y := _stock(op, x)), y.new_empty(0)


def _stock(op: Pool, x: Tensor) -> Tensor:
    with private.unseen():
        dtype = DTYPES[op.dtype(TORCH, x)]
    x = x if x.dtype is dtype else x.to(dtype)
    taps, stride, padding, ceil_mode, counts_padding = op.options
    # torch adds up a whole window in one chain, and the gradients of windows in their own type.
    is_large = not op.is_max and taps[0] * taps[1] > 2 * sum(taps)
    if is_large or TORCH.wants_gradient([x]):
        x = at_least_single(x)
    if is_large:
        x = F.avg_pool2d(
            x, (1, taps[1]), (1, stride[1]), (0, padding[1]), ceil_mode, counts_padding
        )
        taps, stride, padding = (taps[0], 1), (stride[0], 1), (padding[0], 0)
    if op.is_max:
        y = F.max_pool2d(x, taps, stride, padding, ceil_mode=ceil_mode)
    else:
        y = F.avg_pool2d(x, taps, stride, padding, ceil_mode, counts_padding)
    return y if x.dtype is dtype else y.to(dtype)


def gradient(op: PoolGradient, dy: Any, x: Tensor, *_: Tensor) -> Tensor:
    dtype, aten = DTYPES[op.forward.dtype(TORCH, x)], torch.ops.aten
    x, (*window, ceil_mode, counts_padding) = at_least_single(x.to(dtype)), op.forward.options
    dy = dy.to(x) if isinstance(dy, Tensor) else x.new_full((), float(dy))
    dx: Tensor
    if op.forward.is_max:
        y, winners = aten.max_pool2d_with_indices(x, *window, (1, 1), ceil_mode)
        options = *window, (1, 1), ceil_mode, winners
        dx = aten.max_pool2d_with_indices_backward(dy.expand_as(y), x, *options)
    else:
        dy = dy.expand_as(_stock(op.forward, x))
        dx = aten.avg_pool2d_backward(dy, x, *window, ceil_mode, counts_padding, None)
    return dx.to(dtype)
