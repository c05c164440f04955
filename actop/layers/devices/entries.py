"""The entries of `devices=`: which there are, what each may hold, and running work on them."""

import numbers
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from actop.arrays.library import CPU, Array
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.cuda.backend import gpu
from actop.layers.devices import scheduler
from actop.layers.devices.work import Box, Lane, Work, piece_of
from actop.layers.libraries import load

_LANE_FLOPS = 5e9  # that BLAS gets from one lane of a core's vectors
_STAGING = 25e9  # bytes a second, between pageable memory and a GPU
_HOPELESS = 4  # a CPU this many times slower than the GPUs gains less than it takes from them


class Entry(NamedTuple):
    device: int
    memory: int  # the most bytes that it may hold


def check(title: str, devices: Any, device_memory: Any) -> None:
    """All that does not depend on the machine."""
    expected = f'{title}: devices must be "all", or a list of GPU numbers and "cpu"'
    if not isinstance(devices, Sequence):
        raise TypeError(f"{expected}, not {type(devices).__name__}")
    is_list = not isinstance(devices, str) and all(
        each == "cpu" if isinstance(each, str) else _is_count(each) for each in devices
    )
    if not (devices and (is_list or devices == "all")):
        raise ValueError(f"{expected}, not {devices!r}")
    if device_memory is not None and not _is_count(device_memory):
        kind = ValueError if isinstance(device_memory, numbers.Integral) else TypeError
        raise kind(f"{title}: device_memory must be a whole number of bytes, not {device_memory!r}")


def _is_count(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Integral) and int(value) >= 0


def find(title: str, devices: Any, device_memory: int | None) -> list[Entry]:
    """The CPU's come first. Entries on one GPU share what is free there."""
    check(title, devices, device_memory)
    for ordinal in [0] if devices == "all" else set(devices) - {"cpu"}:
        try:
            gpu(min(int(ordinal), 2**31 - 1))
        except RuntimeError as error:
            raise RuntimeError(f"{title}: there is no GPU {ordinal} to use: {error}") from None
    listed = range(load("devices.gpu").count()) if devices == "all" else devices
    places = sorted(CPU if each == "cpu" else int(each) for each in listed)
    free = {
        place: sys.maxsize if place == CPU else load("devices.gpu").free_bytes(place)
        for place in set(places)
    }
    most = sys.maxsize if device_memory is None else int(device_memory)
    return [Entry(place, min(most, free[place] // places.count(place))) for place in places]


def worthwhile(entries: list[Entry], flops: float, moved: float, itemsize: int) -> list[Entry]:
    """Without the CPU, if it would only take the cores that feed the GPUs."""
    gpus = [entry for entry in entries if entry.device != CPU]
    if len(gpus) in (0, len(entries)):
        return entries
    peak = sum(load("devices.gpu").flops(each, itemsize) for each in {e.device for e in gpus})
    on_cpu = flops / (get_num_threads() * processor().vector_bytes / itemsize * _LANE_FLOPS)
    return gpus if on_cpu > _HOPELESS * max(flops / peak, moved / _STAGING) else entries


class CpuLane:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._sums: Array = None

    def add(self, tile: Box, term: tuple[Box, ...], *, is_first: bool) -> None:
        pairs = zip(self._work.operands, term, strict=True)
        value = self._work.on_cpu(*[piece_of(operand.array, box) for operand, box in pairs])
        if is_first:
            self._sums = value
        else:
            self._sums += value

    def finish(self, tile: Box) -> None:
        ending, sums, self._sums = self._work.ending, self._sums, None
        ending.apply(sums, ending.inputs(tile), piece_of(ending.out, tile))


def run(work: Work, entries: Sequence[Entry]) -> None:
    """Every GPU has its memory before any tile starts, and gives it back whatever happens."""
    with ExitStack() as stack:
        lanes: list[Sequence[Lane]] = [
            [CpuLane(work)]
            if entry.device == CPU
            else stack.enter_context(load("devices.gpu").lanes(work, *entry))
            for entry in entries
        ]
        # On the caller's thread, a product finds the pools and the limits that the user set up.
        scheduler.share(work.tiles, lanes, caller_works=entries[0].device == CPU)
