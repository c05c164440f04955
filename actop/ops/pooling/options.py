"""Pooling's options, and the windows that they give an image."""

import math
from typing import Any, NamedTuple

import numpy as np

from actop.arrays.library import Shape
from actop.kernels.pooling.windows import Windows
from actop.ops.convolution.options import pair

_LARGEST = 2**30  # so that a kernel's lanes can count in 32 bits


class Options(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool

    @classmethod
    def of(cls, title: str, kernel_size: Any, stride: Any, padding: Any, *flags: Any) -> "Options":
        taps = pair(f"{title}: kernel_size", kernel_size, 1)
        strides = taps if stride is None else pair(f"{title}: stride", stride, 1)
        pads = pair(f"{title}: padding", padding, 0)
        if 2 * pads[0] > taps[0] or 2 * pads[1] > taps[1]:
            raise ValueError(f"{title}: padding {pads} must be at most half of kernel_size {taps}")
        if math.prod(taps) > _LARGEST:
            raise ValueError(f"{title}: kernel_size {taps} must have at most 2^30 elements")
        for name, flag in zip(cls._fields[3:], flags, strict=True):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{title}: {name} must be True or False, not {type(flag).__name__}")
        return cls(taps, strides, pads, *map(bool, flags))

    def windows(self, title: str, shape: Shape) -> tuple[Windows, Windows]:
        """Checks the image's shape, and gives the windows along its rows and its columns."""
        if len(shape) not in (3, 4):
            raise ValueError(
                f"{title}: x must be (batch, channels, height, width), or lack the batch, "
                f"not {shape}"
            )
        return self._along(title, 0, shape[-2]), self._along(title, 1, shape[-1])

    def _along(self, title: str, axis: int, size: int) -> Windows:
        (taps, stride, pad), name = (each[axis] for each in self[:3]), ("height", "width")[axis]
        if not 1 <= size <= _LARGEST - 2 * pad:
            raise ValueError(
                f"{title}: x's {name} must be from 1 to 2^30 with its padding, not {size}"
            )
        outputs = (size + 2 * pad - taps + (stride - 1) * self.ceil_mode) // stride + 1
        outputs = min(outputs, (size + pad - 1) // stride + 1)  # no window starts after the image
        if outputs < 1:
            raise ValueError(
                f"{title}: a window of {taps} does not fit x's {name} of {size}, "
                f"with a padding of {pad}"
            )
        # A lone window needs no more of a stride than takes the next one past the image.
        stride = min(stride, size + pad)
        return Windows(size, outputs, taps, stride, pad, pad * self.count_include_pad)
