"""The image's gradient as convolutions of `dz`: one for each phase, or remainder by the stride."""

from collections.abc import Iterator
from itertools import product

from actop.arrays.library import CPU
from actop.kernels.convolution.geometry import Geometry, Phase
from actop.launch.planner import Buffer

_BANDS = 4, 8  # the fewest rows and columns in a band of the image's gradient
_LEAST_PART = 2**24  # multiply-adds, to repay a launch
_GPU_FACTOR = 64  # on an H200, parts of 2^28 took twice as long as the whole, and 2^31 gained


def leave_gaps(geometry: Geometry) -> bool:
    """Whether some pixels are in no phase, because no tap reaches them."""
    return any(len(list(slide.phases())) < slide.stride for slide in geometry.slides)


def parts(
    geometry: Geometry, weight: Buffer, dx: Buffer, device: int, *, may_band: bool
) -> Iterator[tuple[Geometry, Buffer, Buffer]]:
    """The geometry of each convolution, the taps that it uses, and the pixels that it gives.

    Without padding, most of a large filter's taps meet zeros near the image's edges. So a phase
    may be cut into bands, which leave those taps out.
    """
    per_product = dx.layout.shape[0] * weight.layout.shape[0] * weight.layout.shape[1]
    least = _LEAST_PART * (1 if device == CPU else _GPU_FACTOR)
    for phase in product(*(slide.phases() for slide in geometry.slides)):
        bands = list(product(*map(_banded, phase, _BANDS)))
        is_large = phase[0].products * phase[1].products * per_product >= least * len(bands)
        for rows, columns in bands if may_band and is_large else [phase]:
            own = Geometry(rows.slide, columns.slide, geometry.groups, is_transposed=True)
            taps = _sliced(weight, rows.taps, columns.taps)
            yield own, taps, _sliced(dx, rows.places, columns.places)


def _banded(phase: Phase, length: int) -> list[Phase]:
    """A phase's bands, if they save a fifth of the products."""
    if len(phase.taps) <= length:
        return [phase]
    bands = list(phase.bands(max(length, len(phase.taps) // 4)))
    return bands if sum(band.products for band in bands) < 0.8 * phase.products else [phase]


def _sliced(buffer: Buffer, rows: range, columns: range) -> Buffer:
    (*outer, _, _), (*strides, down, across) = buffer.layout[1:]
    shape, strides = (
        (*outer, len(rows), len(columns)),
        [*strides, down * rows.step, across * columns.step],
    )
    return buffer.viewed(shape, strides, rows.start * down + columns.start * across)
