"""The entries of `devices=`: which there are, what each may hold, and running work on them."""

import numbers
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np

from actop.arrays.imports import needing_cupy
from actop.arrays.library import CPU, Array
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.cuda.devices import gpu
from actop.ops.devices import scheduler
from actop.ops.devices.copies import copy_for
from actop.ops.devices.work import SLOTS, Box, Slot, Work, piece_of

TILES = 8  # for each entry, so that they can end together
LEAST_BYTES = 2**22  # that a tile is cut to for that
_CPU_TILE, _GPU_TILE = 2**26, 2**28  # bytes
# Rough speeds, which only decide whether the CPU joins the GPUs.
_LANE_FLOPS = 5e9  # that a product gets from one lane of a core's vectors
_LATENCY = 1e-3  # seconds, of any call through a GPU
_CPU_BYTES = 5e9  # a second, that one core reads or copies
_MEMORY_BYTES, _BUS_BYTES = 60e9, 35e9  # the most for all cores: in a product; on the way to a GPU


class Entry(NamedTuple):
    device: int
    memory: int  # the most bytes that it may hold


class Sharer(Protocol):
    """Cuts one checked call into tiles."""

    def cost(self) -> tuple[float, float, int]:
        """The call's operations, the bytes that it moves, and the size of a real sum."""

    def work(self, found: Sequence[Entry]) -> Work: ...


def check(title: str, devices: Any, device_memory: Any) -> None:
    """Checks all about the arguments that does not depend on the machine."""
    if devices is None:
        raise ValueError(f"{title}: device_memory is for a call with devices")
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
    """The entries, with the CPU's first. Those on one GPU share what is free there."""
    check(title, devices, device_memory)
    for ordinal in (ordinals := {0} if devices == "all" else set(devices) - {"cpu"}):
        try:
            gpu(min(int(ordinal), 2**31 - 1))
        except RuntimeError as error:
            raise RuntimeError(f"{title}: there is no GPU {ordinal} to use: {error}") from None
    if ordinals:
        with needing_cupy():  # the imports of these two elsewhere then find them loaded
            from actop.ops.devices.gpu import count, free_bytes
            from actop.ops.product import cublas  # noqa: F401
    listed = range(count()) if devices == "all" else devices
    places = sorted(CPU if each == "cpu" else int(each) for each in listed)
    free = {place: sys.maxsize if place == CPU else free_bytes(place) for place in set(places)}
    most = sys.maxsize if device_memory is None else int(device_memory)
    return [Entry(place, min(most, free[place] // places.count(place))) for place in places]


def worthwhile(entries: list[Entry], flops: float, moved: float, itemsize: int) -> list[Entry]:
    """Leaves the CPU out if its cores would gain more by feeding the GPUs than by multiplying."""
    gpus = [entry for entry in entries if entry.device != CPU]
    if len(gpus) in (0, len(entries)):
        return entries
    from actop.ops.devices.gpu import peak_flops

    peak = sum(peak_flops(each, itemsize) for each in {e.device for e in gpus})
    threads = get_num_threads()
    on_cpu = flops / (threads * processor().vector_bytes / itemsize * _LANE_FLOPS)
    on_cpu += moved / min(threads * _CPU_BYTES, _MEMORY_BYTES)

    def on_gpus(cores: int) -> float:
        return _LATENCY + max(flops / peak, moved / min(cores * _CPU_BYTES, _BUS_BYTES))

    return entries if 1 / on_cpu + 1 / on_gpus(len(gpus)) > 1 / on_gpus(threads) else gpus


def tile_bytes(entries: Sequence[Entry]) -> int:
    """What a tile should take at most. A CPU's are smaller, so that it can soon be called off."""
    most = _CPU_TILE if entries[0].device == CPU else _GPU_TILE
    return min(most, *(entry.memory // SLOTS for entry in entries))


def check_room(title: str, smallest_tile: int, entries: Sequence[Entry]) -> None:
    if smallest_tile > (memory := min(entry.memory for entry in entries)):
        raise ValueError(
            f"{title}: the smallest tile needs a device_memory of {smallest_tile} bytes, "
            f"and an entry has {memory}"
        )


class CpuSlot:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._sums: Array = None

    @np.errstate(all="ignore")  # as in a kernel
    def add(self, tile: Box, term: tuple[Box, ...], *, is_first: bool) -> None:
        pairs = zip(self._work.operands, term, strict=True)
        value = self._work.on_cpu(tile, *[piece_of(operand.array, box) for operand, box in pairs])
        if is_first:
            self._sums = value
        else:
            self._sums += value

    def wait(self) -> None:
        pass

    @np.errstate(all="ignore")
    def finish(self, tile: Box) -> None:
        ending, sums, self._sums = self._work.ending, self._sums, None
        ending.apply(sums, ending.inputs(tile), piece_of(ending.out, tile))


def run(work: Work, entries: Sequence[Entry]) -> None:
    """Runs the work. Each GPU gets its memory before any tile starts, and always gives it back."""
    copy = copy_for([entry.device for entry in entries])
    with ExitStack() as stack:
        slots: list[Sequence[Slot]] = [[CpuSlot(work)] for e in entries if e.device == CPU]
        for entry in entries[len(slots) :]:
            from actop.ops.devices.gpu import slots as gpu_slots

            slots.append(stack.enter_context(gpu_slots(work, *entry, copy)))
        scheduler.share(work.tiles, slots)
