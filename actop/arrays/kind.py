"""What actop needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from actop.arrays.method import Method
from actop.launch.backend import Backend, Queue
from actop.launch.layout import Layout

Array: TypeAlias = Any
Allocator: TypeAlias = Callable[[Array], Array]
"""Makes a result, given the input that it takes after."""

CPU = -1
"""The device number of host memory; GPUs count from 0."""


class View(NamedTuple):
    address: int
    layout: Layout
    device: int


class Result(NamedTuple):
    """What an output will be. It takes its memory order from the input at `prototype`."""

    shape: tuple[int, ...]
    dtype: str
    prototype: int
    follows_prototype: bool


def unsupported(name: str, dtype: object) -> TypeError:
    kinds = "float16, bfloat16, float32, float64, integers or booleans"
    return TypeError(f"{name} must hold real numbers ({kinds}), not {dtype}")


class Kind(ABC):
    name: str
    reads_natively = False  # whether a launch takes the arrays themselves, not their addresses

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def admit(self, method: Method, values: Sequence[Any]) -> tuple[tuple[Array, ...], str]:
        """The values as float arrays, and the dtype that all but the leading ones promote to."""

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def view(self, array: Array) -> View: ...

    @abstractmethod
    def allocator(self, result: Result, prototype: Array) -> Allocator: ...

    @abstractmethod
    def copy(self, array: Array) -> Array: ...

    @abstractmethod
    def backend(self, device: int) -> Backend: ...

    @abstractmethod
    def queue(self, arrays: Sequence[Array]) -> Queue: ...

    def address(self, array: Array) -> int:
        return self.view(array).address

    def after_launch(self, arrays: Sequence[Array]) -> None:  # noqa: B027
        """For arrays that have streams of their own, which must wait for the kernel."""

    def check_out(self, name: str, out: Array) -> None:  # noqa: B027
        """Raises if an array of this kind cannot be written to."""

    def stage(self, out: Array) -> Array:
        """What to write to in place of `out`: nearly always `out` itself."""
        return out

    def deliver(self, out: Array | None, written: Array) -> Array:
        """What the caller gets: `out`, brought up to date if it was staged, or the new result."""
        return written if out is None else out

    mark_written: Callable[[tuple[Array, ...]], object] | None = None
