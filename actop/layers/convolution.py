"""`conv2d`, as users call it."""

from typing import Any

from actop.layers.activation import ActivationLike
from actop.layers.backward import Backward, Wrt
from actop.layers.function import Devices, LayerFunction, with_addends
from actop.ops.convolution.options import Method, Options, Padding, Pair
from actop.ops.convolution.sums import Convolution


class Conv2d(LayerFunction):
    """Computes `activation(convolution + bias + residual)`, with the shapes of PyTorch's `conv2d`.

    `bias`, `residual`, `activation`, `out`, `devices` and `device_memory` are as for `linear`. An
    output extent below 1 is a `ValueError` that shows the arithmetic.

    Args:
        x: Images as (batch, channels, height, width), or one image without the batch.
        weight: Filters as (outputs, channels / groups, height, width).
        stride: A number or a pair, below 2³¹.
        padding: A number or a pair below 2³¹, `"valid"` or `"same"`. With any stride, `"same"`
            gives `ceil(size / stride)` outputs and puts an odd zero after the image, as TensorFlow
            does.
        dilation: A number or a pair, below 2³¹.
        groups: The number of groups that the channels and the outputs are divided into.
        method: `"direct"`, or `"fft"`, which is quicker for large filters and less accurate.
    """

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
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `dx, dweight, dbias`."""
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
        """Computes `dx, dweight, dbias` from the output's gradient and the layer's arguments."""
        options = Options.of(stride, padding, dilation, groups, method)
        names, arrays = with_addends(x, weight, bias, residual)
        return self._backward(dy, wrt, out, (options, names, ()), activation, arrays)

    def _sums(self, *options: Any) -> Convolution:
        return Convolution(Options(*options))

    def _compiles(self, *options: Any) -> bool:
        return Options(*options).method == "direct"


conv2d = Conv2d()
