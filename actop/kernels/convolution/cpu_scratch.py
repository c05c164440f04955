"""What the CPU's two kernels share: their blocks of work, and a thread's scratch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actop.codegen.builder import I32, Code, Int
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box
from actop.kernels.toolkit.cpu_scratch import take
from actop.launch.cpu.processor import CACHE_LINE


class Blocks(NamedTuple):
    """How each group's share of an array is cut."""

    whole: Box
    block: Box
    groups: Any

    def emit_find(self, code: Code, number: Int) -> tuple[Int, Box, Box]:
        """(the group, the first indices, the extents) of a block. Channels count fastest."""
        first, group = list(self.block), number
        for axis in (CHANNEL, COLUMN, ROW, IMAGE):
            number, index = code.divmod(number, self.whole[axis].ceil_div(self.block[axis]))
            first[axis] *= index
            if axis == CHANNEL:
                number, group = code.divmod(number, self.groups)
        extents = (
            n.min(whole - at) for n, whole, at in zip(self.block, self.whole, first, strict=True)
        )
        return group, Box._make(first), Box._make(extents)


def clear(code: Code, address: Int, size: Int) -> None:
    code.call_word("memset", address, I32(0), size)


def scratch(code: Code, sizes: Sequence[Int], cleared: int) -> list[Int]:
    """An aligned address for each size, with room for a vector that starts at its last byte.

    The first few are cleared, since spare lanes would otherwise meet stray subnormals, which are
    slow.
    """
    offsets = [code.integer(0)]
    for size in sizes:
        offsets.append(offsets[-1] + (size + 2 * CACHE_LINE - 1 & -CACHE_LINE))
    start = take(code, offsets[-1])
    clear(code, start, offsets[cleared])
    return [start + offset for offset in offsets[:-1]]
