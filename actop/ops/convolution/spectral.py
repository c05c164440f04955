"""`method="fft"`: for each frequency, a convolution is a matrix product over the channels."""

import math
from functools import lru_cache, partial

from actop.arrays.library import CPU, Array, Library, Result, Shape
from actop.codegen.storage import ITEMSIZE
from actop.interop.route import library_of, run
from actop.kernels.convolution.geometry import Geometry, Slide
from actop.ops.convolution.tiles import Block, Cutter
from actop.ops.devices.work import Tile, piece_of, shrunk
from actop.ops.epilogue import Epilogue
from actop.ops.formula.bound import COPY
from actop.ops.layer import Layer
from actop.ops.product.sums import Matmul

_CPU_SCRATCH, _GPU_SCRATCH = 2**27, 2**30  # bytes
_MOST_IN_SINGLE = 256  # images, whose spectra a float32 product still sums to within 1e-5
_COPIES = 4  # of a plane at once: its padded self, its spectrum, that transposed, the FFT's work


@lru_cache
def quick_length(least: int) -> int:
    """The first even length from `least` on that has no prime factor above 5."""
    odd = [3**a * 5**b for a in range(8) for b in range(5)]
    return min(part << max(((least - 1) // part).bit_length(), 1) for part in odd)


def scratch_bytes(cutter: Cutter, dtype: str, block: Block) -> int:
    rows, columns = map(quick_length, cutter.spans(block))
    planes = block.images * (block.inputs + block.outputs) + block.inputs * block.outputs
    return _COPIES * block.groups * planes * rows * (columns + 2) * ITEMSIZE[dtype]


def convolve(
    geometry: Geometry,
    dtype: str,
    x: Array,
    weight: Array,
    out: Array,
    *,
    scratch: int | None = None,
    adds: bool = False,
) -> None:
    """Writes the sums to `out`, within `scratch` bytes unless a single filter needs more."""
    library = library_of([x])
    most = scratch or (_CPU_SCRATCH if library.device(x) == CPU else _GPU_SCRATCH)
    cutter = Cutter(len(x), weight.shape, geometry)
    size = partial(scratch_bytes, cutter, dtype)
    # A tile smaller than its filter would be nearly all halo.
    least = size(Block(1, 1, 1, _reach(geometry.rows), _reach(geometry.columns), 1))
    block = shrunk(cutter.whole, Block.halves, size, lambda block: size(block) <= max(most, least))
    lengths = tuple(map(quick_length, cutter.spans(block)))
    transforms = _Transforms(library, dtype, x, weight, lengths)
    for tile in cutter.tiles(block):
        sums = transforms.sums(tile, cutter.geometry(tile.box))
        run(COPY, (sums,), piece_of(out, tile.box), adds)


def correlate(geometry: Geometry, dtype: str, x: Array, dz: Array, out: Array) -> None:
    """Writes the weight's gradient: a convolution with `dz` as filters, summed over the batch."""
    rows, columns = (
        Slide(each.size, each.outputs, each.taps, each.dilation, each.stride, each.before)
        for each in geometry.slides
    )
    images = x.reshape(len(x), geometry.groups, -1, *x.shape[2:]).swapaxes(0, 2)
    images = images.reshape(len(images), -1, *x.shape[2:])  # with groups, a copy
    swapped = Geometry(rows, columns, geometry.groups)
    dtype = "float64" if len(x) > _MOST_IN_SINGLE else dtype
    convolve(swapped, dtype, images, dz.swapaxes(0, 1), out.swapaxes(0, 1))


def _reach(slide: Slide) -> int:
    """How many outputs a filter's length covers."""
    return min((slide.taps - 1) * slide.dilation // slide.stride + 1, slide.outputs)


class _Transforms:
    """FFTs that all have one size. A spectrum is a batch of matrices, by group and frequency."""

    def __init__(
        self, library: Library, dtype: str, x: Array, weight: Array, lengths: Shape
    ) -> None:
        self._library, self._x, self._weight, self._lengths = library, x, weight, lengths
        self._real, self._fft = dtype, library.namespace.fft
        self._complex = f"complex{16 * ITEMSIZE[dtype]}"
        self._product = Layer(Matmul(), Epilogue("conv2d"), dtype=self._complex)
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
                images * filters if images.shape[-1] == 1 else run(self._product, (images, filters))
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
        """The images' spectra, long enough that neither the halo nor the padding wraps round."""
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
        """The FFT of planes placed so among zeros, with all the frequencies along one axis."""
        padded = self._empty((*planes.shape[:2], *self._lengths), self._real)
        if math.prod(planes.shape[2:]) < math.prod(self._lengths):
            padded[...] = 0
        run(COPY, (planes,), padded[..., rows, columns])
        # Scaled, because NumPy makes an unscaled transform in float64.
        return self._fft.rfft2(padded, norm="ortho").reshape(*planes.shape[:2], -1)

    def _moved(self, array: Array, axes: tuple[int, ...]) -> Array:
        """A C-ordered copy with its axes in this order."""
        view = self._library.namespace.moveaxis(array, axes, (0, 1, 2, 3))
        copy = self._empty(tuple(view.shape), self._complex)
        copy[...] = view
        return copy

    def _empty(self, shape: Shape, dtype: str) -> Array:
        return self._library.allocator(Result(shape, dtype), self._x)[1](self._x)


def _run(start: int, count: int, step: int) -> slice:
    return slice(start, start + (count - 1) * step + 1, step)
