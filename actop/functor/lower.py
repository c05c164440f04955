"""Rewrites a program in the few operations that every target has."""

import math
from collections.abc import Callable

from actop.functor.elementary import approximate, exponential, gaussian, logarithm, trigonometric
from actop.functor.elementary.primitives import at_least, at_most
from actop.functor.expression import Value, node, number, rewrite, where
from actop.functor.functions import copysign
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.ranges import Range, ranges
from actop.functor.rescue import with_rescues


def _extreme(
    bounded: Callable[[Value, Value], Value], idle: float
) -> Callable[[Precision, Value, Value], Value]:
    """NumPy's maximum or minimum: NaN if either side is."""

    def extreme(_: Precision, a: Value, b: Value) -> Value:
        if a.op == "constant":
            a, b = b, a
        if b.op != "constant" or math.isnan(b.payload):
            return where(b != b, b, bounded(a, b))
        return a if b.is_constant(idle) else bounded(a, b)

    return extreme


_maximum, _minimum = _extreme(at_least, -math.inf), _extreme(at_most, math.inf)

_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "call": lambda p, body, *_: body,
    "largest": lambda p: number(p.largest),
    "fold": lambda p, x: -abs(x),
    "sign": lambda p, x: where(abs(x) > 0, copysign(1, x), abs(x)),
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda p, x, low, high: _minimum(p, _maximum(p, x, low), high),
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "expit": exponential.expit,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "logaddexp": logarithm.logaddexp,
    "power": logarithm.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "erf": gaussian.erf,
    "erfc": gaussian.erfc,
    "gelu_slope": gaussian.gelu_slope,
    "normal_pdf": gaussian.normal_pdf,
    "gelu": gaussian.gelu,
}

# Cheaper expansions, for an argument known to lie in a range.
_RESTRICTED = {
    "exp": (Range(high=80), exponential.exp_without_overflow),
    "expm1": (Range(high=0), exponential.expm1_of_negative),
    "log1p": (Range(0, 1), logarithm.log1p_of_fraction),
}

_APPROXIMATIONS: dict[str, Callable[..., Value]] = {
    "divide": approximate.divide,
    "quotient": approximate.divide,
    "exp": approximate.exp,
    "expm1": approximate.expm1,
    "expit": approximate.expit,
    "tanh": approximate.tanh,
    "log1p": approximate.log1p,
    "gelu": approximate.gelu,
    "gelu_slope": approximate.gelu_slope,
}


def lower(program: Program, precision: Precision, *, approximately: bool = False) -> Program:
    program = with_rescues(program, precision)
    known = ranges(program.nodes())

    def expand(old: Value, args: tuple[Value, ...]) -> Value | None:
        if approximately and old.op in _APPROXIMATIONS:
            return _APPROXIMATIONS[old.op](*args)
        if old.op in _RESTRICTED:
            (low, high), cheaper = _RESTRICTED[old.op]
            if low <= known[old.args[0]].low and known[old.args[0]].high <= high:
                return cheaper(precision, *args)
        if old.op == "rarely":
            return node("rarely", *args, payload=lower(old.payload, precision))
        if old.op == "fitted":
            return precision.polynomial(old.payload, *args)
        return _EXPANSIONS[old.op](precision, *args) if old.op in _EXPANSIONS else None

    return Program(program.inputs, program.parameters, rewrite(program.outputs, expand))
