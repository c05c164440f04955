"""`matmul` and `linear`, as users call them."""

import cmath
import numbers
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from actop.arrays.numpy_library import as_number
from actop.layers import dispatch
from actop.layers.epilogue import ActivationLike
from actop.layers.gradients import wanted_by

Devices: TypeAlias = Sequence[int | Literal["cpu"]] | Literal["all"] | None
Wrt: TypeAlias = str | int | tuple[str | int, ...] | None
Pullback: TypeAlias = Callable[..., Any]


class _Layer:
    __name__: str

    def __repr__(self) -> str:
        return f"<actop.{self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"actop:{self.__name__}",)


class Matmul(_Layer):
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
        return dispatch.call(epilogue, arrays, out, devices, device_memory)

    def vjp(
        self, a: Any, b: Any, *, scale: float = 1.0, activation: ActivationLike = None
    ) -> tuple[Any, Pullback]:
        """The result, and `backward(dy, wrt=None)`, which gives `da, db`."""
        return dispatch.vjp(("matmul", activation, (), _factor("scale", scale)), (a, b))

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


class Linear(_Layer):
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
        names, arrays = _with_addends(x, weight, bias, residual)
        return dispatch.call(("linear", activation, names), arrays, out, devices, device_memory)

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
        names, arrays = _with_addends(x, weight, bias, residual)
        return dispatch.vjp(("linear", activation, names), arrays)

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
    if cmath.isnan(value):
        raise ValueError(f"matmul: {name} must not be NaN")
    return value


def _with_addends(
    x: Any, weight: Any, bias: Any, residual: Any
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    names, arrays = ((), (x, weight)) if bias is None else (("bias",), (x, weight, bias))
    return (names, arrays) if residual is None else ((*names, "residual"), (*arrays, residual))


matmul, linear = Matmul(), Linear()
