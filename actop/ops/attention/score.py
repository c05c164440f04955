"""What attention does to each scaled product before the softmax: the formula, and then the mask."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from actop.arrays.library import Array, Library
from actop.codegen.storage import FLOATS
from actop.functor.expression import input_at, substitute, where
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.launch.memo import remember
from actop.ops.formula.bound import Bound
from actop.ops.formula.routine import Routine

_MOST_SCORES = 256
_NONE = Routine("attention", Program.identity(1, 0), ("s",))
# Equal graphs are one object, which an entry keeps alive so that its id stays its own.
_scores: dict[tuple[object, ...], Score] = {}


def hiding_of(library: Library, mask: Array) -> float:
    """Gives the value that hides a pair: False in a boolean mask, and -inf in a float one."""
    if (dtype := library.dtype(mask)) == "bool" or isinstance(mask, bool | np.bool_):
        return 0.0
    if dtype not in FLOATS and not isinstance(mask, float):
        raise TypeError(
            "attention: mask must be boolean, with True for a pair that takes part, or float, to "
            f"be added; not {getattr(mask, 'dtype', 'an int')}, which could mean either"
        )
    return -math.inf


@dataclass(eq=False)
class Score:
    """The programs of one formula. Their inputs are the product, further ones, and any mask.

    Their last parameter is the scale, which the kernels apply themselves.
    """

    routine: Routine
    is_identity: bool
    _programs: dict[tuple[object, ...], Program] = field(default_factory=dict)

    @classmethod
    def of(cls, formula: Bound | None) -> Score:
        """Gives one object for all formulas with the same graph, so that they share their plans."""
        own = formula.routine if formula else _NONE
        key = id(own.program.outputs[0]), own.program.parameters, own.names[1:], own.types
        if (score := _scores.get(key)) is None:
            program = replace(own.program, parameters=own.program.parameters + 1)
            routine = Routine("attention", program, own.names, types=own.types)
            score = remember(_scores, key, cls(routine, formula is None), _MOST_SCORES)
        return score

    @cached_property
    def hides(self) -> bool:
        """Whether the formula may give -inf, as a soft cap cannot."""
        program = self.routine.program
        return not self.is_identity and ranges(program.nodes())[program.outputs[0]].low == -math.inf

    def masked(self, hiding: float | None) -> Program:
        """The score, which is -inf for a hidden pair even if its product is NaN."""
        program = self.routine.program
        if hiding is None:
            return program
        (z,), mask = program.outputs, input_at(program.inputs)
        z = where(mask == hiding, -math.inf, z + mask if hiding else z)
        return replace(program, inputs=program.inputs + 1, outputs=(z,))

    def with_gradients(self, hiding: float | None, wanted: tuple[int, ...]) -> Program:
        """The score, and these inputs' gradients from one more input, the score's own gradient.

        They are right only for a pair that is not hidden, which spares them a test of the mask.
        """
        program, (z,) = self.masked(hiding), self.routine.program.outputs
        count = program.inputs
        shown = replace(program, outputs=(z + input_at(count - 1) if hiding else z,))
        moved = {input_at(place): input_at((place - 1) % (count + 1)) for place in range(count + 1)}
        gradients = substitute(shown.pull_back(wanted).outputs, moved)
        return replace(program, inputs=count + 1, outputs=(*program.outputs, *gradients))

    def lowered(self, program: Program, precision: Precision, *, on_tensors: bool) -> Program:
        """Lowers a program that has this score inside, once."""
        if (key := (program.digest(), precision.name, on_tensors)) not in self._programs:
            routine = Routine("attention", program, (), types=self.routine.types)
            self._programs[key] = routine.lowered(precision.name, on_tensors=on_tensors)
        return self._programs[key]
