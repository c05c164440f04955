"""`method="fft"`: for each frequency, a convolution is a matrix product over the channels."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from actop.arrays.library import CPU, Array
from actop.codegen.storage import ITEMSIZE
from actop.kernels.convolution.geometry import Geometry, Slide
from actop.layers.convolution.convolver import OwnConvolver
from actop.layers.convolution.tiles import Block, Cutter
from actop.layers.devices.work import Tile, piece_of
from actop.layers.epilogue import identity

_CPU_SCRATCH, _GPU_SCRATCH = 2**27, 2**30  # bytes
_COPIES = 4  # of a plane at once: its padded self, its spectrum, that transposed, the FFT's work


@lru_cache
def quick_length(least: int) -> int:
    """The first even one without a prime factor above 5."""
    odd = [3**a * 5**b for a in range(8) for b in range(5)]
    return min(part << max(((least - 1) // part).bit_length(), 1) for part in odd)


def scratch_bytes(cutter: Cutter, dtype: str, block: Block) -> int:
    rows, columns = map(quick_length, cutter.spans(block))
    planes = block.images * (block.inputs + block.outputs) + block.inputs * block.outputs
    return _COPIES * block.groups * planes * rows * (columns + 2) * ITEMSIZE[dtype]


@dataclass
class Spectral(OwnConvolver):
    scratch: int | None = None  # the most bytes, unless a single filter needs more

    def convolve(
        self, x: Array, weight: Array, geometry: Geometry, out: Array, *, adds: bool = False
    ) -> None:
        most = self.scratch or (_CPU_SCRATCH if self.algebra.device(x) == CPU else _GPU_SCRATCH)
        cutter = Cutter(len(x), weight.shape, geometry)
        size = partial(scratch_bytes, cutter, self.summed_in)
        # A tile smaller than its filter would be nearly all halo.
        least = size(Block(1, 1, 1, _reach(geometry.rows), _reach(geometry.columns), 1))
        block = cutter.shrunk(cutter.whole, size, lambda block: size(block) <= max(most, least))
        transforms = _Transforms(self, x, weight, tuple(map(quick_length, cutter.spans(block))))
        with self.algebra.beside(x):
            for tile in cutter.tiles(block):
                sums = transforms.sums(tile, cutter.geometry(tile.box))
                identity(sums, out=piece_of(out, tile.box), accumulate=adds)

    def correlate(self, x: Array, dz: Array, geometry: Geometry, out: Array) -> None:
        """It is the convolution with `dz` as its filters, and the batch as their channels."""
        rows, columns = (
            Slide(each.size, each.outputs, each.taps, each.dilation, each.stride, each.before)
            for each in geometry.slides
        )
        images = x.reshape(len(x), geometry.groups, -1, *x.shape[2:]).swapaxes(0, 2)
        with self.algebra.beside(x):
            images = images.reshape(len(images), -1, *x.shape[2:])  # with groups, a copy
        swapped = Geometry(rows, columns, geometry.groups)
        self.convolve(images, dz.swapaxes(0, 1), swapped, out.swapaxes(0, 1))


def _reach(slide: Slide) -> int:
    """How many outputs a filter's length covers."""
    return min((slide.taps - 1) * slide.dilation // slide.stride + 1, slide.outputs)


class _Transforms:
    """All of one length. A spectrum is a batch of matrices, by group and frequency."""

    def __init__(self, owner: Spectral, x: Array, weight: Array, lengths: tuple[int, ...]) -> None:
        self._algebra, self._x, self._weight, self._lengths = owner.algebra, x, weight, lengths
        self._real, self._fft = owner.summed_in, owner.algebra.module.fft
        self._complex = f"complex{16 * ITEMSIZE[self._real]}"
        self._filters: tuple[object, Array] = None, None  # the last piece, and its spectrum

    def sums(self, tile: Tile, geometry: Geometry) -> Array:
        total = None
        for of_weight, of_x in tile.terms:
            if self._filters[0] != of_weight:
                self._filters = None, None
                self._filters = (
                    of_weight,
                    self._of_filters(piece_of(self._weight, of_weight), geometry),
                )
            images, filters = self._of_images(piece_of(self._x, of_x), geometry), self._filters[1]
            term = (
                images * filters
                if images.shape[-1] == 1
                else self._algebra.multiply(images, filters)
            )
            total = term if total is None else total.__iadd__(term)
        del images, term
        total = self._moved(total, (2, 0, 3, 1))
        total = total.reshape(len(total), -1, self._lengths[0], self._lengths[1] // 2 + 1)
        # Without the conjugate, taps are in reverse, and a result lies at the last one.
        starts = [(s.taps - 1) * s.dilation * geometry.is_transposed for s in geometry.slides]
        rows, columns = (
            _run(at, s.outputs, s.stride) for at, s in zip(starts, geometry.slides, strict=True)
        )
        return self._fft.irfft2(total, self._lengths)[..., rows, columns]

    def _of_images(self, x: Array, geometry: Geometry) -> Array:
        """Neither the halo nor the padding wraps round, as the transform is as long as both."""
        pairs = zip(geometry.slides, self._lengths, strict=True)
        bounds = [
            (max(s.before, 0), min(s.before + s.size, length), s.before) for s, length in pairs
        ]
        target = [slice(begin, max(end, begin)) for begin, end, _ in bounds]
        source = [slice(begin - before, max(end, begin) - before) for begin, end, before in bounds]
        spectrum = self._spectrum(x[..., source[0], source[1]], *target)
        return self._moved(
            spectrum.reshape(len(x), geometry.groups, -1, spectrum.shape[-1]), (1, 3, 0, 2)
        )

    def _of_filters(self, weight: Array, geometry: Geometry) -> Array:
        spectrum = self._spectrum(weight, *(_run(0, s.taps, s.dilation) for s in geometry.slides))
        spectrum *= math.prod(self._lengths)  # which both spectra together were divided by
        spectrum = spectrum.reshape(geometry.groups, -1, *spectrum.shape[1:])
        if geometry.is_transposed:
            return self._moved(spectrum, (0, 3, 1, 2))
        return self._moved(spectrum.conj(), (0, 3, 2, 1))

    def _spectrum(self, planes: Array, rows: slice, columns: slice) -> Array:
        """Of planes that lie at this place among zeros, with the frequencies along one axis."""
        padded = self._algebra.empty((*planes.shape[:2], *self._lengths), self._real, self._x)
        if math.prod(planes.shape[2:]) < math.prod(self._lengths):
            padded[...] = 0
        identity(planes, out=padded[..., rows, columns])
        # Scaled, because NumPy makes an unscaled transform in float64.
        return self._fft.rfft2(padded, norm="ortho").reshape(*planes.shape[:2], -1)

    def _moved(self, array: Array, axes: tuple[int, ...]) -> Array:
        """A C-ordered copy with its axes in this order."""
        view = self._algebra.module.moveaxis(array, axes, (0, 1, 2, 3))
        copy = self._algebra.empty(tuple(view.shape), self._complex, self._x)
        copy[...] = view
        return copy


def _run(start: int, count: int, step: int) -> slice:
    return slice(start, start + (count - 1) * step + 1, step)
