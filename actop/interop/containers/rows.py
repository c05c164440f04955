"""For the containers: a routine that reduces, called as if with `keepdims=True`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.functor.axis import Extent
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound


class Kept:
    """Every array of the call has the axis, so that they all broadcast."""

    def __init__(self, bound: Bound, inputs: Sequence[Any], rank: int) -> None:
        self.axis = rules.axis_of(bound.routine, rank)
        before, self._outputs = rules.extents(bound.routine)
        self.bound = (
            bound.retyped(keepdims=True) if Extent.DROPPED in (*before, *self._outputs) else bound
        )
        self.inputs = [
            self._with_axis(value) if extent is Extent.DROPPED else value
            for value, extent in zip(inputs, before, strict=True)
        ]

    def _with_axis(self, value: Any) -> Any:
        """Puts the reduced axis back by indexing, which Dask takes even under query planning."""
        array = value if hasattr(value, "ndim") else np.asarray(value)
        return array[(slice(None),) * (self.axis or 0) + (None,)] if array.ndim else value

    def returned(self, place: int, result: Any) -> Any:
        """A result as the caller expects it."""
        if self._outputs[place] is not Extent.DROPPED:
            return result
        return result[(slice(None),) * (self.axis or 0) + (0,)]
