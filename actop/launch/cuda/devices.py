"""The GPUs of this process, and the kernels that are loaded on each."""

import functools

from actop.launch import jit
from actop.launch.cuda import compiler, driver

_loaded: dict[tuple[int, str], int] = {}  # handles, by GPU and kernel


@functools.cache
def gpu(ordinal: int) -> driver.Gpu:
    """Gives the GPU with this ordinal, or raises a RuntimeError that says what is missing."""
    compiler.version()
    with jit.indivisible():
        return driver.Gpu(ordinal)


def loaded(ordinal: int, source: compiler.Source) -> int:
    """Gives the handle of a kernel on a GPU, compiled or read from the cache on first use."""
    key, device = (ordinal, source.key), gpu(ordinal)
    if key not in _loaded:
        with jit.indivisible():
            image = compiler.cubin(source, device.capability, device.driver_version)
            _loaded[key] = _loaded.get(key) or device.load(*image)
    return _loaded[key]
