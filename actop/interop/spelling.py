"""A program in another library's words, one call for each operation: here NumPy's and SciPy's."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actop.arrays.op import as_returned
from actop.functor.axis import is_reduction
from actop.functor.expression import Value, number, rewrite, truth_of, walk, where
from actop.functor.functions import LARGEST
from actop.functor.precision import DOUBLE, SINGLE, Precision, for_dtype
from actop.functor.program import Program
from actop.functor.records import RECORDS, arguments


def plain(
    roots: Sequence[Value], precision: Precision, is_kept: Callable[[Value], bool]
) -> tuple[Value, ...]:
    """Rewrites a graph without the operations that a library lacks, or spells more quickly."""

    def is_replaced(value: Value) -> bool:
        return value.op in RECORDS and bool(RECORDS[value.op].plain) and not is_kept(value)

    def replace(old: Value, args: tuple[Value, ...]) -> Value | None:
        if old is LARGEST:
            return number(precision.largest)
        own = RECORDS[old.op].plain if is_replaced(old) else None
        return own(*arguments(args, old.payload)) if own else None

    roots = rewrite(roots, replace)
    while any(is_replaced(value) or value is LARGEST for value in walk(roots)):
        roots = rewrite(roots, replace)
    return roots


def needed(root: Value, is_whole: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    """The nodes under it, arguments first, without the bodies of the calls that are taken whole."""
    order, wanted = walk([root]), {root}
    for value in reversed(order):
        if value in wanted:
            wanted.update(value.args[value.op == "call" and is_whole(value) :])
    return [value for value in order if value in wanted]


def function_of(value: Value) -> Callable[..., Any]:
    record = RECORDS[value.op]
    if value.op == "narrow":
        return lambda x: x.astype(value.payload).astype(x.dtype)
    if record.numpy:
        return getattr(np, record.numpy.split()[0])
    name = "polygamma" if value.op == "polygamma" else record.scipy.split()[0]
    if hasattr(math, name) and not importlib.util.find_spec("scipy"):
        return lambda x: np.vectorize(getattr(math, name))(x).astype(x.dtype)
    from scipy import special

    if name == "polygamma":  # SciPy's is no ufunc, so a formula cannot call it
        return lambda n, x: special.polygamma(int(n), x)
    return getattr(special, name)


def folded(old: Value, args: tuple[Value, ...]) -> Value | None:
    """A node with these new arguments, as something simpler if constants among them allow that."""
    if old.op == "where":
        return where(*args)
    if old.op in ("and", "or"):
        return args[0] & args[1] if old.op == "and" else args[0] | args[1]
    is_known = args and all(arg.op in ("constant", "truth") for arg in args)
    if not is_known or old.op not in RECORDS or not RECORDS[old.op].numpy:
        return None
    if is_reduction(old) or old.payload is not None:
        return None
    with np.errstate(all="ignore"):
        result = function_of(old)(*(np.asarray(arg.payload) for arg in args)).item()
    return truth_of(result) if old.is_condition else number(result)


def _is_in_a_library(value: Value) -> bool:
    """SciPy's expit and ndtr are slower than their parts."""
    record = RECORDS[value.op]
    return bool(record.numpy or record.scipy) and value.op not in ("expit", "ndtr")


def in_numpy(program: Program, parameters: tuple[float, ...], dtype: str) -> Callable[..., Any]:
    """A function of the program's inputs, which computes in the type of the first."""
    precision = DOUBLE if dtype == "float64" else SINGLE
    outputs = plain(for_dtype(program.outputs, dtype), precision, _is_in_a_library)
    steps = {value: function_of(value) if value.args else None for value in walk(outputs)}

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
