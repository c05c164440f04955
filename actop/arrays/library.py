"""What actop needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from actop.arrays.routine import Routine
from actop.codegen.storage import NUMBER
from actop.launch.layout import Layout
from actop.launch.native.arrays import readers
from actop.launch.plan import Allocator, Backend

Array: TypeAlias = Any

CPU = -1
"""The device number of host memory; GPUs count from 0."""

COMPLEX = "complex64", "complex128"  # which only `matmul` takes


class View(NamedTuple):
    address: int
    layout: Layout
    device: int | None  # None for a number


class Result(NamedTuple):
    """What an output will be. It is made beside the input at `prototype`."""

    shape: tuple[int, ...]
    dtype: str
    prototype: int
    follows_prototype: bool  # whether it has that input's shape, and takes its memory order
    order: tuple[int, ...] = ()  # if not, and for other than C order: strides to order its axes by


def is_number(value: object) -> bool:
    """Whether an admitted input is passed by value."""
    return readers.get(type(value), True) is None


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"


def unsupported(name: str, dtype: object) -> TypeError:
    kinds = "float16, bfloat16, float32, float64, integers or booleans"
    return TypeError(f"{name} must hold real numbers ({kinds}), not {dtype}")


class Library(ABC):
    name: str
    is_torch = False
    before_writing: Callable[[tuple[Array, ...]], object] | None = None  # for a call with `out`

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def admit(self, name: str, value: Any) -> Array:
        """An input as an array that a kernel can read, or as a number. Nearly always itself."""

    @abstractmethod
    def dtypes(self, routine: Routine, inputs: Sequence[Array]) -> tuple[str, list[str]]:
        """The dtype that the inputs promote to, and that of each one's gradient."""

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def location(self, array: Array) -> tuple[int, int]:
        """(address, device)"""

    @abstractmethod
    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        """If the result follows a C-ordered prototype, it must serve other sizes too."""

    @abstractmethod
    def backend(self, arrays: Sequence[Array]) -> Backend:
        """For a call on these arrays, which share a device."""

    def view(self, value: Array) -> View:
        if is_number(value):
            return View(0, Layout(NUMBER, (), ()), None)
        address, device = self.location(value)
        return View(address, self.layout(value), device)

    def after(
        self, arrays: Sequence[Array], new: Sequence[Result | None]
    ) -> Callable[..., Any] | None:
        """A plan's `after`, for a call on these arrays that makes these new results."""
        return None

    def stage(self, name: str, out: Array) -> Array:
        """What to write to in place of `out`, nearly always itself. Raises if nothing can be."""
        return out

    def deliver(self, out: Array, written: Array) -> Array:
        """`out`, brought up to date if something else was written in its place."""
        return out
