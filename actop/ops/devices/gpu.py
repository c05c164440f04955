"""A GPU entry: one allocation, and one thread that keeps the bus and the GPU busy together."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import cupy
from cupy.cuda import runtime

from actop.arrays.library import Array, is_number
from actop.arrays.numpy_library import NUMPY, numpy_dtype
from actop.launch import interrupts
from actop.ops.devices import staging
from actop.ops.devices.copies import Copy
from actop.ops.devices.staging import Staging
from actop.ops.devices.work import SLOTS, Box, HostOperand, Work, piece_of
from actop.ops.product.matrices import runs_down

_QUEUED = 3  # terms; more could not be called off, and fewer would let the GPU run dry
_HEADROOM = 2**28  # bytes left free for cuBLAS, and for kernels that are yet to be loaded
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_MULTIPROCESSOR_FLOPS = 3e11  # in float32

count = runtime.getDeviceCount


def free_bytes(ordinal: int) -> int:
    free: int = cupy.cuda.Device(ordinal).mem_info[0]
    return max(free - _HEADROOM, free // 2)


@functools.cache
def peak_flops(ordinal: int, itemsize: int) -> float:
    """A rough count of the operations that a GPU does in a second."""
    facts = cupy.cuda.Device(ordinal).attributes
    slower = facts["SingleToDoublePrecisionPerfRatio"] if itemsize == 8 else 1
    return float(facts["MultiProcessorCount"] * _MULTIPROCESSOR_FLOPS / slower)


class _Arena:
    """An entry's one allocation. CuPy's pool would keep it from other libraries afterwards."""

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
    used: Any = None  # the event after the last term that read it


class _Shelf:
    """An operand's pieces on the GPU. The one that has been unused longest makes room."""

    def __init__(self, operand: HostOperand, dtype: str, pointers: list[Any]) -> None:
        self._host, self._dtype, self._free = operand.array, numpy_dtype(dtype), pointers
        self._pieces: dict[Box, _Piece] = {}

    def get(self, box: Box, link: Staging) -> _Piece:
        self._pieces[box] = self._pieces.pop(box) if box in self._pieces else self._new(box, link)
        return self._pieces[box]

    def _new(self, box: Box, link: Staging) -> _Piece:
        if not self._free:
            oldest = self._pieces.pop(next(iter(self._pieces)))
            link.up.wait_event(oldest.used)
            self._free.append(oldest.array.data)
        host = piece_of(self._host, box)
        if is_transposed := runs_down(NUMPY.layout(host)):  # the host copies along its own memory
            host = host.swapaxes(-1, -2)
        array = cupy.ndarray(host.shape, self._dtype, self._free.pop())
        link.upload(host, array)
        return _Piece(array.swapaxes(-1, -2) if is_transposed else array)


@dataclass
class _Shared:
    """What the slots share."""

    work: Work
    ordinal: int
    link: Staging
    shelves: Sequence[_Shelf]
    queued: deque[Any]  # an event for each of the last terms
    pool: Any  # for a term's scratch


class GpuSlot:
    def __init__(self, entry: _Shared, arena: _Arena) -> None:
        self._entry, self._work, self._link = entry, entry.work, entry.link
        self._z, self._y, *self._inputs = map(arena.take, self._work.ending.rooms(self._work.block))
        self._summed: Any = None  # an event

    def _sums(self, tile: Box) -> Array:
        return cupy.ndarray(tuple(map(len, tile)), self._work.ending.dtype, self._z)

    def add(self, tile: Box, term: tuple[Box, ...], *, is_first: bool) -> None:
        entry, link = self._entry, self._link
        with cupy.cuda.Device(entry.ordinal), link.compute:
            pieces = [shelf.get(box, link) for shelf, box in zip(entry.shelves, term, strict=True)]
            if len(entry.queued) == _QUEUED:
                entry.queued.popleft().synchronize()
            arrays = [piece.array for piece in pieces]
            with cupy.cuda.using_allocator(entry.pool.malloc):
                self._work.on_gpu(tile, *arrays, self._sums(tile), beta=float(not is_first))
            self._summed = link.compute.record(staging.event())
        entry.queued.append(self._summed)
        for piece in pieces:
            piece.used = self._summed

    def wait(self) -> None:
        if self._summed:
            self._summed.synchronize()

    def finish(self, tile: Box) -> None:
        """Runs on the stream for downloads, so as not to queue behind the next tile's terms."""
        ending, y, link = self._work.ending, self._sums(tile), self._link
        dtype = ending.out.dtype.newbyteorder("=")
        with cupy.cuda.Device(self._entry.ordinal), link.down:
            if not (ending.epilogue.is_nothing and dtype == y.dtype):
                inputs = list(map(self._upload, ending.inputs(tile), self._inputs))
                link.down.wait_event(link.up.record(staging.event()))
                z, y = y, cupy.ndarray(y.shape, dtype, self._y)
                ending.apply(z, inputs, y)
            link.download(y, piece_of(ending.out, tile))

    def _upload(self, host: Any, pointer: Any) -> Any:
        if is_number(host):
            return host
        self._link.upload(
            host, array := cupy.ndarray(host.shape, host.dtype.newbyteorder("="), pointer)
        )
        return array


@contextmanager
def slots(work: Work, ordinal: int, memory: int, copy: Copy) -> Iterator[list[GpuSlot]]:
    """Makes a GPU's slots, each for a tile. What `memory` leaves keeps pieces for later tiles."""
    memory -= work.scratch
    number = min(SLOTS, memory // work.tile_bytes)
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
            undo.callback((pool := cupy.cuda.MemoryPool()).free_all_blocks)
            link = undo.enter_context(staging.borrowed(ordinal, copy))
        shelves = [
            _Shelf(operand, work.dtype, [arena.take(operand.room) for _ in range(kept)])
            for operand, kept in zip(work.operands, counts, strict=True)
        ]
        entry = _Shared(work, ordinal, link, shelves, deque(), pool)
        yield [GpuSlot(entry, arena) for _ in range(number)]
    finally:
        with interrupts.postponed():
            undo.close()
