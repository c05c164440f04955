"""The register of the functions that a formula is made of. `elementary/` fills it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple, TypeVar

from actop.functor.expression import Value, apply

F = TypeVar("F", bound=Callable[..., Any])


class Range(NamedTuple):
    """Bounds on a value that is not NaN."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def size(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high)

    @property
    def least_size(self) -> float:
        return max(self.low, -self.high, 0)


ANY, POSITIVE, NEGATIVE, UNIT = Range(), Range(low=0), Range(high=0), Range(-1, 1)


@dataclass(frozen=True)
class Record:
    """All that actop knows of one function. Lower-case `p` is always a `Precision`."""

    name: str  # of its nodes
    # Its names in each library, with spaces between. The first is the usual one.
    numpy: str = ""
    scipy: str = ""
    torch: str = ""
    # Builds the graph for a call in a formula, where one node of this name will not do.
    call: Callable[..., Any] | None = None
    # (p, *args, payload if any) -> the function in instructions. None if it is an instruction.
    lowering: Callable[..., Value] | None = None
    # (y, *args) -> its partial derivative, or a tuple with one for each argument.
    slope: Callable[..., Any] | None = None
    range: Range | Callable[..., Range] = ANY  # or a function of the arguments' ranges
    # A cheaper lowering, for an argument that is known to lie in a range.
    shortcut: tuple[Range, Callable[..., Value]] | None = None
    approximation: Callable[..., Value] | None = None  # see `elementary.approximate`
    # For `careful`: (p, x) -> its value where that leaves the type's range, as an `Unbounded`.
    tail: Callable[..., Any] | None = None
    is_linear_at_zero: bool = False  # whether a tiny x gives x, and so underflows with it
    is_level_at_zero: bool = False  # whether a tiny x gives what 0 does, which is not 0
    # (*args, payload if any) -> this function in terms of others, for a library that lacks it.
    plain: Callable[..., Value] | None = None

    def graph(self, *args: Any, **keywords: Any) -> Any:
        try:
            self._signature().bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"in an activation, {self.name} cannot take these: {error}") from None
        return self.call(*args, **keywords) if self.call else apply(self.name, *args)

    def _signature(self) -> Signature:
        if self.call:
            return signature(self.call)
        # Only a comparison has no slope.
        names = list(signature(self.slope).parameters)[1:] if self.slope else ["a", "b"]
        return Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])


RECORDS: dict[str, Record] = {}  # by name
NUMPY: dict[str, Record] = {}  # by each of its names in NumPy and scipy.special
TORCH: dict[str, Record] = {}


def record(name: str, **facts: Any) -> None:
    entry = Record(name, **facts)
    tables = (RECORDS, name), (NUMPY, f"{entry.numpy} {entry.scipy}"), (TORCH, entry.torch)
    for table, names in tables:
        assert table.keys().isdisjoint(names.split()), names
        table.update(dict.fromkeys(names.split(), entry))


def elementary(**facts: Any) -> Callable[[F], F]:
    """Decorates a function's lowering."""
    return _recording("lowering", facts)


def composite(**facts: Any) -> Callable[[F], F]:
    """Decorates a formula in other functions, whose slopes and ranges give its own."""
    return _recording("call", facts)


def _recording(role: str, facts: dict[str, Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        record(function.__name__.strip("_"), **{role: function}, **facts)
        return function

    return register


def flat(y: Value, x: Value) -> int:
    """The slope of a step function."""
    return 0


def arguments(args: tuple[Value, ...], payload: Any) -> tuple[Any, ...]:
    """The arguments that a lowering takes after the precision."""
    return args if payload is None else (*args, payload)
