"""Plans that go on serving a call while one of its axes grows, as a cache of keys does."""

import copy
from collections.abc import Callable

import numpy as np

from actop.arrays.draft import Draft
from actop.launch.job import to_bytes
from actop.launch.layout import Layout
from actop.launch.plan import Step
from actop.launch.planner import Planner


def add_growing(draft: Draft, axes: bytes, add_steps: Callable[[Draft], bool]) -> bool:
    """Adds a call's steps, and tells whether they serve other extents of the growing axis.

    `axes` is the operation's `with_growing`. If `add_steps` returns True, it promises the same
    kernels and scratch between one power of two and the next, and jobs that are linear in the
    extent. So planning a neighbouring extent too gives the slope of each word.
    """
    planner, pairs = draft.planner, list(zip(draft.inputs, axes, strict=True))
    is_first = not planner.steps  # otherwise an input has been copied, at its present size
    if not (add_steps(draft) and is_first):
        return False
    extent = next(buffer.layout.shape[-axis] for buffer, axis in pairs if axis)
    other, twin = max(extent ^ 1, 1), copy.copy(draft)
    twin.planner = Planner(planner.backend, planner.operands)
    twin.inputs = [b._replace(layout=_grown(b.layout, axis, extent, other)) for b, axis in pairs]
    add_steps(twin)
    for index, (step, grown) in enumerate(zip(planner.steps, twin.planner.steps, strict=True)):
        assert isinstance(step, Step)
        assert isinstance(grown, Step)
        changes = np.frombuffer(grown.job, np.int64) - np.frombuffer(step.job, np.int64)
        growth = to_bytes([extent, *(changes * (other - extent)).tolist()])
        planner.steps[index] = step._replace(growth=growth)
    return True


def _grown(layout: Layout, axis: int, extent: int, other: int) -> Layout:
    """The layout with the same coarse fingerprint, whose growing axis has the `other` extent."""
    dtype, shape, strides = layout
    if not 0 < axis <= len(shape) or shape[-axis] != extent:
        return layout
    span = sum(abs(stride) * (n - 1) for n, stride in zip(shape, strides, strict=True))
    if span < layout.size * layout.itemsize:  # it has no gaps, so the outer strides grow too
        step = strides[-axis]
        strides = tuple(s // extent * other if s > step > 0 == s % extent else s for s in strides)
    return Layout(dtype, (*shape[:-axis], other, *shape[len(shape) - axis + 1 :]), strides)
