"""What a NumPy user would write. In float64 these also check every result that is timed."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from actop.activations.catalogue import get, names
from actop.functor.expression import Value
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.operator import bind, functor_of

Baseline = Callable[..., Any]

# Forward, and backward from the output.
NAIVE: dict[str, tuple[Baseline, Baseline]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda dy, y: dy * (y > 0)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda dy, y: dy * (y * (1 - y))),
    "tanh": (np.tanh, lambda dy, y: dy * (1 - y * y)),
    "softplus": (lambda x: np.log1p(np.exp(x)), lambda dy, y: dy * -np.expm1(-y)),
}


def _normal_cdf(x: Any) -> Any:
    if importlib.util.find_spec("scipy"):
        return importlib.import_module("scipy.special").ndtr(x).astype(x.dtype)
    return (np.vectorize(math.erfc)(x.astype(float) / -math.sqrt(2)) / 2).astype(x.dtype)


# The operations of the catalogue that NumPy does not have under the same name.
_SPELLED_OUT: dict[str, Baseline] = {
    "call": lambda body, *_: body,
    "slope": lambda slope, _: slope,
    "times": np.multiply,
    "over": np.divide,
    "largest": lambda: math.inf,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "fma": lambda a, b, c: a * b + c,
    "quotient": np.divide,
    "fold": lambda x: -abs(x),
    "expit": NAIVE["sigmoid"][0],
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_slope": lambda x: _normal_cdf(x) + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi),
}


def _in_numpy(program: Program, parameters: tuple[float, ...]) -> Baseline:
    """An operator's own formula, one NumPy call per operation."""
    nodes = program.nodes()

    def step(value: Value, args: list[Any], arrays: tuple[Any, ...]) -> Any:
        if value.op in ("input", "parameter"):
            return (arrays if value.op == "input" else parameters)[value.payload]
        if value.op == "fitted":
            return np.polyval(DOUBLE.coefficients(value.payload)[::-1], *args)
        if value.op in ("constant", "truth"):
            return value.payload
        result = (_SPELLED_OUT.get(value.op) or getattr(np, value.op))(*args)
        return result.item() if isinstance(result, np.generic) else result

    def run(*arrays: Any) -> Any:
        known: dict[Value, Any] = {}
        for value in nodes:
            known[value] = step(value, [known[arg] for arg in value.args], arrays)
        return known[program.outputs[0]]

    return run


def benchable() -> list[str]:
    """The operators that need nothing but one array."""
    signatures = {name: functor_of(get(name)).signature for name in names()}
    return [
        n for n, s in signatures.items() if len(s.inputs) == 1 and len(s.defaults) == len(s.kinds)
    ]


def baselines(name: str) -> dict[str, Baseline]:
    """The forward and one backward of this operator, by the names of its methods."""
    operator = get(name)
    if operator.__name__ in NAIVE:
        return dict(zip(("forward", "backward_from_output"), NAIVE[operator.__name__], strict=True))
    defaults = functor_of(operator).signature.defaults
    bounds = {method: bind(operator, method, defaults) for method in ("forward", "backward")}
    return {method: _in_numpy(b.routine.program, b.parameters) for method, b in bounds.items()}
