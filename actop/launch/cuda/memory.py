"""GPU memory of actop's own, for data that must serve every array library."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from actop.launch.cuda.driver import Gpu, call

_MOST_KEPT = 2**26  # bytes of scratch, between calls


class Memory:
    """A block of GPU memory that is freed with this object. Host arrays must be contiguous."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self.size = gpu, size
        with gpu.current():
            self.address = int(call("cuMemAlloc", size))
        weakref.finalize(self, _free, gpu, self.address).atexit = False

    def fill(self, byte: int, stream: int) -> None:
        with self._gpu.current():
            call("cuMemsetD8Async", self.address, byte, self.size, stream)

    def write(self, array: NDArray[Any], offset: int = 0) -> None:
        """Copies an array to the GPU, and waits for the copy."""
        with self._gpu.finished_on(None) as stream:
            call(
                "cuMemcpyHtoDAsync", self.address + offset, array.ctypes.data, array.nbytes, stream
            )

    def read(self, array: NDArray[Any], offset: int = 0, stream: int | None = None) -> None:
        """Copies to the host, and waits for the copy and all that precedes it in `stream`."""
        with self._gpu.finished_on(stream) as own:
            call("cuMemcpyDtoHAsync", array.ctypes.data, self.address + offset, array.nbytes, own)


@functools.cache
def _pool(gpu: Gpu) -> Any:
    """Makes a memory pool, since the default one releases its memory whenever the host waits."""
    from cuda.bindings import driver

    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    pool = call("cuMemPoolCreate", properties)
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(_MOST_KEPT))
    return pool


@contextlib.contextmanager
def scratch(gpu: Gpu, size: int, stream: int) -> Iterator[int]:
    """Allocates memory for the kernels that the block puts on this stream.

    A graph that captures them gets memory of its own, which CuPy's pool would not give it.
    """
    with gpu.current():
        address = call("cuMemAllocFromPoolAsync", size, _pool(gpu), stream)
        try:
            yield int(address)
        finally:
            call("cuMemFreeAsync", address, stream)


def _free(gpu: Gpu, address: int) -> None:
    """Frees a block. The driver first waits for the kernels that are under way."""
    with contextlib.suppress(RuntimeError), gpu.current():  # a reset has freed it already
        call("cuMemFree", address)
