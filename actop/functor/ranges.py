"""What a formula's shape proves about its values, so that exp(-|x|) gets the cheap exp."""

import math

from actop.functor.expression import Value
from actop.functor.records import ANY, POSITIVE, RECORDS, Range


def ranges(nodes: list[Value]) -> dict[Value, Range]:
    """The range of each node; `nodes` lists arguments first."""
    known: dict[Value, Range] = {}
    for value in nodes:
        known[value] = _range(value, [known.get(arg, ANY) for arg in value.args])
    return known


def is_for_unusual_rows(value: Value) -> bool:
    """Whether a node is a `where` that `functor.unusual` takes out of the usual row's program."""
    return value.op == "where" and value.args[0].op == "unusual"


def _range(value: Value, args: list[Range]) -> Range:
    if value.op == "constant" and not math.isnan(value.payload):
        return Range(value.payload, value.payload)
    if is_for_unusual_rows(value):  # the unusual branch changes no result
        return args[2]
    if value.op == "count":
        return POSITIVE
    if value.op == "power" and value.args[1].is_constant(2):
        return Range(args[0].least_size * args[0].least_size, args[0].size * args[0].size)
    if value.op in ("multiply", "fma"):
        (a, a_sign), (b, b_sign) = map(_unscaled, value.args[:2])
        if a is b:  # a square, times a constant
            first, second = (Range(each.least_size, each.size) for each in args[:2])
            args[:2] = first, second if a_sign == b_sign else Range(-second.high, -second.low)
    rule = RECORDS[value.op].range if value.op in RECORDS else ANY
    return rule if isinstance(rule, Range) else rule(*args)


def _unscaled(value: Value) -> tuple[Value, bool]:
    """What a node is a constant multiple of, and whether that constant is negative."""
    if value.op == "negative":
        return value.args[0], True
    if value.op == "multiply":
        for factor, other in (value.args, value.args[::-1]):
            if factor.op == "constant":
                return other, factor.payload < 0
    return value, False
