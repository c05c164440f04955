"""Attention in operations that torch can follow.

The *stock* form is torch's own operator, and has no score. The *plain* form stores all the scores,
and serves exporters, `torch.func` and second derivatives.
"""

import math
from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from actop.arrays.library import HALVES
from actop.interop.torch import private
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import without_autocast
from actop.ops.attention.heads import Heads, heads_of
from actop.ops.attention.op import MASK, Attention


def stock(heads: Heads, dtype: str, op: Attention, *inputs: Any) -> Tensor:
    q, k, v = (x if x.dtype is DTYPES[dtype] else x.to(DTYPES[dtype]) for x in inputs[:3])
    mask, (causal, window) = _mask(op, inputs), op.options[:2]
    if dtype in HALVES and mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
        with without_autocast(q):  # torch's kernels would round the mask to the type of `q`
            return stock(heads, "float32", op, q, k, v, mask).to(q.dtype)
    scale = op.values[-1] if op.options.has_scale else None
    if mask is None and not window and (not causal or _is_sure(q.shape[-2] == 1)):
        return _with_four_axes(heads, q, k, v, None, scale=scale)
    # torch's kernels would pass a NaN on to those who cannot see it, so it goes round them.
    of_k, of_v = (_for_each_head(heads, ~x.isfinite().all(-1, keepdim=True)) for x in (k, v))
    is_bad, (k, v) = (of_k | of_v).int(), (x.where(x.isfinite(), 0) for x in (k, v))
    call = partial(_with_four_axes, heads, scale=scale)
    # torch's `is_causal` aligns the first query with the first key, and needs a scale above 0.
    is_square = _is_sure(q.shape[-2] == k.shape[-2])
    if mask is None and not window and is_square and op.options.is_positive:
        return _spoilt(call(q, k, v, None, is_causal=True), is_bad.cumsum(-2))
    added, is_shown = _added_and_shown(op, mask, q, k)
    seen = _in_sight(is_shown.to(q.dtype), is_bad.to(q.dtype), len(heads.scores))
    if mask is None and _is_sure(q.shape[-2] <= k.shape[-2]):
        return _spoilt(call(q, k, v, is_shown), seen)
    # What a row without a key gives depends on the kernel, so it is shown all keys, and dropped.
    has_key = is_shown.any(-1, keepdim=True)
    mask = (
        is_shown | ~has_key if added is None else added.where(is_shown, -math.inf).where(has_key, 0)
    )
    return _spoilt(call(q.where(has_key, 0), k, v, mask).where(has_key, 0), seen)


def _in_sight(shown: Tensor, bad: Tensor, rank: int) -> Tensor:
    """Counts each query's bad keys. Unlike `@`, einsum does not copy a mask for each head."""
    shown, bad = (x[(None,) * (rank - len(private.plain_shape(x)))] for x in (shown, bad))
    batch, shown = ascii_lowercase[: rank - 2], shown.expand(*shown.shape[:-1], bad.shape[-2])
    bad = bad + shown.new_zeros(*shown.shape[:-2], 1, 1)  # ONNX takes the batch from the first
    return torch.einsum(f"{batch}yz,{batch}xy->{batch}xz", bad, shown)


def _spoilt(y: Tensor, seen: Tensor) -> Tensor:
    """Makes NaN the rows, and their gradients, whose count of bad keys in sight is not zero."""
    return y * torch.where(seen == 0, 1.0, math.nan).to(y.dtype)


def _is_sure(condition: Any) -> bool:
    """Whether a condition on sizes holds for all inputs that the graph may be given."""
    return not private.is_jit_tracing() and statically_known_true(condition)


def _with_four_axes(
    heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Calls torch's own operator, whose fused kernels and ONNX forms need (batch, heads, L, E)."""
    batch, (of_q, of_k, of_v) = heads.scores[:-2], (shape[:-2] for shape in shapes_of((q, k, v)))
    is_usual = len(batch) == 2 and (of_q, of_k[:-1], of_k) == (batch, batch[:1], of_v)
    if is_usual and not (of_k != batch and private.is_jit_tracing()):
        mask = mask if mask is None or mask.ndim > 1 else mask.reshape(1, -1)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=of_k != batch, **options)
    k, v = _for_each_head(heads, k), _for_each_head(heads, v)
    whole = torch.broadcast_tensors(*(x[..., :0, :0] for x in (q, k, v)))[0].shape[:-2]

    def arranged(x: Tensor) -> Tensor:
        x = x[(None,) * (2 - len(private.plain_shape(x)))]
        return x.expand(*whole, *x.shape[-2:])[(None,) * (2 - len(batch))].flatten(0, -4)

    mask = None if mask is None else arranged(mask)
    y = F.scaled_dot_product_attention(arranged(q), arranged(k), arranged(v), mask, **options)
    return y.reshape(*whole, *y.shape[-2:])


def plain(heads: Heads, dtype: str, op: Attention, *inputs: Any) -> Tensor:
    working, mask = DTYPES[op.working(dtype)], _mask(op, inputs)
    with without_autocast(inputs[0]):
        q, k, v = (x.to(working) for x in inputs[:3])
        k, v = _for_each_head(heads, k), _for_each_head(heads, v)
        # A product would pass a NaN on to those who cannot see it, so it goes round by the scores.
        of_q, of_k, of_v = ((x.detach() * 0).sum(-1, keepdim=True) for x in (q, k, v))
        q, k, v = (x.where(x.isfinite(), 0) for x in (q, k, v))
        scale = op.values[-1] if op.options.has_scale else 1 / math.sqrt(max(q.shape[-1], 1))
        z = (q * scale) @ k.mT
        added, is_shown = _added_and_shown(op, mask, q, k)
        if op.formula:
            z = _scored(op, [z, *inputs[3 + op.options.has_mask :]], is_shown).to(working)
        z = z if added is None else z + added
        is_shown = _both(z != -math.inf, is_shown)
        has_key = is_shown.any(-1, keepdim=True)
        z = (z + of_q + (of_k + of_v).transpose(-1, -2)).where(is_shown, -math.inf)
        weights = z.where(has_key, 0).softmax(-1).where(is_shown, 0)
        return (weights @ v).to(DTYPES[dtype])


def _scored(op: Attention, inputs: Sequence[Any], is_shown: Tensor | None) -> Tensor:
    """Applies the formula, whose slope at a hidden pair must not reach a gradient as 0 * NaN."""
    moves = [TORCH.owns(x) and x.is_floating_point() for x in inputs]
    if op.score.hides and TORCH.wants_gradient(inputs):
        still = (x.detach() if is_float else x for x, is_float in zip(inputs, moves, strict=True))
        is_shown = _both(op.formula(*still) != -math.inf, is_shown)
    if is_shown is not None:
        pairs = zip(inputs, moves, strict=True)
        inputs = [x.where(is_shown, x.detach()) if is_float else x for x, is_float in pairs]
    scores: Tensor = op.formula(*inputs)
    return scores


def plain_gradients(
    op: Attention, wanted: Sequence[int], dy: Any, inputs: Sequence[Any]
) -> Sequence[Tensor]:
    heads, dtype = Heads.of(op.title, op.names, shapes_of(inputs)), op.dtype(TORCH, inputs)

    def forward(*moving: Tensor) -> Tensor:
        given = dict(enumerate(inputs)) | dict(zip(wanted, moving, strict=True))
        return plain(heads, op.working(dtype), op, *given.values())  # so `dy` is not rounded

    primals = [torch.as_tensor(inputs[place], device=inputs[0].device) for place in wanted]
    y, pull_back = torch.func.vjp(
        forward, *(x if x.is_floating_point() else x.float() for x in primals)
    )[:2]
    dy = dy.to(y) if isinstance(dy, Tensor) else y.new_full((), float(dy))
    with without_autocast(y):
        gradients: Sequence[Tensor] = pull_back(dy.expand_as(y))
    return gradients


def shapes_of(inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    return list(map(private.plain_shape, inputs))


def _added_and_shown(
    op: Attention, mask: Tensor | None, q: Tensor, k: Tensor
) -> tuple[Tensor | None, Any]:
    """Gives a float mask in the type of `q`, and which pairs it and the band leave, if not all."""
    added = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else None
    return added, _both(mask if added is None else added != -math.inf, _band(op, q, k))


def _band(op: Attention, q: Tensor, k: Tensor) -> Tensor | None:
    """Which pairs `causal` and `window` leave, as an (L, S) mask."""
    causal, window = op.options[:2]
    if not (causal or window):
        return None
    queries, keys = q.shape[-2], k.shape[-2]
    positions = torch.arange(queries, device=q.device) + (keys - queries)
    lag = positions[:, None] - torch.arange(keys, device=q.device)
    if not window:
        return lag >= 0
    return (lag >= 0) & (lag < window) if causal else lag.abs() < window


def _mask(op: Attention, inputs: Sequence[Any]) -> Tensor | None:
    return torch.as_tensor(inputs[MASK], device=inputs[0].device) if op.options.has_mask else None


def _for_each_head(heads: Heads, x: Tensor) -> Tensor:
    """Repeats the heads of `k` or `v` that several of `q`'s share."""
    if heads_of(private.plain_shape(x)) not in heads.shared:
        return x
    copies = heads.scores[-3] // x.shape[-3]
    return x.unsqueeze(-3).expand(*x.shape[:-2], copies, *x.shape[-2:]).flatten(-4, -3)


def _both(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a & b
