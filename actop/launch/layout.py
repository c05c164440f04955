"""Where an array's elements lie, and the shortest nest of loops that visits several at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from actop.codegen.storage import ITEMSIZE


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @classmethod
    def dense(cls, dtype: str, shape: tuple[int, ...], like: Sequence[int] = ()) -> "Layout":
        """Makes a dense layout in C order, or with its axes ordered as the strides `like`."""
        order = sorted(range(len(shape)), key=lambda axis: -abs(like[axis]) if like else 0)
        strides, step = [0] * len(shape), ITEMSIZE[dtype]
        for axis in reversed(order):
            strides[axis], step = step, step * max(shape[axis], 1)
        return cls(dtype, shape, tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def has_order_of(self, other: "Layout") -> bool:
        """Whether two layouts put each element at the same address. Axes of length 1 may differ."""
        rank = len(self.shape)
        return self[:2] == other[:2] and self.strides_over(rank) == other.strides_over(rank)

    def strides_over(self, rank: int) -> tuple[int, ...]:
        """Gives the strides when broadcast to this rank: zero along an axis that it lacks."""
        own = (s if n != 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        return (0,) * (rank - len(self.shape)) + tuple(own)


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one per operand


def merged_axes(shape: tuple[int, ...], layouts: Sequence[Layout], first_output: int) -> list[Axis]:
    """Lists the loops over `shape`, outermost first. Dense arrays of one order need only one."""
    strides = zip(*(layout.strides_over(len(shape)) for layout in layouts), strict=True)
    axes = [Axis(*pair) for pair in zip(shape, strides, strict=True) if pair[0] != 1]
    if not axes:
        return [Axis(1, tuple(layout.itemsize for layout in layouts))]
    # Follow the memory order of an operand that moves along every axis, an output if possible.
    candidates = [*range(first_output, len(layouts)), *range(first_output)]
    leader = min(candidates, key=lambda i: sum(axis.strides[i] == 0 for axis in axes))
    axes.sort(key=lambda axis: -(abs(axis.strides[leader]) or math.inf))
    merged = [axes[0]]
    for inner in axes[1:]:
        if merged[-1].strides == tuple(stride * inner.extent for stride in inner.strides):
            merged[-1] = Axis(merged[-1].extent * inner.extent, inner.strides)
        else:
            merged.append(inner)
    return merged
