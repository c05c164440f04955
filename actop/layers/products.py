"""`matmul` and `linear`, as users call them."""

import numbers
from typing import Any

from actop.arrays.numpy_library import as_number
from actop.kernels.toolkit.coding import Grouped
from actop.layers.activation import ActivationLike
from actop.layers.backward import Backward, Wrt
from actop.layers.function import Devices, LayerFunction, Settings, with_addends
from actop.layers.quantized.weight import QuantizedWeight
from actop.ops.product import sums
from actop.ops.product.coded import Coded


class Matmul(LayerFunction):
    """Computes `activation(scale * a @ b + out_scale * out)`, with the shapes of `np.matmul`.

    At `out_scale=0`, `out` is never read. Without an activation it takes complex numbers too.
    `activation`, `devices` and `device_memory` are as for `linear`.
    """

    __name__, _inputs, _sums = "matmul", ("a", "b"), sums.Matmul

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
        return self._call(((), names, factors), activation, arrays, out, devices, device_memory)

    def vjp(
        self, a: Any, b: Any, *, scale: float = 1.0, activation: ActivationLike = None
    ) -> tuple[Any, Backward]:
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `da, db`."""
        return self._vjp(((), (), (_factor("scale", scale),)), activation, (a, b))

    def backward(
        self,
        dy: Any,
        a: Any,
        b: Any,
        *,
        scale: float = 1.0,
        activation: ActivationLike = None,
        wrt: Wrt = None,
        out: Any = None,
    ) -> Any:
        """Computes `da, db` from the output's gradient and the layer's arguments."""
        settings = (), (), (_factor("scale", scale),)
        return self._backward(dy, wrt, out, settings, activation, (a, b))


class Linear(LayerFunction):
    """Computes `activation(x @ weight.T + bias + residual)`.

    Args:
        x: The input, as (..., inputs).
        weight: A matrix (outputs, inputs), or a `QuantizedWeight`.
        bias: A vector (outputs,).
        residual: An array that broadcasts against the result, and does not enlarge it.
        activation: An element-wise operator, its name, a formula, or a `functools.partial` of one.
        out: The array to write the result to.
        devices: The devices that share a call on host arrays: `"all"` for every visible GPU, or a
            list of GPU numbers and `"cpu"`, which may repeat.
        device_memory: The most bytes that each of those may hold, beside the CPU kernels' own
            scratch; by default what is free. Too little for one tile is a `ValueError`.
    """

    __name__ = "linear"

    def _sums(self, *form: Any) -> sums.Linear:
        return Coded(Grouped(*form)) if form else sums.Linear()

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
        settings, arrays = _arguments(x, weight, bias, residual)
        return self._call(settings, activation, arrays, out, devices, device_memory)

    def vjp(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        residual: Any = None,
        activation: ActivationLike = None,
    ) -> tuple[Any, Backward]:
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `dx, dweight, dbias`."""
        settings, arrays = _arguments(x, weight, bias, residual)
        return self._vjp(settings, activation, arrays)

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
        out: Any = None,
    ) -> Any:
        """Computes `dx, dweight, dbias` from the output's gradient and the layer's arguments."""
        settings, arrays = _arguments(x, weight, bias, residual)
        return self._backward(dy, wrt, out, settings, activation, arrays)

    def _on_packed(self, x: Any, rows: Any, form: tuple[Any, ...], bias: Any) -> Any:
        """Makes a call with the rows of a quantized weight that a module holds."""
        names, arrays = with_addends(x, rows, bias, None)
        return self._call((form, names, ()), None, arrays)


def _arguments(x: Any, weight: Any, bias: Any, residual: Any) -> tuple[Settings, tuple[Any, ...]]:
    form: tuple[Any, ...] = ()
    if isinstance(weight, QuantizedWeight):
        form, weight = weight._options, weight._view(x)
    names, arrays = with_addends(x, weight, bias, residual)
    return (form, names, ()), arrays


def _factor(name: str, value: Any) -> complex:
    """Checks a scale, and makes it a float unless it has an imaginary part."""
    if type(value) is not float:
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"matmul: {name} must be a number, not {type(value).__name__}")
        value = complex(value) if value.imag else float(as_number(f"matmul: {name}", value.real))
    if value != value:
        raise ValueError(f"matmul: {name} must not be NaN")
    return value


matmul, linear = Matmul(), Linear()
