"""The formulas that a NumPy user would write. In float64 they also check each timed result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actop.bench.subjects import array_count, at_defaults, find
from actop.interop.spelling import in_numpy
from actop.operator import functor_of

Baseline = Callable[..., Any]

# Forward, and backward from the output.
NAIVE: dict[str, tuple[Baseline, Baseline]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda dy, y: dy * (y > 0)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda dy, y: dy * (y * (1 - y))),
    "tanh": (np.tanh, lambda dy, y: dy * (1 - y * y)),
    "softplus": (lambda x: np.log1p(np.exp(x)), lambda dy, y: dy * -np.expm1(-y)),
}


def _own_formula(name: str, method: str, dtype: str) -> Baseline:
    bound, signature = at_defaults(name, method), functor_of(find(name)).signature
    spelled = in_numpy(bound.routine.program, bound.parameters, dtype)
    rest = [signature.input_defaults[each] for each in signature.inputs[array_count(name) :]]
    return lambda *arrays: spelled(*arrays, *rest)


def baselines(name: str, dtype: str = "float32") -> dict[str, Baseline]:
    """The forward and one backward of this operator, by the names of its methods."""
    functor = functor_of(find(name))
    if functor.is_builtin and functor.name in NAIVE:
        return dict(zip(("forward", "backward_from_output"), NAIVE[functor.name], strict=True))
    return {method: _own_formula(name, method, dtype) for method in ("forward", "backward")}
