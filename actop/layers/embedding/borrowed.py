"""Tables that are views of a tensor's memory.

Holding a tensor does not hold its memory: `share_memory_()`, which sending it to another process
also calls, copies the storage and frees the old bytes under any NumPy view of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays.imports import has_instance
from actop.interop.route import library_of
from actop.launch.native.arrays import storage_spans
from actop.layers.embedding.gpu_rows import GpuRows
from actop.layers.embedding.rows import Bytes, PackedRows


class Borrowed:
    """Notes where the storage behind some tables lies, and finds their rows after it has moved."""

    def __init__(self, held: Sequence[PackedRows | GpuRows]) -> None:
        self._held = held
        owners = {i: _owner(r.codes) for i, r in enumerate(held) if isinstance(r, PackedRows)}
        self._places = [i for i, own in owners.items() if has_instance([own], "torch", "Tensor")]
        self.tensors = tuple(owners[place] for place in self._places)
        if self.tensors:
            library_of(self.tensors)  # whose import tells generated code how to read tensors
            self._spans = storage_spans.call(self.tensors)

    def has_moved(self) -> bool:
        """Whether any of `tensors`, which must not be empty, has other memory now."""
        return bool(storage_spans.call(self.tensors) != self._spans)

    def found_again(self) -> list[PackedRows | GpuRows]:
        """Views the tables in the memory that their tensors have now."""
        held: list[Any] = list(self._held)
        starts = np.frombuffer(self._spans, np.int64)[::2].tolist()
        for place, tensor, start in zip(self._places, self.tensors, starts, strict=True):
            memory = tensor.new_empty(0).byte().set_(tensor.untyped_storage()).numpy()
            coding, *arrays = held[place]
            held[place] = PackedRows(coding, *(_within(memory, each, start) for each in arrays))
        return held


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _within(memory: Bytes, view: Bytes, start: int) -> Bytes:
    """The counterpart in `memory` of a view of the memory that began at the address `start`."""
    offset = view.ctypes.data - start if view.size else 0
    return np.ndarray(view.shape, np.uint8, memory, offset, view.strides)
