"""Sums of integers are exact: they are made in float64, and refused if that could round them."""

from collections.abc import Sequence
from typing import NamedTuple

from actop.arrays.draft import Draft
from actop.arrays.library import Array, Library
from actop.codegen.storage import ITEMSIZE, NUMBER

DTYPE = "float64"
_EXACT_BELOW = 2**53


def are_all(library: Library, values: Sequence[Array]) -> bool:
    """Whether every array among these holds integers or booleans."""
    return all(library.dtype(each).startswith(("int", "uint", "bool", NUMBER)) for each in values)


class Exactness(NamedTuple):
    """The check of a layer whose sums have so many `terms`."""

    title: str
    library: Library
    terms: int
    places: list[int]  # of the two operands, and then of the arrays that are added

    def _bound(self, sizes: Sequence[int]) -> int:
        return self.terms * sizes[0] * sizes[1] + sum(sizes[2:])

    def needs_values(self, inputs: Sequence[Array]) -> bool:
        """Whether the inputs' types alone leave the answer open."""
        sizes = [1 << 8 * ITEMSIZE[self.library.dtype(inputs[place])] for place in self.places]
        return self._bound(sizes) >= _EXACT_BELOW

    def check(self, *arrays: Array) -> None:
        """Raises if a sum could be rounded. It takes the arrays at `places`."""
        ends = [(0,) if 0 in each.shape else self.library.extremes(each) for each in arrays]
        if (
            bound := self._bound([max(abs(int(end)) for end in own) for own in ends])
        ) >= _EXACT_BELOW:
            raise ValueError(
                f"{self.title}: a sum of these integers could reach {bound:.3g}, and float64 is "
                "exact only below 2**53: convert an operand to a float type to accept rounding"
            )


def add_check(draft: Draft, exactness: Exactness) -> None:
    """Adds a step that looks at each call's values, unless their types are narrow enough."""
    if exactness.needs_values(draft.values):
        buffers = [draft.inputs[place] for place in exactness.places]
        draft.add_call(lambda _, *arrays: exactness.check(*arrays), buffers)
