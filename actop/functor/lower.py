"""Rewrites a program in the few operations that every target has."""

from dataclasses import replace
from functools import lru_cache

import actop.functor.elementary  # noqa: F401  (fills the register)
from actop.functor.expression import Value, node, rewrite
from actop.functor.precision import Precision, for_dtype
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.functor.records import RECORDS, arguments
from actop.functor.rescue import with_rescues
from actop.functor.underflow import delicate


def lower(
    program: Program,
    precision: Precision,
    dtype: str,
    *,
    on_tensors: bool = False,
    approximately: bool = False,
) -> Program:
    """Lowers a program for a call that promotes to `dtype` and computes in `precision`."""
    program = replace(program, outputs=for_dtype(program.outputs, dtype, on_tensors=on_tensors))
    program = with_rescues(program, precision)
    known = ranges(program.nodes())
    kept = set() if program.flushes else delicate(program, precision)

    def expand(old: Value, args: tuple[Value, ...]) -> Value | None:
        if old.op == "rarely":
            return node("rarely", *args, payload=_lowered(old.payload, precision, dtype))
        if (record := RECORDS.get(old.op)) is None:
            return None
        if approximately and record.approximation:
            return record.approximation(*args)
        reads, gives = not kept.isdisjoint(old.args), old in kept
        p = replace(precision, reads_subnormals=reads, gives_subnormals=gives)
        if record.shortcut:
            (low, high), cheaper = record.shortcut
            if low <= known[old.args[0]].low and known[old.args[0]].high <= high:
                return cheaper(p, *args)
        return record.lowering(p, *arguments(args, old.payload)) if record.lowering else None

    return replace(program, outputs=rewrite(program.outputs, expand), flushes=not kept)


@lru_cache(maxsize=16)
def _lowered(program: Program, precision: Precision, dtype: str) -> Program:
    """Lowers a node's payload once, so that nodes which share a program still share it."""
    return lower(program, precision, dtype)
