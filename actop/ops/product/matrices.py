"""Views of buffers as matrices, or batches of them."""

import math
from collections.abc import Sequence
from itertools import pairwise

from actop.arrays.draft import Draft
from actop.launch.layout import Layout
from actop.launch.planner import Buffer


def transposed(buffer: Buffer) -> Buffer:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in buffer.layout[1:])
    return buffer.viewed(shape, strides)


def with_axis(buffer: Buffer, after: int) -> Buffer:
    """A view with a new axis of length 1, which so many axes follow."""
    (_, shape, strides), at = buffer.layout, len(buffer.layout.shape) - after
    return buffer.viewed((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))


def runs_down(layout: Layout) -> bool:
    """Whether a matrix lies column by column."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    return rows > 1 and (columns == 1 or abs(down) < abs(across))


def leading_dimension(layout: Layout) -> int:
    """Elements from one row, or column if it `runs_down`, to the next; 0 if BLAS cannot read it."""
    if any(stride % layout.itemsize or stride < 0 for stride in layout.strides):
        return 0
    outer, inner = (-1, -2) if runs_down(layout) else (-2, -1)
    length, step = layout.shape[inner], layout.strides[outer] // layout.itemsize
    if length > 1 and layout.strides[inner] != layout.itemsize:
        return 0
    return length if layout.shape[outer] == 1 else step if step >= length else 0


def for_blas(draft: Draft, buffer: Buffer, dtype: str) -> Buffer:
    """The buffer itself if BLAS can read it as this dtype, or else a copy."""
    if buffer.layout.dtype == dtype and leading_dimension(buffer.layout):
        return buffer
    if runs_down(buffer.layout):
        return transposed(draft.copied(transposed(buffer), dtype))
    return draft.copied(buffer, dtype)


def merged(draft: Draft, buffer: Buffer, batch: Sequence[int], into: int, dtype: str) -> Buffer:
    """Makes these axes of the batch a part of the rows (-2) or the columns (-1).

    They keep their places, with a length of 1. If the strides do not allow that, it copies first.
    """
    _, shape, strides = buffer.layout
    axes = [axis for axis in (*batch, into) if shape[axis] != 1]
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(axes)):
        other, rank = -3 - into, len(shape)  # the matrix's other axis stays inside if it was
        is_inside = (other == -2) == runs_down(buffer.layout)
        nest = [axis for axis in range(rank - 2) if axis not in batch]
        nest += [*batch, into, other] if is_inside else [other, *batch, into]
        order = [rank - [axis % rank for axis in nest].index(own) for own in range(rank)]
        return merged(draft, draft.copied(buffer, dtype, order), batch, into, dtype)
    extents, steps = [1 if axis in batch else n for axis, n in enumerate(shape)], list(strides)
    extents[into], steps[into] = math.prod(shape[axis] for axis in axes), strides[[into, *axes][-1]]
    return buffer.viewed(extents, steps)
