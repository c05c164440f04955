"""On the CPU, the indices of a gather are checked before anything is written.

A GPU is not waited for, and there the formula itself makes such a row NaN. No kernel uses an index
as an address, so none reads outside an array.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from actop.arrays.draft import Draft
from actop.arrays.library import Shape
from actop.codegen.storage import NUMBER
from actop.functor.axis import Pick
from actop.functor.expression import input_at, number, parameter_at
from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.kernels.cpu import Cpu
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop
from actop.ops.formula.routine import Routine


def add_checks(draft: Draft, routine: Routine, shape: Shape, inputs: Sequence[Buffer]) -> None:
    if routine.along and isinstance(draft.planner.backend, Cpu):
        for pick in routine.along.picks:
            name = f"{routine.title}: {routine.names[pick.place]}"
            _add_check(draft, name, pick, shape[pick.axis], inputs[pick.place])


def _add_check(draft: Draft, name: str, pick: Pick, length: int, index: Buffer) -> None:
    planner, first = draft.planner, -length if pick.wraps else 0
    faults = planner.reserve(Layout("float64", (), ()))
    program = _counting_faults(draft.parameters, pick.ignored)
    with planner.fixing(first, length):
        planner.add(Loop(program, DOUBLE, index.layout.shape, [index], [faults]))
    view, library = None if index.layout.dtype == NUMBER else draft.viewer(index), draft.library

    def refuse(array: Any) -> NoReturn:
        given = np.asarray(library.as_numpy(view(array)) if view else array).ravel()
        wrong = given[((given < first) | (given >= length)) & (given != pick.ignored)]
        raise IndexError(f"{name} has the index {int(wrong[0])}, but a row has {length} elements")

    draft.add_step(lambda _, count, array: count.item() and refuse(array), [faults, index])


@lru_cache(maxsize=16)
def _counting_faults(parameters: int, ignored: int | None) -> Program:
    index, first, end = input_at(0), parameter_at(parameters), parameter_at(parameters + 1)
    is_wrong = ((index < first) | (index >= end)) & (ignored is None or index != ignored)
    return Program(1, parameters + 2, (number(is_wrong),))
