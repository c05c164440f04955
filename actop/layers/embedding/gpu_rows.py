"""One table in a GPU's memory: all its codes, and then all its scales and biases."""

import numpy as np

from actop.kernels.embedding.gpu_steps import MOST_ROWS, UNIT
from actop.kernels.embedding.work import Table
from actop.kernels.toolkit.coding import Coding
from actop.launch.cuda.devices import gpu
from actop.launch.cuda.memory import Memory
from actop.launch.job import ceil_div
from actop.layers.embedding.rows import PackedRows


def padded_bytes(width: int, bits: int) -> int:
    """The bytes that a row's codes take on a GPU."""
    return ceil_div(width, UNIT) * UNIT * bits // 8


class GpuRows:
    """A table on a GPU, with the methods of `PackedRows` that copy rows in and out."""

    def __init__(self, coding: Coding, rows: int, width: int, device: int) -> None:
        if rows > MOST_ROWS:
            raise ValueError(f"on a GPU a table may have {MOST_ROWS} rows, not {rows}")
        self.coding, self.shape, self.device = coding, (rows, width), device
        self._strides = size, pair = padded_bytes(width, coding.bits), coding.pair_bytes
        self.nbytes, held = rows * (size + pair), max(rows, 1)  # a bad index reads the first row
        self._memory, self._starts = Memory(gpu(device), held * (size + pair)), (0, held * size)
        codes, affine = (self._memory.address + start for start in self._starts)
        self.table = Table(coding, rows, width, codes, size, affine, pair)

    def part(self, rows: slice) -> PackedRows:
        codes, affine = arrays = [
            np.empty((rows.stop - rows.start, n), "u1") for n in self._strides
        ]
        for array, start, stride in zip(arrays, self._starts, self._strides, strict=True):
            self._memory.read(array, start + rows.start * stride)
        return PackedRows(self.coding, codes[:, : self.table.code_bytes], affine)

    def put(self, rows: slice, part: PackedRows) -> None:
        for array, start, stride in zip(part[1:], self._starts, self._strides, strict=True):
            padded = np.zeros((len(array), stride), np.uint8)
            padded[:, : array.shape[1]] = array
            self._memory.write(padded, start + rows.start * stride)
