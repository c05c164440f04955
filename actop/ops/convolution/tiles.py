"""Cuts a convolution's result into tiles, each with its halo, and its sum into terms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actop.kernels.convolution.geometry import Geometry
from actop.launch.job import ceil_div
from actop.ops.devices.work import Box, Tile, cut


class Block(NamedTuple):
    """The extents of a tile and a term. With several groups, it has all of each."""

    groups: int
    outputs: int  # channels in a group
    images: int
    rows: int
    columns: int
    inputs: int  # channels in a group

    @property
    def result(self) -> tuple[int, ...]:
        return self.images, self.groups * self.outputs, self.rows, self.columns

    def halves(self, *, cuts_sums: bool = True) -> "list[Block]":
        fixed = ("outputs", "inputs") if self.groups > 1 else () if cuts_sums else ("inputs",)
        extents = ((name, n) for name, n in self._asdict().items() if n > 1 and name not in fixed)
        return [self._replace(**{name: ceil_div(extent, 2)}) for name, extent in extents]


class Cutter:
    def __init__(self, images: int, weight: Sequence[int], geometry: Geometry) -> None:
        self._geometry, groups = geometry, geometry.groups
        outputs, inputs = (weight[0] // groups, weight[1])[:: -1 if geometry.is_transposed else 1]
        self.whole = Block(
            groups, outputs, images, geometry.rows.outputs, geometry.columns.outputs, inputs
        )

    def counts(self, block: Block) -> Block:
        return Block._make(map(ceil_div, self.whole, block))

    def tile_count(self, block: Block) -> int:
        return math.prod(self.counts(block)[:-1])

    def spans(self, block: Block) -> list[int]:
        """The rows and columns of the padded image that a tile needs."""
        pairs = zip(self._geometry.slides, (block.rows, block.columns), strict=True)
        return [slide._replace(outputs=outputs).span for slide, outputs in pairs]

    def tiles(self, block: Block) -> Iterator[Tile]:
        """A term is a piece of the weight and one of the image. Tiles of one filter adjoin."""
        whole, slides = self.whole, self._geometry.slides
        *parts, sums = map(cut, whole, block)
        taps = [range(slide.taps) for slide in slides]
        for groups, outputs, images, *plane in itertools.product(*parts):
            halo = [slide.part(own)[0] for slide, own in zip(slides, plane, strict=True)]
            channels, terms = _across(groups, outputs, whole.outputs), []
            for inputs in sums:
                read = _across(groups, inputs, whole.inputs)
                filters = (read, outputs) if self._geometry.is_transposed else (channels, inputs)
                terms.append(((*filters, *taps), (images, read, *halo)))
            yield Tile((images, channels, *plane), terms)

    def geometry(self, tile: Box) -> Geometry:
        """The geometry of each of a tile's terms."""
        rows, columns, _, is_transposed = self._geometry
        groups = max(len(tile[1]) // self.whole.outputs, 1)
        return Geometry(rows.part(tile[2])[1], columns.part(tile[3])[1], groups, is_transposed)


def _across(groups: range, channels: range, per_group: int) -> range:
    return range(groups[0] * per_group + channels.start, groups[-1] * per_group + channels.stop)
