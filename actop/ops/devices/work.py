"""What a layer hands to the scheduler: sums over pieces of host arrays, and an epilogue."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from actop.arrays.library import COMPLEX, Array, is_number
from actop.codegen.storage import ITEMSIZE
from actop.interop.route import run
from actop.ops.epilogue import Epilogue

B = TypeVar("B")
Box: TypeAlias = tuple[range, ...]
"""A part of an array, with a range for each axis."""

SLOTS = 2  # tiles that a GPU has under way, if its memory allows: one is summed, one comes back
_ALIGNMENT = 256  # bytes


def cut(extent: int, step: int) -> list[range]:
    return [range(start, min(start + step, extent)) for start in range(0, extent, step)]


def shrunk(
    block: B, halves: Callable[[B], list[B]], size: Callable[[B], int], fits: Callable[[B], bool]
) -> B:
    """Halves a block along whichever axis saves the most, until it fits or has no `halves`."""
    while not fits(block) and (choices := halves(block)):
        block = min(choices, key=size)
    return block


def piece_of(array: Array, box: Box) -> Array:
    return array[tuple([slice(each.start, each.stop) for each in box])]


def broadcast_box(shape: Sequence[int], box: Box) -> Box:
    """The part of an array of this shape that broadcasts to `box`."""
    return tuple([range(1) if n == 1 else each for n, each in zip(shape, box, strict=True)])


def room(shape: Sequence[int], block: Sequence[int], itemsize: int) -> int:
    """The bytes for a piece of an array, which is no larger than `block`."""
    return -(-math.prod(map(min, shape, block)) * itemsize // _ALIGNMENT) * _ALIGNMENT


class HostOperand(NamedTuple):
    array: Array
    room: int  # bytes for its largest piece
    kept: int  # how many pieces are worth keeping on a GPU, for later tiles


class Tile(NamedTuple):
    box: Box  # of the result
    terms: Sequence[tuple[Box, ...]]  # each has a piece of each operand


class Ending(NamedTuple):
    """What becomes of a tile's finished sums."""

    dtype: str  # of the sums
    epilogue: Epilogue
    further: Sequence[Any]  # the epilogue's inputs after the sums, with the result's rank
    out: Array

    def rooms(self, block: Sequence[int]) -> list[int]:
        """The bytes for a tile's sums, its result, and its part of each further input."""
        size, shape = ITEMSIZE[self.dtype], self.out.shape
        inputs = [
            0 if is_number(value) else room(value.shape, block, value.itemsize)
            for value in self.further
        ]
        return [room(shape, block, size), room(shape, block, max(size, self.out.itemsize)), *inputs]

    def inputs(self, box: Box) -> list[Any]:
        return [
            value if is_number(value) else piece_of(value, broadcast_box(value.shape, box))
            for value in self.further
        ]

    def apply(self, z: Array, inputs: Sequence[Any], y: Array) -> None:
        if self.dtype in COMPLEX:
            self.epilogue.apply_complex(z, y, *inputs)
        else:
            run(self.epilogue.bound, (z, *inputs), y)


class Work(NamedTuple):
    operands: Sequence[HostOperand]
    dtype: str  # that they are multiplied in on a GPU
    tiles: Iterator[Tile]
    block: tuple[int, ...]  # the shape of the largest tile
    on_cpu: Callable[..., Array]  # a term: (the tile, *pieces)
    on_gpu: Callable[..., None]  # adds a term: (the tile, *pieces, sums, beta=0 or 1)
    ending: Ending
    scratch: int = 0  # the most bytes that `on_gpu` allocates

    @property
    def tile_bytes(self) -> int:
        return sum(operand.room for operand in self.operands) + sum(self.ending.rooms(self.block))


class Slot(Protocol):
    """Holds the sums of one tile."""

    def add(self, tile: Box, term: tuple[Box, ...], *, is_first: bool) -> None:
        """Adds a term to the tile's sums, or only starts to."""
        ...

    def wait(self) -> None:
        """Waits for the terms that have been started."""
        ...

    def finish(self, tile: Box) -> None:
        """Applies the epilogue, and writes the tile to the result."""
        ...
