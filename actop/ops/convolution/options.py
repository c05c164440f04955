"""A convolution's options, and the geometry that they give its arrays."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from actop.arrays.library import Shape
from actop.kernels.convolution.geometry import Geometry, Slide
from actop.launch.job import ceil_div

Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Pair | Literal["valid", "same"]
Method: TypeAlias = Literal["direct", "fft"]
_LARGEST, _MOST_RESULTS = 2**31 - 1, 2**56


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...] | Literal["same"]
    dilation: tuple[int, ...]
    groups: int
    method: Method

    @classmethod
    def of(cls, stride: Any, padding: Any, dilation: Any, groups: Any, method: Any) -> "Options":
        if method not in ("direct", "fft"):
            raise ValueError(f'conv2d: method must be "direct" or "fft", not {method!r}')
        if not isinstance(padding, str):
            padding = pair("conv2d: padding", padding, 0)
        elif padding not in ("valid", "same"):
            raise ValueError(f'conv2d: padding must be numbers, "valid" or "same", not {padding!r}')
        strides = pair("conv2d: stride", stride, 1)
        dilations = pair("conv2d: dilation", dilation, 1)
        padding = (0, 0) if padding == "valid" else padding
        return cls(strides, padding, dilations, _whole("conv2d: groups", groups, 1), method)

    def geometry(self, x: Shape, weight: Shape) -> Geometry:
        """Checks the operands' shapes, and says which of their elements meet."""
        if len(x) not in (3, 4):
            raise ValueError(
                f"conv2d: x must be (batch, channels, height, width), or lack the batch, not {x}"
            )
        if len(weight) != 4 or 0 in weight[2:]:
            raise ValueError(
                "conv2d: weight must be (outputs, channels / groups, height, width), "
                f"with a height and width of at least 1, not {weight}"
            )
        if x[-3] != weight[1] * self.groups:
            raise ValueError(
                f"conv2d: x {x} has {x[-3]} channels, but weight {weight} with "
                f"groups={self.groups} takes {weight[1] * self.groups}"
            )
        if weight[0] % self.groups:
            raise ValueError(
                f"conv2d: weight {weight} has {weight[0]} outputs, "
                f"which do not divide into {self.groups} groups"
            )
        rows, columns = map(self._slide, range(2), x[-2:], weight[2:])
        shape = *x[:-3], weight[0], rows.outputs, columns.outputs
        if math.prod(shape) > _MOST_RESULTS:
            raise ValueError(f"conv2d: no array can hold a result of shape {shape}")
        return Geometry(rows, columns, self.groups)

    def _slide(self, axis: int, size: int, taps: int) -> Slide:
        stride, dilation, name = self.stride[axis], self.dilation[axis], ("height", "width")[axis]
        reach = dilation * (taps - 1) + 1
        if self.padding == "same":  # any odd zero goes after the image
            outputs, arithmetic = ceil_div(size, stride), f"ceil({size} / {stride})"
            before = max((outputs - 1) * stride + reach - size, 0) // 2
        else:
            before = self.padding[axis]
            outputs = (size + 2 * before - reach) // stride + 1
            arithmetic = (
                f"({name} + 2 * padding - dilation * (filter - 1) - 1) // stride + 1 = "
                f"({size} + 2 * {before} - {dilation} * ({taps} - 1) - 1) // {stride} + 1"
            )
        if outputs < 1:
            raise ValueError(
                f"conv2d: the output's {name} must be at least 1, not {arithmetic} = {outputs}"
            )
        return Slide(size, taps, outputs, stride, dilation, before)


def _whole(name: str, value: Any, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} takes whole numbers, not {value!r}")
        value = operator.index(value)
    if not least <= value <= _LARGEST:
        raise ValueError(f"{name} must be from {least} to {_LARGEST}, not {value}")
    return value


def pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    """Reads an option that is a number or a pair. `name` starts any error."""
    if type(value) is int or not (isinstance(value, tuple | list) or np.ndim(value) > 0):
        return (_whole(name, value, least),) * 2
    if len(value) not in (1, 2):
        raise ValueError(f"{name} must be a number or a pair, not {value!r}")
    return _whole(name, value[0], least), _whole(name, value[-1], least)
