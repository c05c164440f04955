"""A program along an axis may treat a rare row differently, at no cost to the others.

The condition for such a row is wrapped in "unusual", a promise that its branch would be right for
any row. A kernel runs the program as if no such condition held. If one does hold, the kernel runs
the program as if all did, before writing anything of that row.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from actop.functor.axis import is_reduction
from actop.functor.expression import FALSE, TRUE, Value, decided, walk
from actop.functor.program import Program


class Versions(NamedTuple):
    usual: Program
    alarm: Value  # whether `usual` fails for a row, in terms of its values; FALSE if it never does
    general: Program


def versions(program: Program, row_inputs: Collection[int]) -> Versions:
    """Splits a program into its usual and general forms. `row_inputs` are constant along a row."""
    return _versions(program, frozenset(row_inputs))


@lru_cache(maxsize=64)
def _versions(program: Program, row_inputs: frozenset[int]) -> Versions:
    marks = [value for value in program.nodes() if value.op == "unusual"]
    if not marks:
        return Versions(program, FALSE, program)
    general = replace(program, outputs=decided(program.outputs, dict.fromkeys(marks, TRUE)))
    inputs = {value.payload for value in walk(marks, is_reduction) if value.op == "input"}
    if not inputs <= row_inputs:  # it would differ from element to element
        return Versions(general, FALSE, general)
    alarm = reduce(or_, (mark.args[0] for mark in marks))
    alarm, *outputs = decided([alarm, *program.outputs], dict.fromkeys(marks, FALSE))
    return Versions(replace(program, outputs=tuple(outputs)), alarm, general)
