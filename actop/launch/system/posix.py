"""What actop asks of an operating system, with the answers that POSIX gives."""

import ctypes
import os
import stat
from pathlib import Path
from typing import Any


class System:
    cpu_clock_tick = 0.0  # seconds by which `time.process_time` may lag

    def last_cache_bytes(self) -> int | None:
        return None

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def core_limits(self) -> dict[str, int]:
        """Gives the fixed limits on how many cores are worth using, by their reasons."""
        return {}

    def affinity(self) -> int | None:
        """Counts the cores that the calling thread may run on."""
        return None

    def was_forked(self) -> bool:
        """Tells whether this process began as a fork, perhaps before actop was imported."""
        return False

    def is_private(self, folder: Path) -> bool:
        """Tells whether only this user and the administrator can write to a folder."""
        status = folder.stat()
        is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (0, os.geteuid()) and not is_open

    def yield_function(self) -> Any:
        """Gives the C function that offers the calling thread's core to another thread."""
        return ctypes.CDLL(None).sched_yield

    def linked(self, extension: str, name: str) -> ctypes.CDLL:
        """Opens the library of this name that a loaded extension module's file is linked to."""
        return ctypes.CDLL(extension)  # whose dependencies are searched too
