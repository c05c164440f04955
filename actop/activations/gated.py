"""Gated units: an activation of `gate`, times `up`."""

from actop.activations.catalogue import builtin
from actop.activations.core import sigmoid
from actop.activations.smooth import GELU_FORMS, gelu, silu
from actop.functor.expression import Value, where
from actop.functor.functions import unless_nan


@builtin()
def glu(gate: Value, up: Value) -> Value:
    """sigmoid(gate) * up."""
    return sigmoid(gate) * up


@builtin()
def reglu(gate: Value, up: Value) -> Value:
    """relu(gate) * up. Both slopes are 0 where gate is 0."""
    return where(gate <= 0, unless_nan(up, 0), gate * up)


@reglu.derivative
def _reglu_slopes(gate: Value, up: Value) -> tuple[Value, Value]:
    return where(gate <= 0, 0, unless_nan(gate, up)), where(gate <= 0, 0, gate)


@builtin(needs=GELU_FORMS)
def geglu(gate: Value, up: Value, *, approximate: str = "none") -> Value:
    """gelu(gate) * up."""
    return gelu(gate, approximate=approximate) * up


@builtin()
def swiglu(gate: Value, up: Value) -> Value:
    """silu(gate) * up."""
    return silu(gate) * up
