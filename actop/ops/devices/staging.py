"""Transfers in chunks: the host fills one pinned buffer while the bus empties the other."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from actop.arrays.library import Array
from actop.launch.job import ceil_div
from actop.ops.devices.copies import Copy

CHUNK = 2**24  # bytes


def event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


class _Pinned:
    def __init__(self) -> None:
        self.memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(CHUNK), 0)
        self.moved = event()  # when the bus has done with it

    def like(self, chunk: Array, dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(self.memory, dtype, chunk.size).reshape(chunk.shape)


class Staging:
    """One entry's streams and buffers, on the current GPU."""

    copy: Copy

    def __init__(self) -> None:
        self.up, self.compute = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        # An epilogue runs on this one, and must not wait for all the blocks of the next tile.
        self.down = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._buffers = deque([_Pinned(), _Pinned()])

    def _next_buffer(self) -> _Pinned:
        self._buffers.rotate()
        self._buffers[0].moved.synchronize()
        return self._buffers[0]

    def upload(self, host: Array, device: Array) -> None:
        """`device` is C-ordered and decides the dtype. The compute stream waits for it."""
        for chunk, address in _chunks(host, device.itemsize, device.data.ptr):
            buffer = self._next_buffer()
            self.copy(chunk, stage := buffer.like(chunk, device.dtype))
            ends, kind = (address, buffer.memory.ptr), runtime.memcpyHostToDevice
            runtime.memcpyAsync(*ends, stage.nbytes, kind, self.up.ptr)
            buffer.moved.record(self.up)
        self.compute.wait_event(buffer.moved)

    def download(self, device: Array, host: Array) -> None:
        """Copies to the host. Each chunk is on the bus while the one before is copied out."""
        earlier = None
        for chunk, address in _chunks(host, device.itemsize, device.data.ptr):
            buffer = self._next_buffer()
            stage = buffer.like(chunk, device.dtype)
            ends, kind = (buffer.memory.ptr, address), runtime.memcpyDeviceToHost
            runtime.memcpyAsync(*ends, stage.nbytes, kind, self.down.ptr)
            buffer.moved.record(self.down)
            if earlier:
                self._copy_out(*earlier)
            earlier = buffer, stage, chunk
        self._copy_out(buffer, stage, chunk)

    def _copy_out(self, buffer: _Pinned, stage: Array, chunk: Array) -> None:
        buffer.moved.synchronize()
        self.copy(stage, chunk)


def _chunks(host: Array, itemsize: int, address: int) -> Iterator[tuple[Array, int]]:
    """Parts that are each one stretch of a C-ordered copy at `address`."""
    row = host.size // len(host) * itemsize
    if row > CHUNK:
        for index, part in enumerate(host):
            yield from _chunks(part, itemsize, address + index * row)
        return
    step = ceil_div(len(host), ceil_div(len(host), CHUNK // row))
    for index in range(0, len(host), step):
        yield host[index : index + step], address + index * row


idle: defaultdict[int, list[Staging]] = defaultdict(list)  # by GPU; pinning memory is slow


@contextmanager
def borrowed(ordinal: int, copy: Copy) -> Iterator[Staging]:
    """Nothing is under way on its streams afterwards."""
    try:
        staging = idle[ordinal].pop()
    except IndexError:
        staging = Staging()
    staging.copy = copy
    try:
        yield staging
    finally:
        for stream in (staging.up, staging.compute, staging.down):
            stream.synchronize()
        idle[ordinal].append(staging)
