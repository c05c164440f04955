"""A graph that torch's autograd differentiates as actop does, with no custom backward."""

import math
from collections.abc import Sequence

from actop.functor import derive
from actop.functor.axis import is_reduction
from actop.functor.expression import Value, input_at, node, substitute, walk, where
from actop.functor.functions import LARGEST, clip, detach
from actop.interop import spelling
from actop.interop.torch.spelling import is_named

# torch's `where` lets a NaN through from the side that it did not take. The rest it cannot
# differentiate as actop does.
_OTHER_SLOPES = (
    *("where", "floor_divide", "nextafter", "ldexp", "fold", "cbrt", "exprel", "log_expit"),
    *("betaln", "polygamma_gap"),
)
# These let it through too, but it takes an infinite slope on that side to make one.
_CHOICES = ("clip", "maximum", "minimum")
_BOUNDED_SLOPES = (
    *("input", "parameter", "constant", "add", "subtract", "multiply", "negative", "absolute"),
    *_CHOICES,
)


def with_slopes(outputs: Sequence[Value], floats: Sequence[int]) -> tuple[Value, ...]:
    """Adds zeros that give values actop's first and second derivatives for these inputs.

    Each element-wise part between reductions is treated alone, and autograd chains them.
    """
    outputs = derive.unmarked(outputs)  # or a slope would see other reductions than these
    reductions = [value for value in walk(outputs) if is_reduction(value)]
    leaves, new = [*map(input_at, floats), *reductions], dict[Value, Value]()

    def part(y: Value) -> Value:
        return substitute([_tied(y, leaves) if _differs(y) else y], new)[0]

    for value in reductions:
        new[value] = node(value.op, *map(part, value.args), payload=value.payload)
    return tuple(map(part, outputs))


def _differs(y: Value) -> bool:
    """Whether torch's own gradient could differ from actop's, down to the nearest reductions."""
    own = set(walk([y], is_reduction))
    return any(_has_other_slope(value) for value in spelling.needed(y, is_named) if value in own)


def _has_other_slope(value: Value) -> bool:
    if value.op in _CHOICES:
        below = walk(value.args, is_reduction)
        return not all(each.op in _BOUNDED_SLOPES or is_reduction(each) for each in below)
    return value.op in _OTHER_SLOPES or (value.op == "call" and not is_named(value))


def _tied(y: Value, leaves: Sequence[Value]) -> Value:
    """y as its Taylor polynomial of degree 2, in steps from each leaf that are exactly zero."""
    others = frozenset(leaves)
    back = {x: where(abs(x) < math.inf, detach(x) - x, 0) for x in leaves}
    result = detach(y)
    for place, x in enumerate(leaves):
        if (slope := derive.slope(y, x, others)).is_constant(0):
            continue
        factor = _fixed(slope)
        for other in leaves[: place + 1]:
            if not (second := derive.slope(slope, other, others)).is_constant(0):
                factor -= _fixed(second * 0.5 if other is x else second) * back[other]
        result -= factor * back[x]
    return result


def _fixed(slope: Value) -> Value:
    """Finite, so that its product with a zero is zero."""
    return detach(where(slope != slope, 0, clip(slope, -LARGEST, LARGEST)))
