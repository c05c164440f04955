"""A CPU kernel's working memory, and the status by which a kernel says that it got none."""

from actop.codegen.builder import Code, Int
from actop.launch.cpu.processor import CACHE_LINE
from actop.launch.cpu.status import OUT_OF_MEMORY


def take(code: Code, size: Int, most_on_stack: int = 0) -> Int:
    """The address of `size` bytes, aligned to a cache line, which last until the kernel returns."""
    start = code.allocate(size + CACHE_LINE, lambda: code.give(OUT_OF_MEMORY), most_on_stack)
    return start + CACHE_LINE & -CACHE_LINE
