"""`EmbeddingTables`, as users call it."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from actop.arrays.imports import is_compiling
from actop.arrays.library import CPU
from actop.kernels.embedding.work import Mode
from actop.kernels.toolkit.coding import Coding
from actop.layers.activation import ActivationLike
from actop.layers.embedding import quantizing
from actop.layers.embedding.borrowed import Borrowed
from actop.layers.embedding.gpu_rows import GpuRows
from actop.layers.embedding.lookup import look_up
from actop.layers.embedding.rows import (
    Bytes,
    PackedLayout,
    PackedRows,
    check_scales,
    check_width,
    coding_in,
)
from actop.layers.given import Given, device_number, device_text, given
from actop.layers.quantizing import chunks
from actop.ops.lookup import TableSet

FORMAT_VERSION = 1
Held: TypeAlias = PackedRows | GpuRows
_SAMPLES, _SAMPLE_ROWS = 16, 16  # runs of rows whose scales are checked, and the rows in each


class _State(NamedTuple):
    """All that depends on where the rows lie, so that it is replaced in one step."""

    held: tuple[Held, ...]
    table_set: TableSet
    borrowed: Borrowed

    @classmethod
    def of(cls, held: Sequence[Held]) -> "_State":
        table_set = TableSet("EmbeddingTables", [rows.table for rows in held], held[0].device)
        return cls(tuple(held), table_set, Borrowed(held))


class EmbeddingTables:
    """Tables of 4- or 8-bit rows, from `quantize` or `from_packed`, all looked up in one call.

    A value is code * scale + bias, with a scale and a bias for each row. `len` counts the tables.
    """

    def __init__(self, _held: Sequence[Held] = ()) -> None:
        if not _held or not all(isinstance(rows, PackedRows | GpuRows) for rows in _held):
            raise TypeError("make EmbeddingTables with its quantize or its from_packed")
        self._state = _State.of(_held)

    def _current(self) -> _State:
        state = self._state
        if state.borrowed.tensors and state.borrowed.has_moved():
            self._state = state = _State.of(state.borrowed.found_again())
        return state

    @property
    def _held(self) -> tuple[Held, ...]:
        return self._current().held

    @classmethod
    def quantize(cls, tables: Iterable[Any], bits: int | Sequence[int] = 4) -> Self:
        """Makes tables from float matrices, on the matrices' device.

        `bits` is 4 or 8, or one for each table. A few rows are read at a time, so a matrix may be
        memory-mapped.

        A row's bias is its minimum, and its scale `(maximum - bias) / (2^bits - 1)`, or 1 if that
        is 0. Both are float16. Every value is held to within one step, which is the row's range
        over `2^bits - 1`, or 6e-8 if that is more. Where rounding the bias and scale to nearest
        would miss that, they are rounded outward. A constant row is held as closely as float16
        allows.

        Raises:
            ValueError: If a value is NaN or infinite, or a row cannot be held to within a step.
                Such a row is beyond float16's range, or its own range is under about a thousandth
                of its minimum, as in [5001, 5001.01].
        """
        held = []
        for name, matrix, own in _each_given(tables, bits):
            check_width(name, matrix.shape[1], own)
            rows = _empty(Coding(own, "float16"), matrix.shape, matrix.device)
            for part, quantized in quantizing.quantized_parts(name, matrix, own):
                rows.put(part, quantized)
            held.append(rows)
        return cls(held)

    @classmethod
    def from_packed(
        cls, tables: Iterable[Any], bits: int | Sequence[int], layout: PackedLayout = "fbgemm"
    ) -> Self:
        """Makes tables from unpadded uint8 (rows, bytes) in the layout `"fbgemm"` or `"torch"`.

        On the CPU nothing is copied if each row's bytes are contiguous, so a memory-mapped table
        may be larger than memory. The rows follow a tensor that `share_memory_()` moves, and torch
        refuses to resize its storage.

        Raises:
            ValueError: If a sample of about 256 rows has a negative scale, or a scale or bias that
                is not finite, as about every second row has in the wrong layout. The tiny negative
                scale that rounding gives a constant row is accepted.
        """
        return cls([_unpacked(*each, layout) for each in _each_given(tables, bits)])

    def __call__(
        self,
        indices: Any,
        offsets: Any,
        weights: Any = None,
        *,
        mode: Mode = "sum",
        features: Sequence[int] | None = None,
        activation: ActivationLike = None,
        dtype: Any = "float32",
        check: bool = True,
        out: Any = None,
    ) -> Any:
        """Pools each bag of rows, and returns (samples, the sum of the features' widths).

        Args:
            indices: int32 or int64, on the tables' device. The result has their array type. Index
                -1 is a pruned row: it reads zeros, and counts in a mean.
            offsets: int32 or int64, from 0 to the count of indices. With B samples, the bag of
                feature f and sample b is `indices[offsets[f*B + b] : offsets[f*B + b + 1]]`.
            weights: A factor for each index. They need `mode="sum"`.
            mode: `"sum"`, `"mean"`, or `"none"`, which gives a row for each index and needs tables
                of one width. An empty bag is 0 before the activation.
            features: The table that each feature reads, such as `[0, 1, 1]`. By default each table
                is one feature.
            activation: What to apply to the pooled rows, as for `linear`.
            dtype: Any of the four float types. If `out` is given, its type decides.
            check: Whether a bad index or offset raises. Checking waits for a GPU.
            out: The array to write the result to.
        """
        arguments = indices, offsets, weights, mode, features, activation, dtype, check, out
        if type(indices) is not np.ndarray and is_compiling():
            from actop.interop.torch.dynamo import outside_graph

            return outside_graph(self._look_up, *arguments)
        return look_up(self._current().table_set, *arguments)

    def _look_up(self, *arguments: Any) -> Any:
        return look_up(self._current().table_set, *arguments)

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return f"<actop.EmbeddingTables: {len(self)}, of {self.nbytes:,} bytes, on {self.device}>"

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each table's (rows, width)."""
        return tuple(rows.shape for rows in self._held)

    @property
    def bits(self) -> tuple[int, ...]:
        """Each table's bits for a value, 4 or 8."""
        return tuple(rows.coding.bits for rows in self._held)

    @property
    def nbytes(self) -> int:
        """The bytes that all the tables take."""
        return sum(rows.nbytes for rows in self._held)

    @property
    def device(self) -> str:
        """The device that holds the tables, as a string that `to` takes."""
        return device_text(self._held[0].device)

    def dequantize(self, table: int) -> NDArray[np.float32]:
        """Returns one table's values, as a new float32 NumPy array."""
        rows = self._table(table)
        values = np.empty(rows.shape, np.float32)
        for part in chunks(*rows.shape):
            values[part] = rows.part(part).values()
        return values

    def packed(self, table: int, layout: PackedLayout = "fbgemm") -> Bytes:
        """Returns a copy of one table as FBGEMM or PyTorch packs it, as a NumPy array.

        PyTorch's float32 scales stay float32 until FBGEMM's layout is asked for. That rounds them,
        and quantizes anew any row that would move by more than a step.
        """
        rows = self._table(table)
        coding = coding_in(layout, rows.coding.bits)
        packed = np.empty((rows.shape[0], rows.table.code_bytes + coding.pair_bytes), np.uint8)
        target = PackedRows.within(packed, coding.bits, layout)
        for part in chunks(*rows.shape):
            own = rows.part(part)
            target.put(part, quantizing.converted(f"table {table}", part.start, own, coding))
        return packed

    def to(self, device: Any) -> Self:
        """Returns a copy on `"cpu"`, or on a GPU such as `"cuda:0"`."""
        number = device_number(device)
        return type(self)([_copy(rows, number) for rows in self._held])

    def _table(self, table: int) -> Held:
        if not -len(self) <= operator.index(table) < len(self):
            raise IndexError(f"there is no table {table} among {len(self)}")
        return self._held[table]

    def __getstate__(self) -> dict[str, Any]:
        """Each table in a layout that holds it exactly."""
        layouts: list[PackedLayout] = [
            "fbgemm" if rows.coding.affine == "float16" else "torch" for rows in self._held
        ]
        tables = [
            {"bits": self.bits[i], "layout": layout, "rows": self.packed(i, layout)}
            for i, layout in enumerate(layouts)
        ]
        return {"format_version": FORMAT_VERSION, "device": self.device, "tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"these tables have format {version}, and need a later actop")
        device = device_number(state["device"])
        stored = (PackedRows.within(t["rows"], t["bits"], t["layout"]) for t in state["tables"])
        EmbeddingTables.__init__(self, [_copy(rows, device) for rows in stored])


def _each_given(tables: Iterable[Any], bits: Any) -> list[tuple[str, Given, int]]:
    if len(getattr(tables, "shape", ())) == 2:
        raise TypeError("tables must be a list of matrices: for one table, pass [table]")
    matrices = [
        given(f"table {place}", table, ": pass a list of tables")
        for place, table in enumerate(tables)
    ]
    each = list(bits) if np.ndim(bits) else [bits] * len(matrices)
    if not matrices:
        raise ValueError("there must be at least one table")
    if len(each) != len(matrices) or any(own not in (4, 8) for own in each):
        raise ValueError(
            f"bits must be 4 or 8, or one for each of {len(matrices)} tables: {bits!r}"
        )
    if len({matrix.device for matrix in matrices}) > 1:
        raise ValueError("the tables must share a device")
    pairs = enumerate(zip(matrices, each, strict=True))
    return [(f"table {place}", matrix, int(own)) for place, (matrix, own) in pairs]


def _unpacked(name: str, matrix: Given, bits: int, layout: PackedLayout) -> Held:
    coding, (count, size) = coding_in(layout, bits), matrix.shape
    if matrix.dtype != "uint8":
        raise TypeError(f"{name} must be packed as uint8, not {matrix.dtype}")
    if size <= coding.pair_bytes:
        raise ValueError(f"{name} has {size} bytes in a row: no more than its scale and bias take")
    check_width(name, width := (size - coding.pair_bytes) * 8 // bits, bits)
    for first in range(0, count, max(_SAMPLE_ROWS, count // _SAMPLES)):
        sample = matrix.read(slice(first, min(first + _SAMPLE_ROWS, count)))
        check_scales(name, first, PackedRows.within(sample, bits, layout), layout)
    if matrix.device == CPU and (packed := matrix.read(slice(None))).strides[1] == 1:
        return PackedRows.within(packed, bits, layout)
    rows = _empty(coding, (count, width), matrix.device)
    for part in chunks(count, width):
        rows.put(part, PackedRows.within(matrix.read(part), bits, layout))
    return rows


def _empty(coding: Coding, shape: tuple[int, ...], device: int) -> Held:
    rows, width = shape
    return (
        PackedRows.empty(coding, rows, width)
        if device == CPU
        else GpuRows(coding, rows, width, device)
    )


def _copy(rows: Held, device: int) -> Held:
    copy = _empty(rows.coding, rows.shape, device)
    for part in chunks(rows.shape[0], rows.shape[1] // 16 + 1):  # bytes alone need no conversion
        copy.put(part, rows.part(part))
    return copy
