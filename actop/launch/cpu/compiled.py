"""The machine code of each kernel, compiled or read from the cache once per process."""

from functools import partial

from actop.launch import jit
from actop.launch.cpu import loops
from actop.launch.kernel import Kernel

FLAT_TILE = 64  # threads divide a single row at multiples of this many columns

_addresses: dict[str, int] = {}


def address(kernel: Kernel) -> int:
    key = kernel.key
    with jit.lock:
        if key not in _addresses:
            _addresses[key] = jit.function(key, partial(loops.build, kernel))
    return _addresses[key]
