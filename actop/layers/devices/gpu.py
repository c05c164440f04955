"""A GPU entry: one allocation, and a few lanes whose copies and products overlap each other's."""

import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import cupy
from cupy.cuda import runtime

from actop.arrays.library import Array, is_number
from actop.arrays.numpy_library import numpy_dtype
from actop.launch import interrupts
from actop.layers.algebra import runs_down
from actop.layers.devices import staging
from actop.layers.devices.work import LANES, Box, Operand, Work, piece_of

_HEADROOM = 2**28  # bytes left free for cuBLAS, and for kernels that are yet to be loaded
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_MULTIPROCESSOR_FLOPS = 3e11  # in float32

count = runtime.getDeviceCount


def free_bytes(ordinal: int) -> int:
    free: int = cupy.cuda.Device(ordinal).mem_info[0]
    return max(free - _HEADROOM, free // 2)


@functools.cache
def flops(ordinal: int, itemsize: int) -> float:
    """Roughly, in a second."""
    facts = cupy.cuda.Device(ordinal).attributes
    slower = facts["SingleToDoublePrecisionPerfRatio"] if itemsize == 8 else 1
    return float(facts["MultiProcessorCount"] * _MULTIPROCESSOR_FLOPS / slower)


class _Arena:
    """Not from CuPy's pool, which would keep it from other libraries after the call."""

    def __init__(self, ordinal: int, size: int, undo: ExitStack) -> None:
        try:
            address = runtime.malloc(size)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"GPU {ordinal} has no {size} bytes: lower device_memory") from None
        undo.callback(runtime.free, address)
        self._memory, self._used = cupy.cuda.UnownedMemory(address, size, None, ordinal), 0

    def take(self, size: int) -> Any:
        self._used += size
        return cupy.cuda.MemoryPointer(self._memory, self._used - size)


@dataclass
class _Piece:
    array: Array
    copies: list[Future[None]]
    users: int = 0


class _Shelf:
    """An operand's pieces on the GPU. The one that has been unused longest makes room."""

    def __init__(self, operand: Operand, dtype: str, slots: list[Any]) -> None:
        self._host, self._dtype, self._free = operand.array, numpy_dtype(dtype), slots
        self._pieces: dict[Box, _Piece] = {}
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, box: Box) -> Iterator[_Piece]:
        with self._lock:
            piece = self._pieces[box] = (
                self._pieces.pop(box) if box in self._pieces else self._upload(box)
            )
            piece.users += 1
        yield piece
        with self._lock:  # not after a failure, when a copy or a product may still be at it
            piece.users -= 1

    def _upload(self, box: Box) -> _Piece:
        if not self._free:
            unused = next(key for key, piece in self._pieces.items() if not piece.users)
            self._free.append(self._pieces.pop(unused).array.data)
        host = piece_of(self._host, box)
        if is_transposed := runs_down(host):  # the host copies along its own memory
            host = host.swapaxes(-1, -2)
        array = cupy.ndarray(host.shape, self._dtype, self._free.pop())
        copies = staging.start(host, array, is_upload=True)
        return _Piece(array.swapaxes(-1, -2) if is_transposed else array, copies)

    def settle(self) -> None:
        wait([copy for piece in self._pieces.values() for copy in piece.copies])


class GpuLane:
    def __init__(self, work: Work, ordinal: int, shelves: Sequence[_Shelf], arena: _Arena) -> None:
        self._work, self._ordinal, self._shelves = work, ordinal, shelves
        self._z, self._y, *self._inputs = map(arena.take, work.ending.rooms(work.block))
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def _sums(self, tile: Box) -> Array:
        return cupy.ndarray(tuple(map(len, tile)), self._work.ending.dtype, self._z)

    def add(self, tile: Box, term: tuple[Box, ...], *, is_first: bool) -> None:
        with cupy.cuda.Device(self._ordinal), self._stream, ExitStack() as loans:
            pairs = zip(self._shelves, term, strict=True)
            pieces = [loans.enter_context(shelf.lend(box)) for shelf, box in pairs]
            staging.complete([copy for piece in pieces for copy in piece.copies])
            arrays = [piece.array for piece in pieces]
            self._work.on_gpu(*arrays, self._sums(tile), beta=float(not is_first))
            self._stream.synchronize()

    def finish(self, tile: Box) -> None:
        ending, y = self._work.ending, self._sums(tile)
        dtype = ending.out.dtype.newbyteorder("=")
        with cupy.cuda.Device(self._ordinal), self._stream:
            if not (ending.epilogue.is_nothing and dtype == y.dtype):
                inputs = list(map(self._upload, ending.inputs(tile), self._inputs))
                z, y = y, cupy.ndarray(y.shape, dtype, self._y)
                ending.apply(z, inputs, y)
                self._stream.synchronize()
            staging.complete(staging.start(piece_of(ending.out, tile), y, is_upload=False))

    def _upload(self, host: Any, slot: Any) -> Any:
        if is_number(host):
            return host
        array = cupy.ndarray(host.shape, host.dtype.newbyteorder("="), slot)
        staging.complete(staging.start(host, array, is_upload=True))
        return array


@contextmanager
def lanes(work: Work, ordinal: int, memory: int) -> Iterator[list[GpuLane]]:
    """Each lane can hold a tile, and what `memory` leaves over keeps pieces for later ones."""
    number = min(LANES, memory // work.tile_bytes, work.tile_count)
    size, counts = number * work.tile_bytes, []
    for operand in work.operands:
        more = min(max(operand.kept - number, 0), (memory - size) // operand.room)
        size += more * operand.room
        counts.append(number + more)
    undo = ExitStack()
    try:
        with interrupts.postponed():
            undo.enter_context(cupy.cuda.Device(ordinal))
            arena = _Arena(ordinal, size, undo)
        shelves = [
            _Shelf(operand, work.dtype, [arena.take(operand.room) for _ in range(slots)])
            for operand, slots in zip(work.operands, counts, strict=True)
        ]
        for shelf in shelves:
            undo.callback(shelf.settle)
        yield [GpuLane(work, ordinal, shelves, arena) for _ in range(number)]
    finally:
        with interrupts.postponed():
            undo.close()
