"""`max_pool2d` and `avg_pool2d`, as users call them."""

from functools import lru_cache, partial
from typing import Any

from actop.arrays.imports import is_compiling
from actop.layers.activation import Applied
from actop.layers.backward import Backward, Wrt
from actop.layers.function import LayerFunction, Settings
from actop.ops.convolution.options import Pair
from actop.ops.pooling.op import Pool
from actop.ops.pooling.options import Options

_PLAIN = {int, bool, type(None)}  # a tuple of floats would equal one of ints
_kept = lru_cache(256, typed=True)(Options.of)


class _Pooling(LayerFunction):
    _inputs, _sums_exactly = ("x",), False

    def _settings(self, *options: Any) -> Settings:
        is_kept = not is_compiling() and _PLAIN.issuperset(map(type, options))
        return (_kept if is_kept else Options.of)(self.__name__, *options), (), ()

    def _op(self, settings: Settings, applied: Applied, again: partial[Any]) -> Pool:
        return Pool(self.__name__ == "max_pool2d", Options(*settings[0]), again)


class MaxPool2d(_Pooling):
    """Takes the maximum of each window, with the shapes, NaNs and ties of PyTorch's `max_pool2d`.

    `kernel_size`, `stride` and `padding` are each a number or a pair. The stride is by default the
    window's size, and the padding is at most half of that size.
    """

    __name__ = "max_pool2d"

    def __call__(
        self,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
        out: Any = None,
    ) -> Any:
        settings = self._settings(kernel_size, stride, padding, ceil_mode, False)
        return self._call(settings, None, (x,), out)

    def vjp(
        self,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
    ) -> tuple[Any, Backward]:
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `dx`."""
        settings = self._settings(kernel_size, stride, padding, ceil_mode, False)
        return self._vjp(settings, None, (x,))

    def backward(
        self,
        dy: Any,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
        wrt: Wrt = None,
        out: Any = None,
    ) -> Any:
        """Computes `dx` from the output's gradient and the layer's arguments."""
        settings = self._settings(kernel_size, stride, padding, ceil_mode, False)
        return self._backward(dy, wrt, out, settings, None, (x,))


class AvgPool2d(_Pooling):
    """Takes the average of each window, with the shapes and options of PyTorch's `avg_pool2d`.

    `kernel_size`, `stride` and `padding` are as for `max_pool2d`.
    """

    __name__ = "avg_pool2d"

    def __call__(
        self,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        out: Any = None,
    ) -> Any:
        settings = self._settings(kernel_size, stride, padding, ceil_mode, count_include_pad)
        return self._call(settings, None, (x,), out)

    def vjp(
        self,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> tuple[Any, Backward]:
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `dx`."""
        settings = self._settings(kernel_size, stride, padding, ceil_mode, count_include_pad)
        return self._vjp(settings, None, (x,))

    def backward(
        self,
        dy: Any,
        x: Any,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        wrt: Wrt = None,
        out: Any = None,
    ) -> Any:
        """Computes `dx` from the output's gradient and the layer's arguments."""
        settings = self._settings(kernel_size, stride, padding, ceil_mode, count_include_pad)
        return self._backward(dy, wrt, out, settings, None, (x,))


max_pool2d, avg_pool2d = MaxPool2d(), AvgPool2d()
