"""The activations of `torch.nn.functional` in a formula, with PyTorch's order of arguments."""

from typing import Any

from actop.activations.catalogue import get
from actop.activations.core import softplus
from actop.functor.expression import Value, ValueLike, where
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
