"""Pooling that torch can follow. Autograd records actop's kernels, and any tool sees torch's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.interop.route import has_proxy
from actop.interop.torch import fx, private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import Setting, is_unusual, setting_of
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
    if op.is_max:
        return F.max_pool2d(x, taps, stride, padding, ceil_mode=ceil_mode)
    return F.avg_pool2d(x, taps, stride, padding, ceil_mode, counts_padding)


def gradient(op: PoolGradient, dy: Any, x: Tensor, *_: Tensor) -> Tensor:
    moving = x.to(DTYPES[op.forward.dtype(TORCH, x)])
    y, pull_back = torch.func.vjp(partial(_stock, op.forward), moving)[:2]
    dx: Tensor = pull_back(torch.as_tensor(dy).to(y).expand_as(y))[0]
    return dx
