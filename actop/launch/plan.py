"""What planning a call leaves behind, and what it asks of a back end."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from actop.launch.job import Grid, Tiling
from actop.launch.kernel import Kernel

Launch: TypeAlias = Callable[[bytes, int], object]
"""Starts a compiled function, given its argument words and the number of tasks."""

Allocator: TypeAlias = Callable[[Any], Any]
"""Makes an array, given the input that it takes after."""


class Step(NamedTuple):
    launch: Launch
    job: bytes  # without the addresses and parameters, which each call fills in
    operands: bytes  # a word each: its place among the call's inputs, results and scratch


class Plan(NamedTuple):
    """All that a checked call does. `native.short_path` runs it."""

    steps: tuple[Step, ...]
    # For each result and then each scratch buffer, an allocator and the place of its input.
    # A result that the caller gives as `out` has None.
    allocators: tuple[tuple[Allocator, int] | None, ...]
    results: int
    before: Callable[[tuple[Any, ...]], object] | None  # gets the results, before they are written
    after: Callable[[Any], Any] | None  # gets what the call would return, and may replace it


class Backend(Protocol):
    has_approximate_instructions: bool
    streaming_bytes: float  # a result this large gets non-temporal stores

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling: ...

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        """For a job of about these words, on about `size` elements. Compiles if need be."""
        ...
