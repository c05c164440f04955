"""A program in NumPy's and SciPy's words, one call for each operation."""

import importlib
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from actop.arrays.routine import as_returned
from actop.functor.expression import Value, rewrite, walk
from actop.functor.precision import for_dtype
from actop.functor.program import Program
from actop.functor.records import RECORDS, arguments


def _plain(roots: tuple[Value, ...]) -> tuple[Value, ...]:
    """Without the operations that have no name in a library, or a quicker spelling."""

    def replace(old: Value, args: tuple[Value, ...]) -> Value | None:
        plain = RECORDS[old.op].plain if old.op in RECORDS else None
        return plain(*arguments(args, old.payload)) if plain else None

    while any(value.op in RECORDS and RECORDS[value.op].plain for value in walk(roots)):
        roots = rewrite(roots, replace)
    return roots


def _function(value: Value) -> Callable[..., Any]:
    record = RECORDS[value.op]
    if value.op == "narrow":
        return lambda x: x.astype(value.payload).astype(x.dtype)
    if record.numpy:
        return getattr(np, record.numpy.split()[0])
    if value.op == "polygamma":  # SciPy's is no ufunc, so a formula cannot call it
        return lambda n, x: importlib.import_module("scipy.special").polygamma(int(n), x)
    name = record.scipy.split()[0]
    if hasattr(math, name) and not importlib.util.find_spec("scipy"):
        return lambda x: np.vectorize(getattr(math, name))(x).astype(x.dtype)
    return getattr(importlib.import_module("scipy.special"), name)


def in_numpy(program: Program, parameters: tuple[float, ...], dtype: str) -> Callable[..., Any]:
    """A function of the program's inputs, which computes in the type of the first."""
    outputs = _plain(for_dtype(program.outputs, dtype))
    steps = {value: _function(value) if value.args else None for value in walk(outputs)}

    def run(*arrays: Any) -> Any:
        known: dict[Value, Any] = {}
        scalar = arrays[0].dtype.type  # or a choice between two constants would be float64
        for value, function in steps.items():
            if function:
                known[value] = function(*(known[arg] for arg in value.args))
            elif value.op == "input":
                known[value] = arrays[value.payload]
            elif value.op == "truth":
                known[value] = value.payload
            else:
                is_parameter = value.op == "parameter"
                known[value] = scalar(parameters[value.payload] if is_parameter else value.payload)
        return as_returned([known[output] for output in outputs])

    return run
