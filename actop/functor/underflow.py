"""Finds the values that must not be flushed to zero, because a result would show it.

Flushing subnormal numbers saves an instruction or two in each exponential, and keeps x86 from
stalling. That is harmless in `1 + exp(x)`, but not in `log(exp(x))` or `y * exp(x)`. So each value
gets a tolerance, the absolute error that the results can bear in it, from the outputs backwards.
"""

import math

from actop.functor.expression import Value
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.functor.records import RECORDS, Range

NEGLIGIBLE = 512  # times the smallest normal number is below 1e-35, which a result may lose
_FLUSHED = 16  # times the smallest normal number is the most that a lowering gives as zero
_MOST_TERMS = 2.0**40
# These operations change by no more than a tiny argument does.
_PASSING = (
    *("negative", "absolute", "fold", "nonpositive", "detach", "like", "narrow", "widen"),
    *("maximum", "minimum", "clip", "amax", "mean", "mean_error", "fractional"),
    *("erf", "gelu", "hypot", "logaddexp", "logaddexp2", "log_total"),
)


def delicate(program: Program, p: Precision) -> set[Value]:
    """The nodes that may be subnormal, and whose digits would then count."""
    nodes = program.nodes()
    known, result = ranges(nodes), NEGLIGIBLE * p.smallest_normal
    tolerances = dict.fromkeys(program.outputs, result)
    for value in reversed(nodes):
        if tolerances.get(value, math.inf) == math.inf:  # no result depends on it
            continue
        own = result if value.op == "result" else tolerances[value]
        own = tolerances[value] = max(own, _rounding(p, known[value]))
        limits = _for_arguments(p, value, own, [known[arg] for arg in value.args])
        for arg, limit in zip(value.args, limits, strict=False):
            tolerances[arg] = min(limit, tolerances.get(arg, math.inf))
    return {
        value
        for value, tolerance in tolerances.items()
        if tolerance < _FLUSHED * p.smallest_normal
        and not (value.is_condition or value.is_constant(0))
    }


def _rounding(p: Precision, values: Range) -> float:
    """An absolute error that rounding would hide, in any value of this range."""
    return min(values.least_size, p.largest) * p.epsilon / 8


def _for_arguments(p: Precision, value: Value, own: float, args: list[Range]) -> list[float]:
    """The tolerances of a node's arguments, from its own. Unread ones at the end are left out."""
    op, record = value.op, RECORDS.get(value.op)

    def over(factor: Range) -> float:
        return own / factor.size if factor.size else math.inf

    if op in ("call", "result"):
        return [own]
    if op == "vanishing":
        return [own, 0]
    if op == "where":
        return [0, own, own]
    if op == "rarely":  # whose condition allows for flushing
        return [math.inf, own, *[0.0] * (len(args) - 2)]
    if op in ("add", "subtract"):
        return [max(own, _rounding(p, other)) for other in args[::-1]]
    if op in ("less", "less_equal", "equal", "not_equal"):
        return [_rounding(p, other) for other in args[::-1]]
    if op in ("multiply", "power") and _is_square(value):
        return [math.sqrt(own)] * 2
    if op in ("multiply", "fma"):
        own = max([own, *(_rounding(p, addend) for addend in args[2:])])
        return [over(args[1]), over(args[0]), own]
    if op in ("divide", "quotient"):
        return [own * min(args[1].least_size, p.largest), 0]
    if op == "sum":
        return [own / _MOST_TERMS]
    if op in _PASSING or (record and record.is_linear_at_zero):
        return [own] * len(args)
    return [p.epsilon / 8 if record and record.is_level_at_zero else 0] * len(args)


def _is_square(value: Value) -> bool:
    if value.op == "power":
        return value.args[1].op == "constant" and value.args[1].payload >= 2
    a, b = (arg.args[0] if arg.op == "negative" else arg for arg in value.args)
    return a is b
