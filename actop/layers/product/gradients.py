"""The gradients of a product's operands."""

from typing import Any

from actop.arrays.library import Array
from actop.layers.checks import shape_of
from actop.layers.gradients import Backward
from actop.layers.product.checks import Product
from actop.layers.product.compute import Unfinished, multiply, rows_of
from actop.operator import activation


@activation
def _broadcast(own: Any, whole: Any) -> Any:
    """Its gradient for `own` is a sum down to that shape, rounded to that dtype."""
    return own + whole


class ProductBackward(Backward):
    def __init__(self, product: Product, sums: Unfinished) -> None:
        super().__init__(product.algebra, product.a, product.b, sums.epilogue, sums.z)
        self._product, self._sums = product, sums

    def _matrices(self, dz: Array) -> tuple[Array, Array, Array]:
        a, b = self._product.matrices()
        if self._product.b.ndim == 1:
            dz = dz[..., None]
        return a, b, dz[..., None, :] if self._product.a.ndim == 1 else dz

    def _of_a(self, dz: Array) -> Array:
        a, b, dz = self._matrices(dz)
        return self._like(self._times(dz, b.swapaxes(-1, -2)), a, self._product.a)

    def _of_b(self, dz: Array) -> Array:
        a, b, dz = self._matrices(dz)
        if b.ndim == 2 and a.ndim > 2:  # the product itself then sums over the batch
            a, dz = rows_of(a), rows_of(dz)
        if self._product.title == "linear":
            return self._like(self._times(dz.T, a), b.T, b.T)
        return self._like(self._times(a.swapaxes(-1, -2), dz), b, self._product.b)

    def _times(self, left: Array, right: Array) -> Array:
        algebra = self._product.algebra
        return multiply(algebra, left, right, algebra.dtype(self._sums.z), self._sums.alpha)

    def _like(self, gradient: Array, matrix: Array, operand: Array) -> Array:
        """Summed over the batches that `matrix` was broadcast to, in the operand's own form."""
        algebra = self._product.algebra
        if gradient.shape != matrix.shape:
            stand_in = algebra.empty(shape_of(matrix), algebra.dtype(gradient), gradient)
            gradient = _broadcast.backward(gradient, stand_in, gradient, wrt="own")
        if algebra.dtype(gradient) != (dtype := algebra.gradient_dtype(operand)):
            gradient = algebra.convert(gradient, dtype)
        return gradient if operand.ndim > 1 else gradient.reshape(operand.shape)
