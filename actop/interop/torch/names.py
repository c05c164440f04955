"""The built-in operators as a stock model would spell them. Tools match these calls by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.functor.functor import Variant
from actop.interop.torch.tools import at_least_single, is_distributed

_IN_PLACE = (
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "silu", "mish"),
    *("hardtanh", "hardsigmoid", "hardswish", "threshold"),
)
_ALIKE = (*_IN_PLACE, "gelu", "softsign", "hardshrink", "softshrink", "tanhshrink", "softplus")
_SHARDED = (
    *("relu", "sigmoid", "tanh", "gelu", "gelu_new", "quick_gelu", "silu", "squared_relu"),
    *("glu", "reglu", "geglu", "swiglu", "prelu"),
)
_ELEMENT_WISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(F, name) for name in _ALIKE},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "log_sigmoid": F.logsigmoid,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: torch.square(F.relu(x)),
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "geglu": lambda gate, up, approximate: F.gelu(gate, approximate=approximate) * up,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "prelu": lambda x, weight: torch.where(x > 0, x, weight * x),
}


def _norm(norm: Callable[..., Tensor], x: Tensor, *factors: Any, eps: float, axis: int) -> Tensor:
    """torch's own take only a last axis, and factors of just that shape."""
    if not isinstance(x, Tensor):  # fx knows no shapes
        is_last, are_vectors = axis == -1, False
    else:
        is_last = axis in (-1, x.ndim - 1)
        are_vectors = all(_is_along(each, x) or _is_idle(each, i) for i, each in enumerate(factors))
    if is_last and are_vectors:
        given = [each if isinstance(each, Tensor) else None for each in factors]
        return norm(x, x.shape[-1:], *given, eps=eps)
    moved = x if is_last else x.transpose(axis, -1)
    y = norm(moved, moved.shape[-1:], eps=eps)
    y = y if is_last else y.transpose(axis, -1)
    for place, factor in enumerate(factors):
        y = y if _is_idle(factor, place) else y + factor if place else y * factor
    return y


def _is_along(factor: Any, x: Tensor) -> bool:
    is_vector = isinstance(factor, Tensor) and factor.ndim == 1 and factor.dtype == x.dtype
    return is_vector and bool(factor.shape[0] == x.shape[-1])


def _is_idle(factor: Any, place: int) -> bool:
    """A weight of 1, or a bias of 0."""
    return isinstance(factor, int | float) and factor == 1 - place


def _cross_entropy(logits: Tensor, labels: Any, *, axis: int, **options: Any) -> Tensor:
    """torch has the classes along axis 1, and would add up the losses of halves in their type."""
    own = at_least_single(logits)
    own = own if own.ndim == 1 or axis % own.ndim == 1 else own.movedim(axis, 1)
    labels = labels if isinstance(labels, Tensor) else torch.tensor(labels, device=own.device)
    labels = labels if labels.dtype is torch.int64 else labels.long()
    # torch would give an ignored row's NaN to its gradient.
    if own.requires_grad and is_distributed(own) == is_distributed(labels):
        own = own.where((labels != options["ignore_index"]).unsqueeze(min(labels.ndim, 1)), 0)
    loss = F.cross_entropy(own, labels, **options)
    return loss.to(logits.dtype) if logits.itemsize == 2 else loss


_ALONG: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, axis: F.softmax(x, axis),
    "log_softmax": lambda x, axis: F.log_softmax(x, axis),
    "logsumexp": lambda x, axis, keepdims: torch.logsumexp(x, axis, keepdims),
    "layer_norm": partial(_norm, F.layer_norm),
    "rms_norm": partial(_norm, F.rms_norm),
    "cross_entropy": _cross_entropy,
}


def has_name(variant: Variant | None) -> bool:
    if not (variant and variant.functor.is_builtin):
        return False
    has_one_axis = not any(isinstance(option, tuple | None) for option in variant.options)
    return has_one_axis and variant.functor.name in _ELEMENT_WISE | _ALONG


def has_sharded_backward(name: str) -> bool:
    """Whether a DTensor can be differentiated through torch's own, in each supported version."""
    return name in _SHARDED or name in _ALONG


def has_in_place_form(name: str) -> bool:
    """Whether `torch.nn.functional` has it, with `inplace=`."""
    return name in _IN_PLACE


def call(variant: Variant, inputs: Sequence[Any], floats: Sequence[float]) -> Any:
    """The first input is a tensor."""
    name, signature = variant.functor.name, variant.functor.signature
    names, values = (*signature.floats, *signature.options), (*floats, *variant.options)
    function = _ELEMENT_WISE.get(name) or _ALONG[name]
    return function(*inputs, **dict(zip(names, values, strict=True)))
