"""A convolution of host arrays, shared among devices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from actop.arrays.library import CPU, Array, is_number
from actop.arrays.numpy_library import NUMPY
from actop.codegen.storage import ITEMSIZE
from actop.kernels.convolution.geometry import Geometry, is_channels_last
from actop.kernels.convolution.steps import MOST_SCRATCH
from actop.ops.convolution import spectral
from actop.ops.convolution.tiles import Block, Cutter
from actop.ops.devices import entries
from actop.ops.devices.work import Box, Ending, HostOperand, Tile, Work, room, shrunk

_LEAST_FLOPS = 2**26  # that a tile is cut to, for every entry to have some
_SAME, _TO_LAST, _FROM_LAST = (0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2)


class ConvolutionSharer:
    """Cuts a convolution into tiles. They are copied in C order, so channels-last ones are NHWC.

    `convolve` has the arguments of `spectral.convolve`. A GPU holds the operands in `dtype`.
    """

    def __init__(
        self,
        x: Array,
        weight: Array,
        dtype: str,
        ending: Ending,
        geometry: Geometry,
        convolve: Callable[..., None],
    ) -> None:
        self._x, self._weight, self._dtype, self._convolve = x, weight, dtype, convolve
        is_last = is_channels_last(NUMPY.layout(x))
        self._to, self._back = (_TO_LAST, _FROM_LAST) if is_last else (_SAME, _SAME)
        inputs = [each if is_number(each) else each.transpose(self._to) for each in ending.further]
        self._ending = ending._replace(further=inputs, out=ending.out.transpose(self._to))
        self._cutter = Cutter(len(x), weight.shape, geometry)

    def _flops(self, block: Block) -> int:
        return 2 * math.prod(block) * math.prod(self._weight.shape[2:])

    def cost(self) -> tuple[float, float, int]:
        moved = (self._x.size + self._weight.size + self._ending.out.size) * ITEMSIZE[self._dtype]
        return self._flops(self._cutter.whole), moved, ITEMSIZE[self._ending.dtype]

    def _reordered(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([axes[axis] for axis in self._to])

    def _rooms(self, block: Block) -> list[int]:
        """The bytes for a piece of the weight and for one of the image, as wide as the sums."""
        size, weight = ITEMSIZE[self._ending.dtype], self._weight.shape
        images = block.images, block.groups * block.inputs, *self._cutter.spans(block)
        return [
            room(weight, (block.groups * block.outputs, block.inputs, *weight[2:]), size),
            room(self._x.shape, images, size),
        ]

    def _bytes(self, block: Block) -> int:
        """A tile's memory, with the least scratch that it needs: spectra, or packed filters."""
        rooms, ending = self._rooms(block), self._ending
        is_spectral = self._convolve is spectral.convolve
        scratch = spectral.scratch_bytes(self._cutter, ending.dtype, block) if is_spectral else 0
        return sum(rooms) + sum(ending.rooms(self._reordered(block.result))) + scratch + rooms[0]

    def _block(self, found: Sequence[entries.Entry]) -> Block:
        cutter, size, wanted = self._cutter, self._bytes, entries.tile_bytes(found)

        def has_enough_tiles(block: Block) -> bool:
            is_long = len(found) > 1 and self._flops(block) > _LEAST_FLOPS
            is_large = sum(self._rooms(block)) + math.prod(block.result) * 4 > entries.LEAST_BYTES
            return not (is_long or is_large) or cutter.tile_count(block) >= entries.TILES * len(
                found
            )

        block = shrunk(cutter.whole, partial(Block.halves, cuts_sums=False), size, has_enough_tiles)
        block = shrunk(block, Block.halves, size, lambda block: size(block) <= wanted)
        entries.check_room(self._ending.epilogue.title, size(block), found)
        return block

    def work(self, found: Sequence[entries.Entry]) -> Work:
        """A GPU keeps the filters that it is at, and the images if other filters will need them."""
        block = self._block(found)
        counts, rooms = self._cutter.counts(block), self._rooms(block)
        images = counts.images * counts.rows * counts.columns * counts.inputs
        operands = [
            HostOperand(self._weight, rooms[0], counts.inputs),
            HostOperand(self._x.transpose(self._to), rooms[1], images * (counts.outputs > 1)),
        ]
        shape = self._reordered(block.result)
        held = sum(rooms) + sum(self._ending.rooms(shape))
        spare = (min(entry.memory for entry in found) - self._bytes(block)) // 4
        scratch = self._bytes(block) - held + min(spare, MOST_SCRATCH) * (found[-1].device != CPU)
        order, add = self._reordered, partial(self._add, scratch - rooms[0])
        tiles = (
            Tile(order(box), [(of_weight, order(of_x)) for of_weight, of_x in terms])
            for box, terms in self._cutter.tiles(block)
        )
        ways = partial(self._term, add), add
        return Work(operands, self._dtype, tiles, shape, *ways, self._ending, scratch)

    def _term(self, add: Any, tile: Box, weight: Array, x: Array) -> Array:
        sums = np.empty(tuple(map(len, tile)), self._ending.dtype)
        add(tile, weight, x, sums, beta=0)
        return sums

    def _add(
        self, scratch: int, tile: Box, weight: Array, x: Array, sums: Array, *, beta: float
    ) -> None:
        geometry = self._cutter.geometry(tuple([tile[axis] for axis in self._back]))
        x, sums, dtype = x.transpose(self._back), sums.transpose(self._back), self._ending.dtype
        self._convolve(geometry, dtype, x, weight, sums, scratch=scratch, adds=bool(beta))
