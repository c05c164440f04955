"""Copies between host arrays and a GPU, in chunks through pinned buffers.

One thread moves about 5 GB/s into a pinned buffer, a tenth of what the bus takes. So each GPU has
a pool of copiers, which stay between calls, each with its own buffer and stream.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from actop.arrays.library import Array
from actop.launch.cpu.limits import get_num_threads

CHUNK = 2**22  # bytes
MOST_COPIERS = 12


class _Copier(threading.local):
    @functools.cached_property
    def stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    @functools.cached_property
    def buffer(self) -> Any:
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(CHUNK), 0)

    def move(self, chunk: Array, dtype: np.dtype[Any], address: int, *, is_upload: bool) -> None:
        stage = np.frombuffer(self.buffer, dtype, chunk.size).reshape(chunk.shape)
        ends = address, self.buffer.ptr
        if is_upload:
            np.copyto(stage, chunk, casting="unsafe")
            runtime.memcpyAsync(*ends, stage.nbytes, runtime.memcpyHostToDevice, self.stream.ptr)
            self.stream.synchronize()
        else:
            runtime.memcpyAsync(
                *ends[::-1], stage.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
            )
            self.stream.synchronize()
            np.copyto(chunk, stage)


_copier = _Copier()


@functools.cache
def pool(ordinal: int) -> ThreadPoolExecutor:
    threads = min(max(get_num_threads(), 2), MOST_COPIERS)
    return ThreadPoolExecutor(threads, "actop-copier", runtime.setDevice, (ordinal,))


def _chunks(host: Array, itemsize: int, address: int) -> Iterator[tuple[Array, int]]:
    """Parts that are each one stretch of a C-ordered copy at `address`."""
    row = host.size // len(host) * itemsize
    if row > CHUNK:
        for index, part in enumerate(host):
            yield from _chunks(part, itemsize, address + index * row)
        return
    step = -(-len(host) // -(-len(host) // (CHUNK // row)))
    for index in range(0, len(host), step):
        yield host[index : index + step], address + index * row


def start(host: Array, device: Array, *, is_upload: bool) -> list[Future[None]]:
    """`device` is C-ordered, and decides the dtype."""
    submit, dtype = pool(device.data.device_id).submit, device.dtype
    return [
        submit(_copier.move, chunk, dtype, address, is_upload=is_upload)
        for chunk, address in _chunks(host, dtype.itemsize, device.data.ptr)
    ]


def complete(copies: Sequence[Future[None]]) -> None:
    """Raises only when none is still under way."""
    wait(copies)
    for copy in copies:
        copy.result()
