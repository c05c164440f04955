"""GPU memory of actop's own, for data that must serve every array library."""

import contextlib
import weakref
from typing import Any

from numpy.typing import NDArray

from actop.launch.cuda.driver import Gpu, call


class Memory:
    """A block that is freed with this object. Host arrays must be contiguous."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self.size = gpu, size
        with gpu.current():
            self.address = int(call("cuMemAlloc", size))
        weakref.finalize(self, _free, gpu, self.address).atexit = False

    def fill(self, byte: int, stream: int) -> None:
        with self._gpu.current():
            call("cuMemsetD8Async", self.address, byte, self.size, stream)

    def write(self, array: NDArray[Any], offset: int = 0) -> None:
        """Waits for the copy."""
        with self._gpu.finished_on(None) as stream:
            call(
                "cuMemcpyHtoDAsync", self.address + offset, array.ctypes.data, array.nbytes, stream
            )

    def read(self, array: NDArray[Any], offset: int = 0, stream: int | None = None) -> None:
        """Waits for the copy, and so for all that is before it in `stream`."""
        with self._gpu.finished_on(stream) as own:
            call("cuMemcpyDtoHAsync", array.ctypes.data, self.address + offset, array.nbytes, own)


def _free(gpu: Gpu, address: int) -> None:
    """The driver first waits for the kernels that are under way."""
    with contextlib.suppress(RuntimeError), gpu.current():  # a reset has freed it already
        call("cuMemFree", address)
