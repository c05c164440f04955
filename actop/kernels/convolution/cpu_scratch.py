"""What the CPU's two convolution kernels share: their blocks of work, and a thread's scratch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actop.codegen.builder import I32, Code, Int
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.launch.cpu.processor import CACHE_LINE


class Blocks(NamedTuple):
    """How each group's share of an array is cut."""

    whole: Box
    block: Box
    groups: Any

    def emit_find(self, code: Code, number: Int) -> tuple[Int, Box, Box]:
        """Finds a block's group, first indices and extents. Channels count fastest."""
        first, group = list(self.block), number
        for axis in (CHANNEL, COLUMN, ROW, IMAGE):
            number, index = code.divmod(number, self.whole[axis].ceil_div(self.block[axis]))
            first[axis] *= index
            if axis == CHANNEL:
                number, group = code.divmod(number, self.groups)
        extents = map(Int.min, self.block, map(Int.__sub__, self.whole, first))
        return group, Box._make(first), Box._make(extents)


def clear(code: Code, address: Int, size: Int) -> None:
    code.call_word("memset", address, I32(0), size)


def scratch(thread: CpuThread[Any], sizes: Sequence[Int]) -> list[Int]:
    """Allocates aligned buffers, each with room for a vector that starts at its last byte.

    The first two are zeroed, or spare lanes would meet stray subnormals, which are slow.
    """
    offsets = [thread.code.integer(0)]
    for size in sizes:
        offsets.append(offsets[-1] + (size + 2 * CACHE_LINE - 1 & -CACHE_LINE))
    start = thread.scratch(offsets[-1])
    clear(thread.code, start, offsets[2])
    return [start + offset for offset in offsets[:-1]]
