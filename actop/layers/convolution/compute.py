"""A convolution where its arrays are, forward and backward."""

from typing import Any

from actop.arrays.library import Array
from actop.layers.algebra import Algebra
from actop.layers.convolution import direct
from actop.layers.convolution.checks import Convolution, batched, order_of
from actop.layers.convolution.convolver import Convolver, is_empty
from actop.layers.convolution.direct import Direct
from actop.layers.convolution.spectral import Spectral
from actop.layers.finishing import finish
from actop.layers.gradients import Backward
from actop.layers.libraries import has_instance, load


def convolver_of(convolution: Convolution) -> Convolver:
    kind = Spectral if convolution.options.method == "fft" else Direct
    own = kind(convolution.algebra, convolution.dtype)
    if has_instance([convolution.x], "torch", "Tensor"):
        return load("convolution.tensors").convolver_of(convolution, own)
    return own


def forward(convolution: Convolution, out: Any) -> Array:
    convolver, algebra = convolver_of(convolution), convolution.algebra
    if type(convolver) is Direct and not is_empty(convolution.x, convolution.weight):
        return direct.fused(convolution, out)
    if type(convolver) is Spectral and not is_empty(convolution.x, convolution.weight):
        is_wide = out is not None and algebra.dtype(out) == convolver.summed_in == convolution.dtype
        if is_wide and algebra.is_free(_in_memory_order(algebra, out), convolution.arrays):
            convolver.convolve(
                batched(convolution.x), convolution.weight, convolution.geometry, batched(out)
            )
            return _finish(convolution, out, out)
    return _finish(convolution, _sums(convolution, convolver), out)


def _in_memory_order(algebra: Algebra, images: Array) -> Array:
    return algebra.module.moveaxis(images, -3, -1) if order_of(algebra, images) else images


def vjp(convolution: Convolution) -> tuple[Array, Backward]:
    convolver = convolver_of(convolution)
    z = _sums(convolution, convolver)
    y = _finish(convolution, z, keeps_sums=convolution.epilogue.has_activation)
    return y, _Backward(convolution, convolver, z)


def _sums(convolution: Convolution, convolver: Convolver) -> Array:
    z = convolver.sums(batched(convolution.x), convolution.weight, convolution.geometry)
    return z if convolution.x.ndim == 4 else z[0]


def _finish(convolution: Convolution, z: Array, out: Any = None, keeps_sums: bool = False) -> Array:
    algebra, epilogue, dtype = convolution.algebra, convolution.aligned, convolution.dtype
    return finish(algebra, epilogue, z, dtype, out, keeps_sums=keeps_sums, order=convolution.order)


class _Backward(Backward):
    def __init__(self, convolution: Convolution, convolver: Convolver, z: Array) -> None:
        x, weight = convolution.x, convolution.weight
        super().__init__(convolution.algebra, x, weight, convolution.aligned, z)
        self._convolver, self._has_batch = convolver, x.ndim == 4
        self._operands = batched(x), weight, convolution.geometry

    def _of_a(self, dz: Array) -> Array:
        dx = self._convolver.image_gradient(batched(dz), *self._operands)
        return dx if self._has_batch else dx[0]

    def _of_b(self, dz: Array) -> Array:
        return self._convolver.weight_gradient(batched(dz), *self._operands)
