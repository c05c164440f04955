"""`conv2d`, as users call it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actop.layers import dispatch
from actop.layers.algebra import Algebra
from actop.layers.convolution import compute, direct
from actop.layers.convolution.checks import check
from actop.layers.convolution.options import Method, Options, Padding, Pair
from actop.layers.dispatch import Devices, Layer, Pullback, Wrt, with_addends
from actop.layers.epilogue import ActivationLike, Epilogue
from actop.layers.gradients import wanted_by
from actop.layers.libraries import algebra_of, load


class Conv2d(Layer):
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
        producer = _Convolutions(Options.of(stride, padding, dilation, groups, method))
        names, arrays = with_addends(x, weight, bias, residual)
        epilogue = "conv2d", activation, names
        return dispatch.call(producer, epilogue, arrays, out, devices, device_memory)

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
    ) -> tuple[Any, Pullback]:
        """The result, and `backward(dy, wrt=None)`, which gives `dx, dweight, dbias`."""
        producer = _Convolutions(Options.of(stride, padding, dilation, groups, method))
        names, arrays = with_addends(x, weight, bias, residual)
        return dispatch.vjp(producer, ("conv2d", activation, names), arrays)

    def backward(
        self, dy: Any, x: Any, weight: Any, bias: Any = None, *, wrt: Wrt = None, **options: Any
    ) -> Any:
        """Both steps of `vjp` at once, with its keywords."""
        wanted_by("conv2d", wrt)
        return self.vjp(x, weight, bias, **options)[1](dy, wrt=wrt)


class _Convolutions(NamedTuple):
    """A `dispatch.Producer`."""

    options: Options

    def repeat(self, epilogue: Epilogue, arrays: tuple[Any, ...], out: Any) -> Any:
        if type(arrays[0]) is not np.ndarray:
            if (algebra := algebra_of(arrays[:1])).has_mode():
                return None
            if self._is_for_cudnn(arrays[0], out) and not algebra.is_watched():
                return load("convolution.tensors").repeat(self.options, epilogue, arrays)
        return direct.repeat(self.options, epilogue, arrays, out)

    def _is_for_cudnn(self, x: Any, out: Any) -> bool:
        return (
            getattr(x, "is_cuda", False) is True and out is None and self.options.method == "direct"
        )

    def forward(self, algebra: Algebra, x: Any, weight: Any, epilogue: Epilogue, out: Any) -> Any:
        convolution = check(self.options, algebra, x, weight, epilogue, out)
        y = compute.forward(convolution, out)
        if self._is_for_cudnn(x, out):
            load("convolution.tensors").learn(convolution)
        return y

    def vjp(
        self, algebra: Algebra, x: Any, weight: Any, epilogue: Epilogue
    ) -> tuple[Any, Pullback]:
        return compute.vjp(check(self.options, algebra, x, weight, epilogue, None))

    def in_torch(self, title: str, *, is_optional: bool = False) -> Any:
        from actop.layers import in_torch

        is_kept = is_optional and self.options.method == "fft"
        return None if is_kept else partial(in_torch.convolution, self.options)

    def lazily(self, *arguments: Any) -> Any:
        return load("dask_arrays").convolution(self.options, *arguments)

    def over_devices(self, *arguments: Any) -> Any:
        return load("convolution.shared").call(self.options, *arguments)


conv2d = Conv2d()
