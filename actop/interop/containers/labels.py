"""What pandas and xarray share: where labels may be joined before a formula runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actop.ops.formula.base import FormulaOp, Pairing
from actop.ops.formula.shaped import Shaped


def is_index(op: FormulaOp, place: int) -> bool:
    """Whether an input holds the integers of a gather."""
    return isinstance(op, Shaped) and place - op.dys in op.source.indices


def method_of(op: FormulaOp) -> str | None:
    return op.method.name if isinstance(op, Shaped) else None


def check_join(op: FormulaOp, pairing: Pairing, at: tuple[int, int], own: Any, joined: Any) -> None:
    """Raises if the joined labels, on this (place, axis), would change what the formula means."""
    place, axis = at
    if own.equals(joined):
        return
    if at in pairing.indexed:
        cause = "the formula takes elements of that axis by position"
    elif is_index(op, place) and not joined.isin(own).all():
        cause = "an index cannot be missing"
    elif pairing.inputs[place][axis] in pairing.reduced_early and not (
        len(own) == len(joined) and own.isin(joined).all()
    ):
        cause = "the formula reduces along that axis before they meet"
    else:
        return
    raise mismatch(op, place, axis, cause)


def mismatch(op: FormulaOp, place: int, axis: int, cause: str) -> ValueError:
    return ValueError(
        f"{op.title}: axis {axis} of {op.names[place]} meets other labels than its own, and "
        f"{cause}: align the inputs first, or pass plain arrays"
    )


def sliced(
    op: FormulaOp, pairing: Pairing, inputs: Sequence[Any]
) -> Iterator[tuple[int, int, Any, Any]]:
    """(place, axis, number, positions) for each axis of the views that slice an input."""
    for view, numbers in pairing.slices:
        name = f"{op.title}: {op.names[view.place]}"
        spans, starts = view.select(np.shape(inputs[view.place]), name)
        for (extent, axis, step, _), number in zip(spans, numbers, strict=True):
            if axis is not None and number not in (None, pairing.inputs[view.place][axis]):
                yield view.place, axis, number, starts[axis] + step * np.arange(extent)


def of_outputs(pairing: Pairing, place: int) -> bool:
    """Whether an input gives the formula's outputs an axis, and so has a say in their name."""
    own = [pairing.inputs[place], *(axes for view, axes in pairing.slices if view.place == place)]
    shown = {number for axes in (*pairing.outputs, *pairing.kept) for number in axes} - {None}
    return any(shown.intersection(axes) for axes in own)
