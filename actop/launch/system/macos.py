"""macOS, which answers through sysctl. Its kinds of core are numbered from the quickest."""

import ctypes
import os

from actop.launch.system.posix import System

_CACHES = "hw.l3cachesize", "hw.perflevel0.l2cachesize", "hw.l2cachesize"


def _sysctl(name: str) -> bytes:
    """Gives a value's bytes, or none if this Mac lacks it."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    arguments = name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0)
    return b"" if ctypes.CDLL(None).sysctlbyname(*arguments) else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


class MacOs(System):
    def last_cache_bytes(self) -> int | None:
        return next(filter(None, map(_number, _CACHES)), None)

    def core_limits(self) -> dict[str, int]:
        """An efficiency core takes several times as long over its share, and the rest wait.

        A user who names a count of threads gets that many all the same.
        """
        kinds = (f"hw.perflevel{number}" for number in range(_number("hw.nperflevels")))
        quick = (kind for kind in kinds if not _sysctl(f"{kind}.name").startswith(b"Efficiency"))
        cores = sum(_number(f"{kind}.logicalcpu") for kind in quick)
        is_named = "NUMBA_NUM_THREADS" in os.environ or "OMP_NUM_THREADS" in os.environ
        return {"the performance cores": cores} if cores and not is_named else {}
