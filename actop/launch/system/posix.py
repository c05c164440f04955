"""What actop asks of an operating system, with the answers that POSIX gives."""

import ctypes
import functools
import os
import signal
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

_SIGACTION_BYTES = 256  # more than any system's structure


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class System:
    cpu_clock_tick = 0.0  # seconds by which `time.process_time` may lag

    def last_cache_bytes(self) -> int | None:
        return None

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def core_limits(self) -> dict[str, int]:
        """Gives the fixed limits on how many cores are worth using, by their reasons."""
        return {}

    def affinity(self, thread: int = 0) -> int | None:
        """Counts the cores that a thread may run on: by its native id, or else the calling one."""
        return None

    def was_forked(self) -> bool:
        """Tells whether this process began as a fork, perhaps before actop was imported."""
        return False

    def running_on(self, cores: set[int]) -> AbstractContextManager[None]:
        """Gives the calling thread this affinity for a block, unless it is empty."""
        return nullcontext()

    def openmp_cores(self, library: ctypes.CDLL) -> set[int]:
        """Gives the cores that a library's OpenMP binds threads to, if new ones inherit that."""
        return set()

    def end_openmp_team(self, library: ctypes.CDLL) -> None:
        """Ends the calling thread's team in a library's OpenMP, if a fork would break it."""

    def replace_handler(self, number: int, handler: Callable[..., Any]) -> None:
        """Changes a signal's handler in Python, and keeps any in C, such as faulthandler's."""
        sigaction, action = _libc().sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
        sigaction(number, None, action)
        try:
            signal.signal(number, handler)
        finally:
            sigaction(number, action, None)

    def is_private(self, folder: Path) -> bool:
        """Tells whether only this user and the administrator can write to a folder."""
        status = folder.stat()
        is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (0, os.geteuid()) and not is_open

    def yield_function(self) -> Any:
        """Gives the C function that offers the calling thread's core to another thread."""
        return _libc().sched_yield

    def linked(self, extension: str, name: str) -> ctypes.CDLL:
        """Opens the library of this name that a loaded extension module's file is linked to."""
        return ctypes.CDLL(extension)  # whose dependencies are searched too
