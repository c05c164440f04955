"""The way that a caller wrote a call, where that is not just a `Bound`'s arrays in order."""

import numbers
from typing import Any, NamedTuple

from actop.ops.formula.bound import Bound


class Form(NamedTuple):
    bound: Bound
    # The arrays after the positional ones: each is a keyword, or else has this default.
    rest: tuple[tuple[str, float | None], ...]
    wraps_result: bool  # whether a lone result goes in a tuple, as `wrt=("x",)` asks
    has_tuple_of_dys: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.rest or self.wraps_result or self.has_tuple_of_dys)

    def arrays(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        arrays = positional + tuple([keywords.get(name, default) for name, default in self.rest])
        routine = self.bound.routine
        if not self.has_tuple_of_dys or (routine.dys == 1 and not isinstance(arrays[0], tuple)):
            return arrays
        dys = (arrays[0],) * routine.dys if isinstance(arrays[0], numbers.Real) else arrays[0]
        if not isinstance(dys, tuple | list) or len(dys) != routine.dys:
            raise TypeError(f"{routine.title}: dy must be a tuple of {routine.dys}, one per output")
        return (*dys, *arrays[1:])
