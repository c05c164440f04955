"""What a method of convolving must do. Arrays here have all four axes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from actop.arrays.library import Array
from actop.kernels.convolution.geometry import Geometry, Phase
from actop.layers.algebra import HALVES, Algebra
from actop.layers.convolution.checks import order_of


@dataclass
class Convolver(ABC):
    algebra: Algebra
    dtype: str  # that the operands promote to

    @abstractmethod
    def sums(self, x: Array, weight: Array, geometry: Geometry) -> Array:
        """Channels-last if `x` is."""

    @abstractmethod
    def image_gradient(self, dz: Array, x: Array, weight: Array, geometry: Geometry) -> Array:
        """From that of the sums."""

    @abstractmethod
    def weight_gradient(self, dz: Array, x: Array, weight: Array, geometry: Geometry) -> Array: ...


def is_empty(*arrays: Array) -> bool:
    return any(0 in array.shape for array in arrays)


def _part_of(array: Array, rows: range, columns: range) -> Array:
    return array[(..., *[slice(each.start, each.stop, each.step) for each in (rows, columns)])]


class OwnConvolver(Convolver):
    """One of actop's, which needs only to fill in arrays that are not empty."""

    @abstractmethod
    def convolve(
        self, x: Array, weight: Array, geometry: Geometry, out: Array, *, adds: bool = False
    ) -> None: ...

    @abstractmethod
    def correlate(self, x: Array, dz: Array, geometry: Geometry, out: Array) -> None:
        """The weight's gradient."""

    @property
    def summed_in(self) -> str:
        return "float32" if self.dtype in HALVES else self.dtype

    def sums(self, x: Array, weight: Array, geometry: Geometry) -> Array:
        shape = geometry.result_shape(len(x), weight.shape)
        z = self.algebra.ordered(shape, self.summed_in, x, order_of(self.algebra, x))
        self._clear(z) if is_empty(x, weight) else self.convolve(x, weight, geometry, z)
        return z

    def image_gradient(self, dz: Array, x: Array, weight: Array, geometry: Geometry) -> Array:
        """A convolution of `dz` for each remainder by the stride, so that none meets zeros."""
        algebra, slides = self.algebra, geometry.slides
        dx = algebra.ordered(x.shape, algebra.gradient_dtype(x), x, order_of(algebra, x))
        phases = [] if is_empty(x, weight) else list(product(*(s.phases() for s in slides)))
        if len(phases) < geometry.rows.stride * geometry.columns.stride:
            self._clear(dx)
        for rows, columns in (pair for each in phases for pair in self._parts(x, weight, *each)):
            own = Geometry(rows.slide, columns.slide, geometry.groups, is_transposed=True)
            taps = _part_of(weight, rows.taps, columns.taps)
            self.convolve(dz, taps, own, _part_of(dx, rows.places, columns.places))
        return dx

    def _parts(
        self, x: Array, weight: Array, rows: Phase, columns: Phase
    ) -> Iterable[tuple[Phase, ...]]:
        """The parts in which to take one phase of the image's gradient."""
        return [(rows, columns)]

    def weight_gradient(self, dz: Array, x: Array, weight: Array, geometry: Geometry) -> Array:
        dweight = self.algebra.ordered(weight.shape, self.algebra.gradient_dtype(weight), x)
        self._clear(dweight) if is_empty(x, weight) else self.correlate(x, dz, geometry, dweight)
        return dweight

    def _clear(self, array: Array) -> None:
        with self.algebra.beside(array):
            array[...] = 0
