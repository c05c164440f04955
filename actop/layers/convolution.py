"""`conv2d`, as users call it."""

from typing import Any

from actop.layers.activation import ActivationLike
from actop.layers.backward import Backward, Wrt
from actop.layers.function import Devices, LayerFunction, with_addends
from actop.ops.convolution.options import Method, Options, Padding, Pair
from actop.ops.convolution.sums import Convolution


class Conv2d(LayerFunction):
    """activation(convolution + bias + residual), with the arguments of PyTorch's `conv2d`."""

    __name__ = "conv2d"

    def __call__(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        residual: Any = None,
        activation: ActivationLike = None,
        method: Method = "direct",
        out: Any = None,
        devices: Devices = None,
        device_memory: int | None = None,
    ) -> Any:
        options = Options.of(stride, padding, dilation, groups, method)
        names, arrays = with_addends(x, weight, bias, residual)
        return self._call((options, names, ()), activation, arrays, out, devices, device_memory)

    def vjp(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        residual: Any = None,
        activation: ActivationLike = None,
        method: Method = "direct",
    ) -> tuple[Any, Backward]:
        """The result, and `backward(dy, wrt=None, out=None)`, which gives `dx, dweight, dbias`."""
        options = Options.of(stride, padding, dilation, groups, method)
        names, arrays = with_addends(x, weight, bias, residual)
        return self._vjp((options, names, ()), activation, arrays)

    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        residual: Any = None,
        activation: ActivationLike = None,
        method: Method = "direct",
        wrt: Wrt = None,
        out: Any = None,
    ) -> Any:
        """Both steps of `vjp` at once."""
        options = Options.of(stride, padding, dilation, groups, method)
        names, arrays = with_addends(x, weight, bias, residual)
        return self._backward(dy, wrt, out, (options, names, ()), activation, arrays)

    def _sums(self, *options: Any) -> Convolution:
        return Convolution(Options(*options))

    def _compiles(self, *options: Any) -> bool:
        return Options(*options).method == "direct"


conv2d = Conv2d()
