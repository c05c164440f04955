"""Rewrites a program in the few operations that every target has."""

from dataclasses import replace

from actop.functor.expression import Value, node, rewrite
from actop.functor.precision import Precision, for_dtype
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.functor.records import RECORDS, arguments
from actop.functor.rescue import with_rescues


def lower(
    program: Program,
    precision: Precision,
    dtype: str,
    *,
    on_tensors: bool = False,
    approximately: bool = False,
) -> Program:
    """For a call whose inputs promote to `dtype`, and which computes in `precision`."""
    program = replace(program, outputs=for_dtype(program.outputs, dtype, on_tensors=on_tensors))
    program = with_rescues(program, precision)
    known = ranges(program.nodes())

    def expand(old: Value, args: tuple[Value, ...]) -> Value | None:
        if old.op == "rarely":
            return node("rarely", *args, payload=lower(old.payload, precision, dtype))
        if (record := RECORDS.get(old.op)) is None:
            return None
        if approximately and record.approximation:
            return record.approximation(*args)
        if record.shortcut:
            (low, high), cheaper = record.shortcut
            if low <= known[old.args[0]].low and known[old.args[0]].high <= high:
                return cheaper(precision, *args)
        if record.lowering:
            return record.lowering(precision, *arguments(args, old.payload))
        return None

    return Program(program.inputs, program.parameters, rewrite(program.outputs, expand))
