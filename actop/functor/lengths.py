"""`len(p)` in a formula. A formula that asks is traced once for each answer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from actop.functor.expression import Value
from actop.functor.views import ONLY_INPUTS, UNKNOWN, View, split

LONGEST = 64


class Question(BaseException):
    """Ends a trace that needs the length of a view. A formula's `except Exception` lets it by."""

    def __init__(self, view: View) -> None:
        self.view = view


@dataclass
class Inquiry:
    """What one run of a formula is told of its inputs."""

    places: Mapping[Value, int]  # of the nodes that stand for the inputs
    answers: Mapping[View, int]
    has_indexed: bool = False


_current: ContextVar[Inquiry] = ContextVar("inquiry")


@contextmanager
def answering(places: Mapping[Value, int], answers: Mapping[View, int]) -> Iterator[Inquiry]:
    token = _current.set(inquiry := Inquiry(places, answers))
    try:
        yield inquiry
    finally:
        _current.reset(token)


def view_in_trace(value: Value) -> View:
    """The view of an input that a node of the running formula is. Any other node is refused."""
    (base, chain), inquiry = split(value), _current.get(None)
    if inquiry is None or base not in inquiry.places:
        raise TypeError(ONLY_INPUTS)
    inquiry.has_indexed = True
    return View(inquiry.places[base], chain)


def length_in_trace(value: Value) -> int:
    view, answers = view_in_trace(value), _current.get().answers
    if view not in answers:
        raise Question(view)
    return answers[view]


def measured(name: str, view: View, shape: Sequence[int]) -> int:
    """The answer for an input of this name and shape."""
    extents = view.select(shape, name).shape
    if not extents:
        raise TypeError(f"{name} has shape {tuple(shape)}, too few axes to unpack or give to len()")
    if extents[0] == UNKNOWN or extents[0] != extents[0]:  # Dask's unknown extent is NaN
        raise ValueError(f"{name} is unpacked or given to len(), so its length must be known")
    if extents[0] > LONGEST:
        raise ValueError(
            f"{name} is unpacked or given to len(), so its length may be at most {LONGEST}, "
            f"not {extents[0]}"
        )
    return int(extents[0])
