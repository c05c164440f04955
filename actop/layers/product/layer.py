"""`matmul` and `linear`, as users call them."""

import numbers
from functools import partial
from typing import Any

import numpy as np

from actop.arrays.library import COMPLEX
from actop.arrays.numpy_library import as_number
from actop.layers import dispatch
from actop.layers.algebra import Algebra
from actop.layers.dispatch import Devices, Layer, Pullback, Wrt, with_addends
from actop.layers.epilogue import ActivationLike, Epilogue
from actop.layers.finishing import finish
from actop.layers.gradients import wanted_by
from actop.layers.libraries import load
from actop.layers.product import repeats
from actop.layers.product.checks import check
from actop.layers.product.compute import forward, sums_of
from actop.layers.product.gradients import ProductBackward


class Matmul(Layer):
    """activation(scale * a @ b + out_scale * out), with the shapes of `np.matmul`."""

    __name__ = "matmul"

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        scale: complex = 1.0,
        out_scale: complex = 0.0,
        activation: ActivationLike = None,
        out: Any = None,
        devices: Devices = None,
        device_memory: int | None = None,
    ) -> Any:
        factors = _factor("scale", scale), _factor("out_scale", out_scale)
        if out_scale and out is None:
            raise ValueError("matmul: out_scale needs out, an array to scale and add to")
        names, arrays = (("out",), (a, b, out)) if out_scale else ((), (a, b))
        epilogue = "matmul", activation, names, *factors
        return dispatch.call(_PRODUCTS, epilogue, arrays, out, devices, device_memory)

    def vjp(
        self, a: Any, b: Any, *, scale: float = 1.0, activation: ActivationLike = None
    ) -> tuple[Any, Pullback]:
        """The result, and `backward(dy, wrt=None)`, which gives `da, db`."""
        return dispatch.vjp(_PRODUCTS, ("matmul", activation, (), _factor("scale", scale)), (a, b))

    def backward(
        self,
        dy: Any,
        a: Any,
        b: Any,
        *,
        scale: float = 1.0,
        activation: ActivationLike = None,
        wrt: Wrt = None,
    ) -> Any:
        """Both steps of `vjp` at once."""
        wanted_by("matmul", wrt)
        return self.vjp(a, b, scale=scale, activation=activation)[1](dy, wrt=wrt)


class Linear(Layer):
    """activation(x @ weight.T + bias + residual), with `weight` as (outputs, inputs)."""

    __name__ = "linear"

    def __call__(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        residual: Any = None,
        activation: ActivationLike = None,
        out: Any = None,
        devices: Devices = None,
        device_memory: int | None = None,
    ) -> Any:
        names, arrays = with_addends(x, weight, bias, residual)
        return dispatch.call(
            _PRODUCTS, ("linear", activation, names), arrays, out, devices, device_memory
        )

    def vjp(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        residual: Any = None,
        activation: ActivationLike = None,
    ) -> tuple[Any, Pullback]:
        """The result, and `backward(dy, wrt=None)`, which gives `dx, dweight, dbias`."""
        names, arrays = with_addends(x, weight, bias, residual)
        return dispatch.vjp(_PRODUCTS, ("linear", activation, names), arrays)

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        residual: Any = None,
        activation: ActivationLike = None,
        wrt: Wrt = None,
    ) -> Any:
        """Both steps of `vjp` at once."""
        wanted_by("linear", wrt)
        return self.vjp(x, weight, bias, residual=residual, activation=activation)[1](dy, wrt=wrt)


def _factor(name: str, value: Any) -> complex:
    """A float, unless it has an imaginary part."""
    if type(value) is not float:
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"matmul: {name} must be a number, not {type(value).__name__}")
        value = complex(value) if value.imag else float(as_number(f"matmul: {name}", value.real))
    if value != value:
        raise ValueError(f"matmul: {name} must not be NaN")
    return value


class _Products:
    """A `dispatch.Producer`."""

    repeat = staticmethod(repeats.repeat)

    def forward(self, algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any) -> Any:
        product = check(algebra, a, b, epilogue, out)
        y = forward(product, out)
        repeats.learn(product, (a, b, *epilogue.inputs))
        return y if out is not None else _as_returned(y)

    def vjp(self, algebra: Algebra, a: Any, b: Any, epilogue: Epilogue) -> tuple[Any, Pullback]:
        product = repeats.checked(algebra, a, b, epilogue)
        if product.dtype in COMPLEX:
            raise TypeError(f"{product.title}: gradients are for real numbers")
        sums = sums_of(product)
        y = finish(
            algebra, sums.epilogue, sums.z, product.dtype, keeps_sums=epilogue.has_activation
        )
        return _as_returned(y), ProductBackward(product, sums)

    def in_torch(self, title: str, *, is_optional: bool = False) -> Any:
        from actop.layers import in_torch

        return partial(in_torch.product, title)

    def lazily(self, *arguments: Any) -> Any:
        return load("dask_arrays").product(*arguments)

    def over_devices(self, *arguments: Any) -> Any:
        return load("product.shared").call(*arguments)


def _as_returned(y: Any) -> Any:
    """NumPy's product of two vectors is a scalar."""
    return y[()] if type(y) is np.ndarray and not y.ndim else y


_PRODUCTS = _Products()
matmul, linear = Matmul(), Linear()
