"""From floats to a table's rows, with a float16 scale and bias for each."""

from collections.abc import Iterator

import numpy as np

from actop.kernels.toolkit.coding import Coding
from actop.layers.embedding.rows import PackedRows
from actop.layers.given import Given
from actop.layers.quantizing import Floats, Levels, float_parts, packed

_SMALLEST_STEP = float(np.finfo(np.float16).smallest_subnormal)


def quantized_parts(name: str, matrix: Given, bits: int) -> Iterator[tuple[slice, PackedRows]]:
    """A few rows at a time."""
    return ((part, _quantize(name, part.start, x, bits)) for part, x in float_parts(matrix))


def _quantize(name: str, first: int, x: Floats, bits: int) -> PackedRows:
    """`x` is float32 or float64, and starts at row `first` of the table with this name."""
    levels = Levels.of(x, bits, "float16", _SMALLEST_STEP)
    for row in levels.missed[:1]:
        if not np.isfinite(x[row]).all():
            raise ValueError(f"row {first + row} of {name} holds NaN or infinity")
        raise ValueError(
            f"row {first + row} of {name} spans {x[row].min():.9g} to {x[row].max():.9g}, which a "
            f"float16 scale and bias cannot hold to within one of {2**bits} levels: shift or "
            "rescale it"
        )
    affine = np.stack([levels.scale, levels.bias], axis=1).view(np.uint8)
    return PackedRows(Coding(bits, "float16"), packed(levels.codes(x, bits), bits), affine)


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
