"""Windows, which answers through pywin32."""

import ctypes
import signal
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actop.launch.system.posix import System

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: what the record describes, and a cache's size.
_RECORD, _OF_A_CACHE = struct.Struct("8xI8xI8x"), 2
# The system, the administrators, and two that stand for a file's owner.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
_OF_AN_APP = "S-1-15-"  # whose rights count only where its user has them too
# To write, append, delete a child, delete, change the rights or the owner; and the generic two.
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000


class Windows(System):
    cpu_clock_tick = 1 / 64

    def last_cache_bytes(self) -> int | None:
        describe = ctypes.CDLL("kernel32").GetLogicalProcessorInformation  # which pywin32 lacks
        describe(None, size := ctypes.pointer(ctypes.c_uint32(0)))
        if not describe(records := ctypes.create_string_buffer(size[0]), size):
            return None
        sizes = (each for kind, each in _RECORD.iter_unpack(records.raw) if kind == _OF_A_CACHE)
        return max(sizes, default=None)

    def memory_bytes(self) -> int:
        import win32api

        return win32api.GlobalMemoryStatusEx()["TotalPhys"]

    def affinity(self, thread: int = 0) -> int | None:
        """A mask covers only 64 cores, so one that has all of those is no limit."""
        import win32process

        own, every = win32process.GetProcessAffinityMask(win32process.GetCurrentProcess())
        return None if own == every else (own & 2**64 - 1).bit_count()

    def replace_handler(self, number: int, handler: Callable[..., Any]) -> None:
        signal.signal(number, handler)

    def is_private(self, folder: Path) -> bool:
        import win32process
        import win32security as security

        try:
            process = win32process.GetCurrentProcess()
            token = security.OpenProcessToken(process, security.TOKEN_QUERY)
            user, _ = security.GetTokenInformation(token, security.TokenUser)
            parts = security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION
            descriptor = security.GetFileSecurity(str(folder), parts)
            if (rights := descriptor.GetSecurityDescriptorDacl()) is None:  # so anyone may write
                return False
            entries = list(map(rights.GetAce, range(rights.GetAceCount())))
        except (security.error, NotImplementedError) as error:  # as for a conditional right
            raise OSError(f"cannot tell who may write to {folder}: {error}") from None
        writers = [descriptor.GetSecurityDescriptorOwner()]
        for (kind, _), mask, *_, who in entries:
            if kind == security.ACCESS_ALLOWED_ACE_TYPE and mask & _WRITING:
                writers.append(who)
        others = {security.ConvertSidToStringSid(each) for each in writers if each != user}
        return all(name in _TRUSTED or name.startswith(_OF_AN_APP) for name in others)

    def yield_function(self) -> Any:
        return ctypes.CDLL("kernel32").SwitchToThread

    def linked(self, extension: str, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(f"{name}.dll")  # a loaded library is found by its name
