"""The way that a caller wrote a call, where that is not just an operation's arrays in order."""

import numbers
from typing import Any, NamedTuple

from actop.arrays.op import as_returned, as_tuple
from actop.functor.views import View
from actop.ops.formula.base import FormulaOp


class Form(NamedTuple):
    bound: FormulaOp
    # The arrays after the positional ones: each is a keyword, or else has this default.
    rest: tuple[tuple[str, float | None], ...]
    lengths: dict[View, int]  # that the formula was traced for
    wraps_result: bool = False  # whether a lone result goes in a tuple, as `wrt=("x",)` asks
    has_tuple_of_dys: bool = False
    has_value: bool = False  # whether a value comes first, and the gradients after it as one item
    gaps: tuple[int, ...] = ()  # the places of the gradients that are None, as an index's is

    @property
    def is_plain(self) -> bool:
        is_nested = self.has_value and self.bound.count > 2
        return not (
            self.rest or self.wraps_result or self.has_tuple_of_dys or self.gaps or is_nested
        )

    def arrays(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        arrays = positional + tuple([keywords.get(name, default) for name, default in self.rest])
        if not self.has_tuple_of_dys:
            return arrays
        if (count := self.bound.dys) == 1 and not isinstance(arrays[0], tuple):
            return arrays
        dys = (arrays[0],) * count if isinstance(arrays[0], numbers.Real) else arrays[0]
        if not isinstance(dys, tuple | list) or len(dys) != count:
            raise TypeError(f"{self.bound.title}: dy must be a tuple of {count}, one per output")
        return (*dys, *arrays[1:])

    def outs(self, out: Any) -> Any:
        """`out` with an entry for each of the operation's results.

        With a value, `out` is for the gradients alone, or else a pair, as the results are.
        """
        if out is None or not (self.has_value or self.gaps):
            return out
        count, value = self.bound.count - self.has_value, None
        if self.has_value and isinstance(out, tuple) and len(out) == 2:
            is_pair = isinstance(out[1], tuple) or count + len(self.gaps) == 1
            value, out = out if is_pair else (None, out)
        outs = (None,) * count if out is None else as_tuple(out)
        if len(outs) == count + len(self.gaps):
            if any(outs[place] is not None for place in self.gaps):
                raise TypeError(f"{self.bound.title}: an index has no gradient, so its out is None")
            outs = tuple(each for place, each in enumerate(outs) if place not in self.gaps)
        if len(outs) != count:
            raise TypeError(f"{self.bound.title}: out must have an entry for each gradient")
        return (value, *outs) if self.has_value else outs

    def returned(self, y: Any) -> Any:
        """The operation's results, as the caller expects them."""
        if not (self.has_value or self.gaps):
            return (y,) if self.wraps_result else y
        results = list(as_tuple(y))
        gradients = results[self.has_value :]
        for place in self.gaps:
            gradients.insert(place, None)
        together = tuple(gradients) if self.wraps_result else as_returned(gradients)
        return (results[0], together) if self.has_value else together
