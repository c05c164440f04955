"""What a back end provides."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from actop.launch.job import Grid, Tiling
from actop.launch.kernel import Kernel

Queue: TypeAlias = Callable[[], int]
"""Asked at each launch: on a GPU, for the stream; on the CPU, for the most threads to use."""

Run: TypeAlias = Callable[[tuple[float, ...], tuple[Any, ...], int, Queue], object]
"""A launch, given (parameters, operands, columns, queue).

An operand is a NumPy array, a tensor or an address. `columns`, unless zero, is a new length for a
launch that was planned on a single row.
"""


class Backend(Protocol):
    has_approximate_instructions: bool
    streaming_bytes: float  # a result this large is stored past the caches

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling: ...

    def bind(self, kernel: Kernel, words: list[int], size: int) -> Run:
        """Compiles if need be."""
        ...
