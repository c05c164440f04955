"""Attention in operations that torch can follow, and by the vendors' kernels on a GPU.

Autograd records actop's own kernels. Where a tool is watching, the call is torch's own operator if
it has no score. Otherwise it is an operator of actop's, or the *plain* form, which stores all the
scores and serves exporters, `torch.func` and second derivatives.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import statically_known_true

from actop.arrays.checks import checked_results
from actop.arrays.library import HALVES
from actop.arrays.op import as_returned
from actop.interop.route import has_proxy, run
from actop.interop.torch import fx, ops, private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import Setting, is_unusual, setting_of
from actop.ops.attention.heads import Heads, heads_of
from actop.ops.attention.op import MASK, Attention, AttentionGradients

_FUSED = (
    cuda.can_use_flash_attention,
    cuda.can_use_cudnn_attention,
    cuda.can_use_efficient_attention,
)
_VENDORS_HEAD = 8  # elements; torch pads any other head, and hides its kernel's node behind a slice


def way_of_attention(op: Attention, inputs: Sequence[Any]) -> Callable[..., Any]:
    if has_proxy(inputs):
        return lambda op, *inputs: fx.opaque(op.again, inputs, {}, inputs)
    setting, tensors = setting_of(inputs), list(filter(TORCH.owns, inputs))
    with private.unseen():
        if any(each.is_nested or is_unusual(each) for each in tensors):
            TORCH.check_dtypes(op.names, list(map(TORCH.admit, op.names, inputs)))  # says why not
        if setting is Setting.PLAIN:
            checked_results(op, TORCH, list(map(TORCH.admit, op.names, inputs)))
        heads = Heads.of(op.title, op.names, _shapes(inputs))
        dtype, cast = op.dtype(TORCH, inputs), TORCH.autocast(inputs[0])
    is_followed = private.is_transformed(tensors) or private.has_tangents()
    is_eager = setting is Setting.PLAIN and not private.is_watched(tensors)
    if is_eager and not op.keeps and (vendors := vendors_way(op, inputs)):
        return vendors
    is_stock = op.score.is_identity and not op.options.in_double
    if is_followed or (setting in (Setting.RECORDED, Setting.FOREIGN) and not is_stock):
        return partial(_with_nothing_kept, partial(_plain, heads, dtype))
    if is_stock and (setting is Setting.FOREIGN or not (is_eager or op.keeps)):
        return partial(_with_nothing_kept, partial(_stock, heads, dtype))
    if not (TORCH.wants_gradient(inputs) or is_eager):
        return ops.as_operator
    node, options = node_of(op.title), op.options._replace(for_vjp=True, cast=cast)
    keeping = op.changed(**options._asdict())

    def recorded(op: Attention, *inputs: Any) -> Any:
        own = keeping if op.values is keeping.values else keeping.with_parameters(op.values)
        y, kept = node(own, *inputs)
        return (y, kept) if op.keeps else y

    return recorded


def _shapes(inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    return list(map(private.plain_shape, inputs))


def _with_nothing_kept(way: Callable[..., Tensor], op: Attention, *inputs: Any) -> Any:
    """Gradients that follow the plain form need nothing of their forward."""
    y = way(op, *inputs)
    return (y, y.new_empty(0)) if op.keeps else y


def way_of_gradients(op: AttentionGradients, inputs: Sequence[Any]) -> Callable[..., Any]:
    tensors = list(filter(TORCH.owns, inputs))
    is_followed = private.is_transformed(tensors) or private.has_tangents()
    has_kernels = setting_of(inputs) in (Setting.PLAIN, Setting.COMPILED)
    if has_kernels and not (is_followed or TORCH.wants_gradient(inputs)):
        return ops.as_operator
    with private.unseen():
        op.results(TORCH, inputs)
    return lambda op, dy, *rest: as_returned(_plain_gradients(op.forward, op.wanted, dy, rest[:-1]))


def _plain_gradients(
    op: Attention, wanted: Sequence[int], dy: Any, inputs: Sequence[Any]
) -> Sequence[Tensor]:
    heads, dtype = Heads.of(op.title, op.names, _shapes(inputs)), op.dtype(TORCH, inputs)

    def forward(*moving: Tensor) -> Tensor:
        given = dict(enumerate(inputs)) | dict(zip(wanted, moving, strict=True))
        return _plain(heads, dtype, op, *given.values())

    primals = [torch.as_tensor(inputs[place], device=inputs[0].device) for place in wanted]
    y, pull_back = torch.func.vjp(
        forward, *(x if x.is_floating_point() else x.float() for x in primals)
    )[:2]
    with _without_autocast(y):
        gradients: Sequence[Tensor] = pull_back(torch.as_tensor(dy).to(y).expand_as(y))
    return gradients


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    is_on = private.is_autocasting()
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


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


def _stock(heads: Heads, dtype: str, op: Attention, *inputs: Any) -> Tensor:
    q, k, v = (x if x.dtype is DTYPES[dtype] else x.to(DTYPES[dtype]) for x in inputs[:3])
    mask, (causal, window) = _mask(op, inputs), op.options[:2]
    if dtype in HALVES and mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
        with _without_autocast(q):  # torch's kernels would round the mask to the type of `q`
            return _stock(heads, "float32", op, q, k, v, mask).to(q.dtype)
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
    added = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else None
    is_shown = _both(mask if added is None else added != -math.inf, _band(op, q, k))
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


def _both(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a & b


def _with_four_axes(
    heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Calls torch's own operator, whose fused kernels and ONNX forms need (batch, heads, L, E)."""
    batch, (of_q, of_k, of_v) = heads.scores[:-2], (shape[:-2] for shape in _shapes((q, k, v)))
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


def _plain(heads: Heads, dtype: str, op: Attention, *inputs: Any) -> Tensor:
    working, mask = DTYPES[op.working(dtype)], _mask(op, inputs)
    with _without_autocast(inputs[0]):
        q, k, v = (x.to(working) for x in inputs[:3])
        k, v, band = _for_each_head(heads, k), _for_each_head(heads, v), _band(op, q, k)
        # A product would pass a NaN on to those who cannot see it, so it goes round by the scores.
        of_q, of_k, of_v = ((x.detach() * 0).sum(-1, keepdim=True) for x in (q, k, v))
        q, k, v = (x.where(x.isfinite(), 0) for x in (q, k, v))
        scale = op.values[-1] if op.options.has_scale else 1 / math.sqrt(max(q.shape[-1], 1))
        z = (q * scale) @ k.mT
        added = mask.to(working) if mask is not None and mask.is_floating_point() else None
        is_shown = _both(mask if added is None else added != -math.inf, band)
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
            heads = Heads.of(op.title, op.names, _shapes(inputs))
            return _stock(heads, op.dtype(TORCH, inputs), op, *inputs)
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
    plain = _plain_gradients(op, range(3), dys[0], inputs)
    return (
        *(old if old is None else new for old, new in zip(found, plain, strict=False)),
        *found[3:],
    )
