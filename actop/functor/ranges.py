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


def _range(value: Value, args: list[Range]) -> Range:
    if value.op == "constant" and not math.isnan(value.payload):
        return Range(value.payload, value.payload)
    if value.op == "count":
        return POSITIVE
    if value.op in ("multiply", "fma") and value.args[0] is value.args[1]:
        args = [Range(args[0].least_size, args[0].size)] * 2 + args[2:]
    rule = RECORDS[value.op].range if value.op in RECORDS else ANY
    return rule if isinstance(rule, Range) else rule(*args)
