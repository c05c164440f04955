"""A product of host arrays, shared among devices: cut into tiles, and along K if need be."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

from actop.arrays.library import COMPLEX, Array, Shape
from actop.arrays.op import Op
from actop.codegen.storage import ITEMSIZE
from actop.interop.route import run
from actop.launch.job import ceil_div
from actop.ops.devices import entries, work
from actop.ops.devices.work import Box, Ending, HostOperand, Tile, Work, cut, room, shrunk

_EDGE = 8  # blocks are multiples of this, as tensor cores like, and no smaller


class ProductSharer:
    """Cuts a product into blocks, which have an extent for each axis of the result and for K.

    A GPU multiplies in `dtype`, and a CPU entry runs the operation `term`.
    """

    def __init__(self, a: Array, b: Array, dtype: str, ending: Ending, term: Op) -> None:
        self._a, self._b, self._dtype, self._ending, self._term = a, b, dtype, ending, term
        self._whole = (*ending.out.shape, a.shape[-1])

    def cost(self) -> tuple[float, float, int]:
        parts, size = 1 + (self._dtype in COMPLEX), ITEMSIZE[self._ending.dtype]
        moved = (self._a.size + self._b.size + self._ending.out.size) * ITEMSIZE[self._dtype]
        return 2 * parts**2 * math.prod(self._whole), moved, size // parts

    def _rooms(self, block: Sequence[int]) -> list[int]:
        """The bytes for a piece of each operand, as wide as the sums since a CPU widens halves."""
        (*batch, m, n, k), size = block, ITEMSIZE[self._ending.dtype]
        return [
            room(self._a.shape, (*batch, m, k), size),
            room(self._b.shape, (*batch, k, n), size),
        ]

    def _bytes(self, block: Sequence[int]) -> int:
        return sum(self._rooms(block)) + sum(self._ending.rooms(block[:-1]))

    def _counts(self, block: Sequence[int]) -> list[int]:
        return list(map(ceil_div, self._whole, block))

    def _block(self, found: Sequence[entries.Entry]) -> Shape:
        size, wanted = self._bytes, entries.tile_bytes(found)

        def has_enough_tiles(block: Shape) -> bool:
            is_small = size(block) <= entries.LEAST_BYTES
            return is_small or math.prod(self._counts(block)[:-1]) >= entries.TILES * len(found)

        block = shrunk(self._whole, partial(_halves, cuts_sums=False), size, has_enough_tiles)
        block = shrunk(block, _halves, size, lambda block: size(block) <= wanted)
        entries.check_room(self._ending.epilogue.title, self._bytes(block), found)
        return block

    def work(self, found: Sequence[entries.Entry]) -> Work:
        """The pieces of the smaller operand stay on a GPU, or as wide a band of them as fits."""
        memory = min(entry.memory for entry in found)
        block = self._block(found)
        (*batch, down, across, terms), rooms = self._counts(block), self._rooms(block)
        keeps_b = across * rooms[1] <= down * rooms[0]
        inner, outer = (across, down) if keeps_b else (down, across)
        band = min(max(memory // 2 // (terms * rooms[keeps_b]), 1), inner)
        # The other operand's pieces serve only for one run along the band.
        kept = [terms * (band > 1), band * terms]
        is_shared = math.prod(batch) > 1 and math.prod((self._a, self._b)[keeps_b].shape[:-2]) == 1
        kept[1] *= outer > 1 or is_shared
        operands = list(
            map(HostOperand, (self._a, self._b), rooms, kept if keeps_b else kept[::-1])
        )
        return Work(
            operands,
            self._dtype,
            self._tiles(block, band, keeps_b=keeps_b),
            block[:-1],
            lambda _, a, b: run(self._term, (a, b)),
            _on_gpu,
            self._ending,
        )

    def _tiles(self, block: Sequence[int], band: int, *, keeps_b: bool) -> Iterator[Tile]:
        *batches, rows, columns, sums = map(cut, self._whole, block)
        outer, inner = (rows, columns) if keeps_b else (columns, rows)
        for first in range(0, len(inner), band):
            for *batch, far, near in itertools.product(
                *batches, outer, inner[first : first + band]
            ):
                m, n = (far, near) if keeps_b else (near, far)
                of_a, of_b = (
                    work.broadcast_box(x.shape[:-2], (*batch,)) for x in (self._a, self._b)
                )
                yield Tile((*batch, m, n), [((*of_a, m, k), (*of_b, k, n)) for k in sums])


def _halves(block: Shape, *, cuts_sums: bool = True) -> list[Shape]:
    edges = [1] * (len(block) - 3) + [_EDGE] * (2 + cuts_sums)
    return [
        (*block[:axis], ceil_div(extent, 2 * edge) * edge, *block[axis + 1 :])
        for axis, (extent, edge) in enumerate(zip(block, edges, strict=False))
        if extent > edge
    ]


def _on_gpu(_: Box, a: Array, b: Array, sums: Array, *, beta: float) -> None:
    from actop.ops.product.cublas import gemm  # which `entries.find` has loaded

    gemm(a, b, sums, beta)
