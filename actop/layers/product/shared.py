"""A product of host arrays, shared among devices: cut into tiles, and a long sum into terms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from actop.arrays.library import COMPLEX, Array, is_number
from actop.codegen.storage import ITEMSIZE
from actop.launch.job import ceil_div
from actop.layers.algebra import NUMPY_ALGEBRA
from actop.layers.devices import entries, hosts, sharing
from actop.layers.devices.work import (
    Box,
    Ending,
    HostOperand,
    Tile,
    Work,
    broadcast_box,
    cut,
    room,
    with_rank,
)
from actop.layers.libraries import load
from actop.layers.product.checks import Product, check
from actop.layers.product.compute import forward, multiply

_EDGE = 8  # blocks are multiples of this, as tensor cores like, and no smaller


class _Sharer:
    """A block has an extent for each axis of the result, and last for the sum."""

    def __init__(self, product: Product, out: Array) -> None:
        self._title, self._dtype = product.title, product.dtype
        # The rows or columns that a vector operand lacks get an axis of length 1.
        lacking = (-2,) * (product.a.ndim == 1) + (-1,) * (product.b.ndim == 1)

        def beside_result(value: Any) -> Any:
            if is_number(value):
                return value
            return np.expand_dims(with_rank(value, len(product.shape)), lacking)

        out = beside_result(out)
        self._a, self._b = (hosts.apart(with_rank(m, out.ndim), out) for m in product.matrices())
        inputs = [
            hosts.apart(beside_result(v), out, may_be_it=True) for v in product.epilogue.inputs
        ]
        summed_in = NUMPY_ALGEBRA.multiplied_in(product.dtype, out)
        self._ending = Ending(summed_in, product.epilogue._replace(inputs=tuple(inputs)), out)
        self._whole = (*out.shape, self._a.shape[-1])

    def cost(self) -> tuple[float, float, int]:
        """(operations, bytes to move, the size of a real number)"""
        parts, size = 1 + (self._dtype in COMPLEX), ITEMSIZE[self._ending.dtype]
        moved = (self._a.size + self._b.size + self._ending.out.size) * ITEMSIZE[self._dtype]
        return 2 * parts**2 * math.prod(self._whole), moved, size // parts

    def _rooms(self, block: Sequence[int]) -> list[int]:
        """For a piece of each operand. The CPU widens halves, so these are as wide as the sums."""
        (*batch, m, n, k), size = block, ITEMSIZE[self._ending.dtype]
        return [
            room(self._a.shape, (*batch, m, k), size),
            room(self._b.shape, (*batch, k, n), size),
        ]

    def _bytes(self, block: Sequence[int]) -> int:
        return sum(self._rooms(block)) + sum(self._ending.rooms(block[:-1]))

    def _counts(self, block: Sequence[int]) -> list[int]:
        return list(map(ceil_div, self._whole, block))

    def _halved(self, block: tuple[int, ...], axes: int) -> tuple[int, ...] | None:
        """Along whichever of the first `axes` saves the most memory."""
        choices = []
        for axis, extent in enumerate(block[:axes]):
            edge = 1 if axis < len(block) - 3 else _EDGE
            if extent > edge:
                choices.append(
                    (*block[:axis], ceil_div(extent, 2 * edge) * edge, *block[axis + 1 :])
                )
        return min(choices, key=self._bytes, default=None)

    def _block(self, found: Sequence[entries.Entry]) -> tuple[int, ...]:
        tiles, wanted = entries.TILES * len(found), entries.tile_bytes(found)
        block, rank = self._whole, len(self._whole)
        while (
            math.prod(self._counts(block)[:-1]) < tiles and self._bytes(block) > entries.LEAST_BYTES
        ):
            if (smaller := self._halved(block, rank - 1)) is None:
                break
            block = smaller
        while self._bytes(block) > wanted:
            if (smaller := self._halved(block, rank)) is None:
                break
            block = smaller
        entries.check_room(self._title, self._bytes(block), found)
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
            lambda _, a, b: multiply(NUMPY_ALGEBRA, a, b, self._ending.dtype),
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
                of_a, of_b = (broadcast_box(x.shape[:-2], (*batch,)) for x in (self._a, self._b))
                yield Tile((*batch, m, n), [((*of_a, m, k), (*of_b, k, n)) for k in sums])


def _on_gpu(_: Box, a: Array, b: Array, sums: Array, *, beta: float) -> None:
    load("cublas").gemm(a, b, sums, beta=beta)


call = partial(sharing.call, check, forward, _Sharer)
