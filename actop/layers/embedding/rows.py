"""One table in host memory, and the layouts in which other libraries pack its rows."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from actop.arrays.library import CPU
from actop.kernels.embedding.work import MOST_COLUMNS, Table
from actop.kernels.toolkit.coding import Coding
from actop.layers.quantizing import unpacked

Bytes: TypeAlias = NDArray[np.uint8]
PackedLayout: TypeAlias = Literal["fbgemm", "torch"]


def coding_in(layout: PackedLayout, bits: int) -> Coding:
    if layout not in ("fbgemm", "torch"):
        raise ValueError(f'layout must be "fbgemm" or "torch", not {layout!r}')
    return Coding(bits, "float32" if (layout, bits) == ("torch", 8) else "float16")


def check_width(name: str, width: int, bits: int) -> None:
    if not 0 < width <= MOST_COLUMNS:
        raise ValueError(f"{name} must have 1 to {MOST_COLUMNS} columns, not {width}")
    if bits == 4 and width % 2:
        raise ValueError(f"{name} has {width} columns, and 4-bit codes need an even number")


@np.errstate(all="ignore")
def check_scales(name: str, first: int, rows: PackedRows, layout: PackedLayout) -> None:
    """Refuses scales that no quantizer makes, which are codes read in the wrong layout.

    `rows` start at row `first` of the table with this name.
    """
    bits, (scale, bias) = rows.coding.bits, rows.scale_and_bias().astype(np.float64).T
    # Rounding the bias of a constant row upward leaves a negative scale, but only one this small.
    is_sound = np.isfinite(scale + bias) & (-scale * (2**bits - 1) <= abs(bias) * 2**-9)
    for row in np.flatnonzero(~is_sound)[:1]:
        advice = 'If each row starts with its scale and bias, pass layout="fbgemm"'
        if layout == "fbgemm":
            advice = (
                "If each row ends with its scale and bias, as from FBGEMM's FloatToFused operators "
                'and PyTorch\'s prepack, pass layout="torch"'
            )
        if bits == 8:
            advice += (
                ". If 8-bit rows end with them in float16, pass np.roll(rows, 4, axis=1) "
                'with layout="fbgemm"'
            )
        raise ValueError(
            f"row {first + row} of {name} has the scale {scale[row]:.3g} and the bias "
            f'{bias[row]:.3g} when read with bits={bits} and layout="{layout}": they must be '
            f"finite, and the scale not negative. {advice}"
        )


class PackedRows(NamedTuple):
    """A table on the host. Each array has a row of bytes for each table row, at any stride."""

    coding: Coding
    codes: Bytes
    affine: Bytes  # the scale and then the bias

    @classmethod
    def empty(cls, coding: Coding, rows: int, width: int) -> PackedRows:
        """Scales stay beside their codes: apart, lookups took up to a third longer."""
        pair = coding.pair_bytes
        packed = np.empty((rows, pair + width * coding.bits // 8), np.uint8)
        return cls(coding, packed[:, pair:], packed[:, :pair])

    @classmethod
    def within(cls, packed: Bytes, bits: int, layout: PackedLayout) -> PackedRows:
        """Views of packed rows."""
        coding = coding_in(layout, bits)
        pair = coding.pair_bytes
        if layout == "fbgemm":
            return cls(coding, packed[:, pair:], packed[:, :pair])
        return cls(coding, packed[:, :-pair], packed[:, -pair:])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.coding.bits

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.affine.nbytes

    @property
    def device(self) -> int:
        return CPU

    @property
    def table(self) -> Table:
        places = (n for a in (self.codes, self.affine) for n in (a.ctypes.data, a.strides[0]))
        return Table(self.coding, *self.shape, *places)

    def part(self, rows: slice) -> PackedRows:
        return PackedRows(self.coding, self.codes[rows], self.affine[rows])

    def put(self, rows: slice, part: PackedRows) -> None:
        self.codes[rows], self.affine[rows] = part.codes, part.affine

    def scale_and_bias(self) -> NDArray[Any]:
        """(rows, 2)"""
        return np.ascontiguousarray(self.affine).view(self.coding.affine)

    def values(self) -> NDArray[np.float32]:
        scale, bias = np.hsplit(self.scale_and_bias().astype(np.float32), 2)
        values: NDArray[np.float32] = unpacked(self.codes, self.coding.bits) * scale + bias
        return values
