"""Attention by torch's fused GPU kernels, with a hidden NaN taken back out of their results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from actop.interop.route import run
from actop.interop.torch import private
from actop.interop.torch.library import DTYPES, TORCH
from actop.ops.attention import forms
from actop.ops.attention.heads import Heads
from actop.ops.attention.op import Attention, AttentionGradients

_FUSED = (
    cuda.can_use_flash_attention,
    cuda.can_use_cudnn_attention,
    cuda.can_use_efficient_attention,
)
_VENDORS_HEAD = 8  # elements; torch pads any other head, and hides its kernel's node behind a slice


def vendors_way(op: Attention, inputs: Sequence[Any]) -> Callable[..., Tensor] | None:
    """Gives the call by one of torch's fused GPU kernels, if one has actop's meaning for it.

    None takes a window or a score, and with a mask they differ on rows that see no key.
    """
    (q, k, v, *others), options = inputs, op.options
    if others or options.window or options.in_double or not (op.score.is_identity and q.is_cuda):
        return None
    is_causal, dtype = options.causal and q.shape[-2] > 1, DTYPES[op.dtype(TORCH, inputs)]
    is_odd = (is_causal and q.shape[-2] != k.shape[-2]) or not options.is_positive
    if is_odd or not (2 <= q.ndim == k.ndim == v.ndim <= 4) or 0 in (*q.shape, *k.shape, *v.shape):
        return None
    lacking, is_cast = (None,) * (4 - q.ndim), {x.dtype for x in inputs} != {dtype}

    def prepared(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x.to(dtype)[lacking] for x in inputs] if lacking or is_cast else inputs

    q, k, v = prepared(inputs)
    is_shared = k.shape[1] != q.shape[1]
    call = cuda.SDPAParams(q, k, v, None, 0.0, is_causal, is_shared)
    is_even = k.shape[:2] == v.shape[:2] and k.shape[0] == q.shape[0] and k.shape[1] <= q.shape[1]
    if (
        not is_even
        or (q.shape[-1] | v.shape[-1]) % _VENDORS_HEAD
        or not any(f(call) for f in _FUSED)
    ):
        return None
    menders = _Menders.of(op) if is_causal else None

    def fused(op: Attention, *inputs: Tensor) -> Tensor:
        scale, (q, k, v) = op.values[-1] if options.has_scale else None, prepared(inputs)
        own = menders and (menders if op.values == menders.y.values else _Menders.of(op))
        if own and q.requires_grad and private.has_saved_tensor_hooks():
            # A checkpoint gives out q, k and v only once, so `dq` could not be mended afterwards.
            heads = Heads.of(op.title, op.names, forms.shapes_of(inputs))
            return forms.stock(heads, op.dtype(TORCH, inputs), op, *inputs)
        y = F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=is_shared
        )
        if y.grad_fn is not None:
            y.grad_fn.register_hook(partial(_after_backward, op, own))
        # `data` has no version in common with the result, which the backward has saved.
        if own and y.requires_grad:
            run(own.y, (q.data, k.data, v.data), y.data)
        elif own:
            run(own.y, (q, k, v), y)
        return y[(0,) * len(lacking)] if lacking else y

    return fused


class _Menders(NamedTuple):
    """Operations that take a hidden NaN back out of what a fused causal kernel has written."""

    y: Attention
    dq: AttentionGradients  # the other gradients all have a term from the query that sees all keys

    @classmethod
    def of(cls, op: Attention) -> "_Menders":
        return cls(op.changed(mends=True), op.changed(mends=True, for_vjp=True).backward((0,)))


def _after_backward(
    op: Attention, menders: _Menders | None, found: Sequence[Any], dys: Sequence[Any]
) -> Any:
    """Mends a fused kernel's `dq`, or replaces its gradients if torch must follow them."""
    dq: Any = found[0] if menders else None
    has_graph = torch.is_grad_enabled()
    if (dq is None and not has_graph) or (inputs := private.saved_attention()) is None:
        return None
    if menders and not (has_graph or private.is_legacy_batch(dq) or private.is_watched([dq])):
        run(menders.dq, (dys[0], *inputs, 0.0), dq)
        return None
    plain = forms.plain_gradients(op, range(3), dys[0], inputs)
    return (
        *(old if old is None else new for old, new in zip(found, plain, strict=False)),
        *found[3:],
    )
