"""Whether arrays share memory, from their addresses alone, on any device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from actop.arrays.library import View
from actop.launch.layout import Layout

_MOST_WORK = 10_000  # the exact answer can take exponential time; past this, assume the worst


def _span(view: View) -> tuple[int, int]:
    reaches = [(n - 1) * s for n, s in zip(view.layout.shape, view.layout.strides, strict=True)]
    low = view.address + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + view.layout.itemsize


def _phantom(view: View) -> Any:
    """A NumPy array at the view's addresses. It is never read."""
    interface = {
        "version": 3,
        "typestr": f"|V{view.layout.itemsize}",
        "data": (view.address, True),
        "shape": view.layout.shape,
        "strides": view.layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps(a: View, b: View) -> bool:
    if not (a.layout.size and b.layout.size):
        return False
    (a_low, a_high), (b_low, b_high) = _span(a), _span(b)
    if a_high <= b_low or b_high <= a_low:
        return False
    try:
        return bool(np.shares_memory(_phantom(a), _phantom(b), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_at_risk(read: View, written: Sequence[View], *, is_read_once: bool) -> bool:
    """Whether a write could change an input before its last read. In place, it need not."""
    return read.device is not None and any(
        overlaps(read, target) and not (is_read_once and _coincide(read, target))
        for target in written
    )


def _coincide(a: View, b: View) -> bool:
    """Whether each element of one lies exactly on the same element of the other."""
    rank = max(len(a.layout.shape), len(b.layout.shape))
    return (
        a.address == b.address
        and (a.layout.itemsize, a.layout.size) == (b.layout.itemsize, b.layout.size)
        and a.layout.strides_over(rank) == b.layout.strides_over(rank)
    )


def overlaps_itself(layout: Layout) -> bool:
    reach = layout.itemsize
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1 and stride < reach:
            return layout.size > 0
        reach += stride * (extent - 1)
    return False
