"""From floats to codes and back, for a table's rows and a weight's groups alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from actop.layers.given import Given

Floats = NDArray[np.floating[Any]]
_CHUNK = 2**18  # elements that are converted at a time


def chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK // width)
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def float_parts(matrix: Given) -> Iterator[tuple[slice, Floats]]:
    """Reads a few rows at a time, as float32 or float64."""
    dtype = np.float32 if matrix.dtype in ("float16", "bfloat16", "float32") else np.float64
    for part in chunks(*matrix.shape):
        yield part, matrix.read(part).astype(dtype, order="C", copy=False)


class Levels(NamedTuple):
    """A scale and a bias for each row, and which rows those cannot hold to within a step."""

    scale: Floats
    bias: Floats
    missed: NDArray[np.intp]

    @classmethod
    @np.errstate(all="ignore")  # a row that overflows is missed
    def of(cls, x: Floats, bits: int, dtype: str, least_step: float) -> "Levels":
        """A step counts as at least `least_step`."""
        top, low, high, far = 2**bits - 1, x.min(axis=1), x.max(axis=1), np.array(np.inf, dtype)
        bias = low.astype(dtype)
        scale = ((high - bias) / top).astype(dtype)
        # Rounded to nearest, these can leave an end of a narrow row out of reach. Outward, never.
        is_missed = ~_are_held(low, high, scale, bias, top)
        bias = np.where(is_missed & (bias > low), np.nextafter(bias, -far), bias)
        scale = (exact := (high - bias) / top).astype(dtype)
        scale = np.where(is_missed & (scale < exact), np.nextafter(scale, far), scale)
        missed = np.flatnonzero(~_are_held(low, high, scale, bias, top, least_step))
        scale[scale == 0] = 1
        return cls(scale, bias, missed)

    @np.errstate(all="ignore")
    def codes(self, x: Floats, bits: int) -> NDArray[np.uint8]:
        levels = x - self.bias[:, None].astype(x.dtype)
        levels /= self.scale[:, None].astype(x.dtype)
        return np.rint(levels, out=levels).clip(0, 2**bits - 1, out=levels).astype(np.uint8)


def _are_held(
    low: Floats, high: Floats, scale: Floats, bias: Floats, top: int, least_step: float = 0.0
) -> Any:
    """Whether every value of a row is within a step. A constant row need only be in range."""
    low, high, scale, bias = (each.astype(np.float64) for each in (low, high, scale, bias))
    worst = np.maximum.reduce([abs(scale) / 2, bias - low, high - (bias + top * scale)])
    return np.isfinite(worst) & (
        (worst <= np.maximum((high - low) / top, least_step)) | (low == high)
    )


def packed(codes: Any, bits: int) -> Any:
    """Puts an even number of codes in each row into bytes."""
    return codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes


def unpacked(data: Any, bits: int) -> Any:
    """Gives the codes in rows of bytes, which may be CuPy's."""
    shape = *data.shape[:-1], data.shape[-1] * 8 // bits
    return np.stack([data & 15, data >> 4], axis=-1).reshape(shape) if bits == 4 else data
