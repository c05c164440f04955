"""What a method of convolving must do. Arrays here have all four axes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product

from actop.arrays.library import Array
from actop.kernels.convolution.geometry import Geometry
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
        for (rows, row_taps, down), (columns, column_taps, across) in phases:
            own = Geometry(down, across, geometry.groups, is_transposed=True)
            self.convolve(dz, weight[..., row_taps, column_taps], own, dx[..., rows, columns])
        return dx

    def weight_gradient(self, dz: Array, x: Array, weight: Array, geometry: Geometry) -> Array:
        dweight = self.algebra.ordered(weight.shape, self.algebra.gradient_dtype(weight), x)
        self._clear(dweight) if is_empty(x, weight) else self.correlate(x, dz, geometry, dweight)
        return dweight

    def _clear(self, array: Array) -> None:
        with self.algebra.beside(array):
            array[...] = 0
