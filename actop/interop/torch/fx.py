"""Calls under `torch.fx.symbolic_trace`, which knows no shapes or dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Proxy

from actop.arrays.op import Op
from actop.interop.torch import names
from actop.ops.formula.form import Form


def record(
    method: Callable[..., Any],
    form: Form,
    inputs: tuple[Any, ...],
    written: tuple[tuple[Any, ...], dict[str, Any]],
) -> Any:
    """torch's own operator if it has one, and otherwise a node for the call as it was `written`."""
    (arrays, keywords), bound = written, form.bound
    if (
        names.has_name(variant := bound.variant)
        and isinstance(inputs[0], Proxy)
        and variant
        and variant.functor.name != "cross_entropy"  # whose form in torch depends on the rank
        and "out" not in keywords
    ):
        return names.call(variant, inputs, bound.parameters)

    y = opaque(method, arrays, keywords, inputs)
    count = 2 if form.has_value else bound.count + len(form.gaps)
    return y if count == 1 else tuple(y[place] for place in range(count))


def opaque(
    function: Callable[..., Any],
    arrays: tuple[Any, ...],
    keywords: dict[str, Any],
    inputs: Sequence[Any],
) -> Any:
    """Records a call of a function as one node. Some of `inputs` are being traced."""

    def formula(*args: Any, **options: Any) -> Any:
        return function(*args, **options)

    tracer = next(value for value in inputs if isinstance(value, Proxy)).tracer
    has_name = getattr(function, "__name__", "").isidentifier()  # fx cannot name a lambda
    return tracer.create_proxy("call_function", function if has_name else formula, arrays, keywords)


def call(op: Op, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    """Records an operation that has no node of its own, such as a layer."""
    y = op.in_torch(inputs)(op, *inputs)
    return y if out is None else out.copy_(y)
