"""The activations of `torch.nn.functional` in a formula, with PyTorch's order of arguments."""

from typing import Any

from actop.activations import along
from actop.activations.catalogue import get
from actop.activations.core import softplus
from actop.activations.losses import cross_entropy
from actop.functor.elementary.conversions import astype
from actop.functor.expression import Value, ValueLike, node, number, where
from actop.functor.precision import SINGLE, by_dtype
from actop.functor.records import composite, record
from actop.operator import Operator, functor_of

_ALIKE = (
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "softsign"),
    *("hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "tanhshrink"),
    *("threshold", "log_sigmoid"),
)


def _add(operator: Operator) -> None:
    def call(x: Value, *parameters: Any, **keywords: Any) -> Value:
        named = dict(zip(functor_of(operator).signature.kinds, parameters, strict=False))
        return operator(x, *parameters[len(named) :], **named, **keywords)

    record(f"actop.{operator.__name__}", torch=operator.__name__, call=call)


for _name in _ALIKE:
    _add(get(_name))


@composite(torch="softplus")
def _softplus(x: Value, beta: float = 1.0, threshold: ValueLike = 20.0) -> Value:
    return where(x * beta > threshold, x, softplus(x, beta=beta))


def _along(operator: Operator, x: Value, dim: Any, dtype: Any = None, **keywords: Any) -> Value:
    if dim is None:
        raise TypeError(f"in an activation, {operator.__name__} needs its dim")
    return operator(x if dtype is None else astype(x, dtype), axis=dim, **keywords)


@composite(torch="softmax")
def _softmax(x: Value, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Value:
    return _along(along.softmax, x, dim, dtype)


@composite(torch="log_softmax")
def _log_softmax(x: Value, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Value:
    return _along(along.log_softmax, x, dim, dtype)


@composite(torch="logsumexp")
def _logsumexp(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _along(along.logsumexp, x, dim, keepdims=keepdim)


def _norm(operator: Operator, x: Value, shape: Any, eps: Any, **factors: Any) -> Value:
    x = node("of_length", number(x), payload=tuple(map(int, shape)))
    axis = -1 if len(shape) == 1 else tuple(range(-len(shape), 0))
    given = {name: value for name, value in factors.items() if value is not None}
    return operator(x, eps=eps, axis=axis, **given)


@composite(torch="layer_norm")
def _layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return _norm(along.layer_norm, x, normalized_shape, eps, weight=weight, bias=bias)


@composite(torch="rms_norm")
def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    usual = by_dtype(lambda each: min(each.epsilon, SINGLE.epsilon))  # that of the arithmetic
    return _norm(along.rms_norm, x, normalized_shape, usual if eps is None else eps, weight=weight)


@composite(torch="cross_entropy")
def _cross_entropy(
    logits: Value,
    target: Value,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    if not (weight is None and size_average is None and reduce is None):
        raise TypeError(
            "in an activation, cross_entropy takes no weight, size_average or reduce: "
            "multiply its result by each row's weight"
        )
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return cross_entropy(logits, target, reduction=reduction, axis=1, **options)
