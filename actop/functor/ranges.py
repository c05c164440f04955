"""What a formula's shape proves about its values, so that exp(-|x|) gets the cheap exp."""

import math
from typing import NamedTuple

from actop.functor.expression import Value


class Range(NamedTuple):
    """Bounds on a value that is not NaN."""

    low: float = -math.inf
    high: float = math.inf


def ranges(nodes: list[Value]) -> dict[Value, Range]:
    """The range of each node; `nodes` lists arguments first."""
    known: dict[Value, Range] = {}
    for value in nodes:
        known[value] = _range(value, [known[arg] for arg in value.args])
    return known


def _range(value: Value, args: list[Range]) -> Range:
    match value.op, args:
        case "constant", _ if not math.isnan(value.payload):
            return Range(value.payload, value.payload)
        case "call", [body, *_]:
            return body
        case "negative", [x]:
            return Range(-x.high, -x.low)
        case "absolute" | "sqrt", _:
            return Range(low=0)
        case "fold", _:
            return Range(high=0)
        case "exp", [x]:
            return Range(0, 1 if x.high <= 0 else math.inf)
        case "expit", _:
            return Range(0, 1)
        case "tanh" | "sin" | "cos", _:
            return Range(-1, 1)
        case "add", [a, b] if _sign(a) * _sign(b) > 0:
            return Range(a.low + b.low, a.high + b.high)
        case "divide" | "over", [a, b] if b.low > 0 and math.isfinite(a.low + a.high):
            return Range(min(a.low / b.low, 0), max(a.high / b.low, 0))
        case "multiply", _ if value.args[0] is value.args[1]:
            return Range(low=0)
        case "multiply", [a, b] if _sign(a) * _sign(b):
            return Range(low=0) if _sign(a) == _sign(b) else Range(high=0)
        case "where", [_, a, b]:
            return Range(min(a.low, b.low), max(a.high, b.high))
        case "maximum", [a, b]:
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "minimum", [a, b]:
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "clip", [x, low, high]:
            return Range(min(max(x.low, low.low), high.low), min(max(x.high, low.high), high.high))
    return Range()


def _sign(x: Range) -> int:
    return 1 if x.low >= 0 else -1 if x.high <= 0 else 0
