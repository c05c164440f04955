"""What actop makes of this system's answers, and of imitations of macOS's and Windows'."""

import ctypes
import errno
import os
import struct
import sys
from types import SimpleNamespace

import pytest

import actop
from actop.launch import cache
from actop.launch.cpu import tuning
from actop.launch.system import macos, system, windows
from tests.support import script

M2_PRO = {
    "hw.nperflevels": 2,
    "hw.perflevel0.name": "Performance",
    "hw.perflevel0.logicalcpu": 6,
    "hw.perflevel0.l2cachesize": 2**24,
    "hw.perflevel1.name": "Efficiency",
    "hw.perflevel1.logicalcpu": 4,
    "hw.l2cachesize": 2**22,
}
INTEL_MAC = {"hw.l3cachesize": 6 * 2**20, "hw.l2cachesize": 2**18}


@pytest.mark.guest
def test_this_system_tells_its_memory_and_its_cache():
    assert 2**28 < system.memory_bytes() < 2**48
    size = system.last_cache_bytes()
    assert 2**16 < size < 2**32 if size else sys.platform == "linux"  # where /sys may be hidden


@pytest.mark.parametrize(
    ("values", "cores", "cache_bytes"),
    [
        (M2_PRO, [6], 2**24),
        (
            M2_PRO | {"hw.perflevel0.name": "Super", "hw.perflevel1.name": "Performance"},
            [10],
            2**24,
        ),
        (INTEL_MAC, [], 6 * 2**20),
        ({}, [], None),
    ],
)
def test_a_macs_cores_and_cache(values, cores, cache_bytes, monkeypatch):
    def sysctlbyname(name, value, size, *_):
        if (known := values.get(name.decode())) is None:
            return -1
        content = f"{known}\0".encode() if isinstance(known, str) else struct.pack("i", known)
        value.raw, size[0] = content, len(content)
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert macos.MacOs().last_cache_bytes() == cache_bytes
    assert list(macos.MacOs().core_limits().values()) == cores
    monkeypatch.setenv("OMP_NUM_THREADS", "10")
    assert not macos.MacOs().core_limits()


def test_the_largest_cache_on_windows(monkeypatch):
    class Record(ctypes.Structure):  # with the union's CACHE_DESCRIPTOR, padded to its 16 bytes
        _fields_ = (
            *(("mask", ctypes.c_uint64), ("relationship", ctypes.c_int), ("_", ctypes.c_int)),
            *(("level", ctypes.c_uint8), ("ways", ctypes.c_uint8), ("line", ctypes.c_uint16)),
            *(("size", ctypes.c_uint32), ("type", ctypes.c_int64)),
        )

    sizes = [(0, 2**30), (2, 2**15), (2, 12 * 2**20), (2, 2**20)]
    content = b"".join(Record(relationship=kind, size=size) for kind, size in sizes)

    def describe(records, size):
        size[0] = len(content)
        return records and ctypes.memmove(records, content, len(content))

    kernel32 = SimpleNamespace(GetLogicalProcessorInformation=describe)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: kernel32)
    assert windows.Windows().last_cache_bytes() == 12 * 2**20


@pytest.mark.parametrize(
    ("own", "every", "cores"), [(0b1010, 255, 2), (-1, -1, None), (-2, -1, 63)]
)
def test_the_affinity_on_windows(own, every, cores, monkeypatch):
    module = SimpleNamespace(GetCurrentProcess=int, GetProcessAffinityMask=lambda _: (own, every))
    monkeypatch.setitem(sys.modules, "win32process", module)
    assert windows.Windows().affinity() == cores


def test_the_memory_on_windows(monkeypatch):
    status = SimpleNamespace(GlobalMemoryStatusEx=lambda: {"TotalPhys": 2**33, "AvailPhys": 2**30})
    monkeypatch.setitem(sys.modules, "win32api", status)
    assert windows.Windows().memory_bytes() == 2**33


USER, STRANGER, SYSTEM, USERS = "S-1-5-21-7-1001", "S-1-5-21-7-1002", "S-1-5-18", "S-1-5-32-545"
ALLOW, DENY, FULL, MODIFY, READ = 0, 1, 0x1F01FF, 0x1301BF, 0x1200A9


@pytest.mark.parametrize(
    ("owner", "entries", "is_private"),
    [
        (USER, [(ALLOW, FULL, USER), (ALLOW, FULL, SYSTEM), (ALLOW, READ, USERS)], True),
        ("S-1-5-32-544", [(ALLOW, FULL, "S-1-3-4"), (DENY, FULL, USERS)], True),
        (USER, [(ALLOW, FULL, "S-1-15-3-1024")], True),
        (USER, [(ALLOW, FULL, USER), (ALLOW, MODIFY, USERS)], False),
        (STRANGER, [(ALLOW, FULL, USER)], False),
        (USER, None, False),
    ],
)
def test_who_may_write_to_the_cache_on_windows(owner, entries, is_private, monkeypatch, tmp_path):
    def entry(place):
        kind, mask, who = entries[place]
        return (kind, 3), mask, who

    rights = entries and SimpleNamespace(GetAceCount=entries.__len__, GetAce=entry)
    descriptor = SimpleNamespace(
        GetSecurityDescriptorOwner=lambda: owner, GetSecurityDescriptorDacl=lambda: rights
    )
    security = SimpleNamespace(
        TOKEN_QUERY=8,
        TokenUser=1,
        ACCESS_ALLOWED_ACE_TYPE=ALLOW,
        OWNER_SECURITY_INFORMATION=1,
        DACL_SECURITY_INFORMATION=4,
        OpenProcessToken=lambda *_: None,
        GetTokenInformation=lambda *_: (USER, 0),
        GetFileSecurity=lambda *_: descriptor,
        ConvertSidToStringSid=str,
    )
    monkeypatch.setitem(sys.modules, "win32process", SimpleNamespace(GetCurrentProcess=int))
    monkeypatch.setitem(sys.modules, "win32security", security)
    monkeypatch.setattr(cache, "system", windows.Windows())
    monkeypatch.setenv("ACTOP_CACHE_DIR", str(tmp_path))
    cache.store("name", b"code")
    assert (cache.load("name") == b"code") is (cache.problem() is None) is is_private


def test_a_folder_that_refuses_a_file_is_asked_once(monkeypatch, tmp_path):
    """Windows says that the folder can be written to, which makes `tempfile` try again."""
    attempts = []

    def refuse(path, *_, **__):
        attempts.append(path)
        assert len(attempts) <= 2
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setenv("ACTOP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(
        sys.modules["tempfile"], "_os", SimpleNamespace(**vars(os) | {"name": "nt"})
    )
    assert cache.fetch("name", lambda: b"code") == b"code"
    assert "denied" in cache.problem()


def test_the_tuner_sees_a_spinning_thread_by_a_coarse_clock(monkeypatch):
    now, tick, idle_from = [0.0], 1 / 64, 0.2
    clock = SimpleNamespace(
        sleep=lambda seconds: now.append(now[-1] + seconds),
        process_time=lambda: min(now[-1], idle_from) // tick * tick,
    )
    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(tuning, "system", windows.Windows())
    tuning.settle()
    assert idle_from <= now[-1] < 2 * idle_from


@pytest.mark.skipif(actop.get_num_threads() < 2, reason="needs two cores")
@pytest.mark.guest
def test_tensors_run_on_torchs_threads_even_if_numba_has_no_openmp():
    script(
        """
        import actop, torch
        from actop.launch.cpu import driver, workers
        torch.set_num_threads(2)
        x = torch.linspace(-4, 4, 2**21)
        torch.testing.assert_close(actop.tanh(x), x.tanh())
        assert driver.gate.launches and driver.gate.torchs_for

        import ctypes, threading, time
        from actop.launch.cpu import team, tuning
        def threads_of_a_launch():
            found = set()
            def note(*_):
                found.add(threading.get_ident())
                time.sleep(0.05)
            callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(note)
            function = ctypes.cast(callback, ctypes.c_void_p).value
            time.sleep(0.3)  # after a stall, launches keep to actop's own pool for a while
            tuning.forced(function, torch.get_num_threads(), 2, team.TORCHS_POOL)(b"", 2)
            return found - {threading.get_ident()}
        (other,) = threads_of_a_launch()
        assert other not in workers.idents
        torch.set_num_threads(3)  # which is more than actop may wake
        actop.set_num_threads(2)
        assert threads_of_a_launch() & {*workers.idents}
        """,
        NUMBA_THREADING_LAYER="workqueue",
        OMP_NUM_THREADS="3",
    )
