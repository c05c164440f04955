"""What a back end provides."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from actop.launch.job import Grid, Tiling
from actop.launch.kernel import Kernel

Queue: TypeAlias = Callable[[], int]
"""Asked at each launch: on a GPU, for the stream; on the CPU, for the most threads to use."""

Run: TypeAlias = Callable[[tuple[float, ...], tuple[Any, ...], Queue], object]
"""A launch, given parameters, operands (NumPy arrays, tensors or addresses) and a queue."""


class Backend(Protocol):
    has_approximate_instructions: bool
    streaming_bytes: float  # a result this large is stored past the caches

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling: ...

    def bind(self, kernel: Kernel, words: list[int], size: int, *, resizable: bool) -> Run:
        """Compiles if need be. A resizable launch takes its length from its first operand."""
        ...
