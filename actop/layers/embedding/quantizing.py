"""From floats to codes, with a float16 scale and bias for each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actop.kernels.embedding.work import Coding
from actop.layers.embedding.given import Given
from actop.layers.embedding.rows import PackedRows, chunks

Floats = NDArray[np.floating[Any]]
_SMALLEST_STEP = float(np.finfo(np.float16).smallest_subnormal)


def quantized_parts(name: str, matrix: Given, bits: int) -> Iterator[tuple[slice, PackedRows]]:
    """A few rows at a time."""
    dtype = np.float32 if matrix.dtype in ("float16", "bfloat16", "float32") else np.float64
    for part in chunks(*matrix.shape):
        x: Any = matrix.read(part).astype(dtype, order="C", copy=False)
        yield part, _quantize(name, part.start, x, bits)


@np.errstate(all="ignore")  # a row that overflows is refused
def _quantize(name: str, first: int, x: Floats, bits: int) -> PackedRows:
    """`x` is float32 or float64, and starts at row `first` of the table with this name."""
    top, low, high = 2**bits - 1, x.min(axis=1), x.max(axis=1)
    bias = low.astype(np.float16)
    scale = ((high - bias) / top).astype(np.float16)
    # Rounded to nearest, these can leave an end of a narrow row out of reach. Outward, they cannot.
    is_missed = ~_are_held(low, high, scale, bias, top)
    bias = np.where(is_missed & (bias > low), np.nextafter(bias, np.float16(-np.inf)), bias)
    scale = (exact := (high - bias) / top).astype(np.float16)
    scale = np.where(is_missed & (scale < exact), np.nextafter(scale, np.float16(np.inf)), scale)
    for row in np.flatnonzero(~_are_held(low, high, scale, bias, top, _SMALLEST_STEP))[:1]:
        if not np.isfinite(x[row]).all():
            raise ValueError(f"row {first + row} of {name} holds NaN or infinity")
        raise ValueError(
            f"row {first + row} of {name} spans {low[row]:.9g} to {high[row]:.9g}, which a float16 "
            f"scale and bias cannot hold to within one of {top + 1} levels: shift or rescale it"
        )
    scale[scale == 0] = 1
    levels = x - bias[:, None].astype(x.dtype)
    levels /= scale[:, None].astype(x.dtype)
    codes = np.rint(levels, out=levels).clip(0, top, out=levels).astype(np.uint8)
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return PackedRows(
        Coding(bits, "float16"), codes, np.stack([scale, bias], axis=1).view(np.uint8)
    )


def _are_held(
    low: Floats, high: Floats, scale: Floats, bias: Floats, top: int, least_step: float = 0.0
) -> Any:
    """Whether every value of a row is within a step, which counts as at least `least_step`.

    A constant row need only be in range.
    """
    low, high, scale, bias = (each.astype(np.float64) for each in (low, high, scale, bias))
    worst = np.maximum.reduce([abs(scale) / 2, bias - low, high - (bias + top * scale)])
    return np.isfinite(worst) & (
        (worst <= np.maximum((high - low) / top, least_step)) | (low == high)
    )


@np.errstate(all="ignore")
def converted(name: str, first: int, rows: PackedRows, coding: Coding) -> PackedRows:
    """Gives rows another dtype of scale and bias. One that would move a level is coded anew."""
    if rows.coding == coding:
        return rows
    given = rows.scale_and_bias()
    rounded = given.astype(coding.affine)
    codes, affine = rows.codes.copy(), rounded.view(np.uint8)
    shift, level = abs(rounded - given) @ [2**coding.bits - 1, 1], abs(given[:, 0])
    if (is_moved := ~(np.isfinite(shift) & ((shift <= level) | (level == 0)))).any():
        anew = _quantize(name, first, np.where(is_moved[:, None], rows.values(), 0), coding.bits)
        codes[is_moved], affine[is_moved] = anew.codes[is_moved], anew.affine[is_moved]
    return PackedRows(coding, codes, affine)
