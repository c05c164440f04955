"""A convolution of host arrays, shared among devices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from actop.arrays.library import CPU, Array, is_number
from actop.codegen.storage import ITEMSIZE
from actop.kernels.convolution.steps import MOST_SCRATCH
from actop.layers.algebra import NUMPY_ALGEBRA
from actop.layers.convolution import compute, spectral
from actop.layers.convolution.checks import Convolution, batched, check, order_of
from actop.layers.convolution.direct import Direct
from actop.layers.convolution.options import Options
from actop.layers.convolution.spectral import Spectral
from actop.layers.convolution.tiles import Block, Cutter
from actop.layers.devices import entries, hosts, sharing
from actop.layers.devices.work import Box, Ending, HostOperand, Tile, Work, room, with_rank
from actop.layers.libraries import algebra_of

_LEAST_FLOPS = 2**26  # that a tile is cut to, for every entry to have some
_SAME, _TO_LAST, _FROM_LAST = (0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2)


def call(options: Options, *arguments: Any) -> Any:
    return sharing.call(partial(check, options), compute.forward, _Sharer, *arguments)


class _Sharer:
    """The scheduler copies pieces in C order, so it gets channels-last images as NHWC."""

    def __init__(self, convolution: Convolution, out: Array) -> None:
        out, epilogue, self._dtype = batched(out), convolution.aligned, convolution.dtype
        self._x, self._weight = (hosts.apart(batched(each), out) for each in convolution.arrays[:2])
        self._is_spectral = convolution.options.method == "fft"
        is_last = order_of(NUMPY_ALGEBRA, self._x)
        self._to, self._back = (_TO_LAST, _FROM_LAST) if is_last else (_SAME, _SAME)
        inputs = [
            v
            if is_number(v)
            else hosts.apart(with_rank(v, 4), out, may_be_it=True).transpose(self._to)
            for v in epilogue.inputs
        ]
        summed_in = NUMPY_ALGEBRA.multiplied_in(self._dtype, out)
        self._ending = Ending(
            summed_in, epilogue._replace(inputs=tuple(inputs)), out.transpose(self._to)
        )
        self._cutter = Cutter(len(out), self._weight.shape, convolution.geometry)

    def _flops(self, block: Block) -> int:
        return 2 * math.prod(block) * math.prod(self._weight.shape[2:])

    def cost(self) -> tuple[float, float, int]:
        """(operations, bytes to move, the size of a sum)"""
        moved = (self._x.size + self._weight.size + self._ending.out.size) * ITEMSIZE[self._dtype]
        return self._flops(self._cutter.whole), moved, ITEMSIZE[self._ending.dtype]

    def _turned(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([axes[axis] for axis in self._to])

    def _rooms(self, block: Block) -> list[int]:
        """For a piece of the weight and one of the image, as wide as the sums."""
        size, weight = ITEMSIZE[self._ending.dtype], self._weight.shape
        images = block.images, block.groups * block.inputs, *self._cutter.spans(block)
        return [
            room(weight, (block.groups * block.outputs, block.inputs, *weight[2:]), size),
            room(self._x.shape, images, size),
        ]

    def _bytes(self, block: Block) -> int:
        """With the scratch that a term cannot do without: spectra, or packed filters."""
        rooms, ending = self._rooms(block), self._ending
        scratch = (
            spectral.scratch_bytes(self._cutter, ending.dtype, block) if self._is_spectral else 0
        )
        return sum(rooms) + sum(ending.rooms(self._turned(block.result))) + scratch + rooms[0]

    def _block(self, found: Sequence[entries.Entry]) -> Block:
        cutter, size, wanted = self._cutter, self._bytes, entries.tile_bytes(found)

        def has_enough_tiles(block: Block) -> bool:
            is_long = len(found) > 1 and self._flops(block) > _LEAST_FLOPS
            is_large = (
                is_long
                or sum(self._rooms(block)) + math.prod(block.result) * 4 > entries.LEAST_BYTES
            )
            return not is_large or cutter.tile_count(block) >= entries.TILES * len(found)

        block = cutter.shrunk(cutter.whole, size, has_enough_tiles, cuts_sums=False)
        block = cutter.shrunk(block, size, lambda block: size(block) <= wanted)
        entries.check_room("conv2d", size(block), found)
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
        shape = self._turned(block.result)
        held = sum(rooms) + sum(self._ending.rooms(shape))
        spare = (min(entry.memory for entry in found) - self._bytes(block)) // 4
        scratch = self._bytes(block) - held + min(spare, MOST_SCRATCH) * (found[-1].device != CPU)
        tiles = (
            Tile(self._turned(box), [(of_weight, self._turned(of_x)) for of_weight, of_x in terms])
            for box, terms in self._cutter.tiles(block)
        )
        add = partial(self._add, scratch - rooms[0])
        return Work(
            operands,
            self._dtype,
            tiles,
            shape,
            partial(self._term, add),
            add,
            self._ending,
            scratch,
        )

    def _term(self, add: Any, tile: Box, weight: Array, x: Array) -> Array:
        sums = NUMPY_ALGEBRA.empty(tuple(map(len, tile)), self._ending.dtype, None)
        add(tile, weight, x, sums, beta=0)
        return sums

    def _add(
        self, scratch: int, tile: Box, weight: Array, x: Array, sums: Array, *, beta: float
    ) -> None:
        geometry = self._cutter.geometry(tuple([tile[axis] for axis in self._back]))
        x, sums, algebra = x.transpose(self._back), sums.transpose(self._back), algebra_of([x])
        kind = Spectral if self._is_spectral else Direct
        kind(algebra, self._dtype, scratch).convolve(x, weight, geometry, sums, adds=bool(beta))
