"""What the kernels need to know about the processor that they are compiled for."""

import functools
from pathlib import Path
from typing import NamedTuple

from actop.functor.precision import Precision
from actop.launch import jit

CACHE_LINE = 64  # bytes
_MOST_CACHE_BYTES = 32 * 2**20


class Processor(NamedTuple):
    name: str
    is_x86: bool
    vector_bytes: int
    converts_float16: bool
    has_fma: bool  # on x86
    has_avx2: bool

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.bits


@functools.cache
def processor() -> Processor:
    triple, name, listed = jit.target()
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    is_x86 = triple.startswith("x86_64")
    vector_bytes = (
        64 if "avx512f" in features else 32 if "avx" in features or "avx2" in features else 16
    )
    converts = "f16c" in features or triple.startswith(("aarch64", "arm64"))
    return Processor(name, is_x86, vector_bytes, converts, "fma" in features, "avx2" in features)


@functools.cache
def last_cache_bytes() -> int:
    """Gives the bytes of last-level cache that a call can count on.

    A larger cache serves many cores. With 300 MB, bypassing it was still quicker from 32 MB on.
    """
    try:
        paths = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        size = max(int(path.read_text().strip().removesuffix("K")) * 1024 for path in paths)
    except (OSError, ValueError):
        return _MOST_CACHE_BYTES
    return min(size, _MOST_CACHE_BYTES)
