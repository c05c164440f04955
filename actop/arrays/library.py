"""What actop needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from actop.codegen.storage import FLOATS, NUMBER, STORED
from actop.functor.views import Shape as Shape
from actop.launch.layout import Layout
from actop.launch.native.arrays import readers
from actop.launch.plan import Allocator, Backend

Array: TypeAlias = Any
Scope: TypeAlias = Callable[[], AbstractContextManager[object]]

CPU = -1
"""The device number of host memory; GPUs count from 0."""

HALVES = "float16", "bfloat16"
COMPLEX = "complex64", "complex128"  # which only `matmul` takes


class View(NamedTuple):
    address: int
    layout: Layout
    device: int | None  # None for a number


class Result(NamedTuple):
    """The shape, dtype and memory order of a new array."""

    shape: Shape
    dtype: str
    prototype: int = 0  # the place of the input on whose device it is made
    follows_prototype: bool = False  # whether it has that input's shape, and takes its order
    order: tuple[int, ...] = ()  # otherwise, strides to sort its axes by; none for C order


def is_number(value: object) -> bool:
    """Whether an admitted input is passed by value."""
    return readers.get(type(value), True) is None


def shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"


def unsupported(name: str, dtype: object) -> TypeError:
    kinds = "float16, bfloat16, float32, float64, integers or booleans"
    return TypeError(f"{name} must hold real numbers ({kinds}), not {dtype}")


class Library(ABC):
    name: str
    namespace: Any  # the module whose functions take the arrays that `viewer` gives
    is_torch = False
    before_writing: Callable[[tuple[Array, ...]], object] | None = None  # for a call with `out`

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def admit(self, name: str, value: Any) -> Array:
        """An input as an array that a kernel can read, or as a number. Nearly always itself."""

    @abstractmethod
    def dtype(self, value: Array) -> str:
        """The name of an input's dtype, or NUMBER for a number that takes no part in promotion."""

    @abstractmethod
    def promote(self, values: Sequence[Array]) -> str:
        """The float or complex dtype of a result of these inputs, by the library's own rule."""

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def location(self, array: Array) -> tuple[int, int]:
        """The address of an array's first element, and its device."""

    @abstractmethod
    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        """A result's layout and allocator. After a C-ordered prototype, it serves any size."""

    @abstractmethod
    def viewer(self, layout: Layout, offset: int) -> Callable[[Array], Array]:
        """A function that views an array's memory in this layout, from `offset` bytes on."""

    @abstractmethod
    def backend(self, arrays: Sequence[Array]) -> Backend:
        """The back end for a call on these arrays, which share a device."""

    def scope(self, arrays: Sequence[Array]) -> Scope:
        """Makes contexts where `namespace` works on these arrays' device and stream, silently."""
        return nullcontext

    def device(self, array: Array) -> int:
        return self.location(array)[1]

    def view(self, value: Array) -> View:
        if is_number(value):
            return View(0, Layout(NUMBER, (), ()), None)
        address, device = self.location(value)
        return View(address, self.layout(value), device)

    def check_dtypes(self, names: Sequence[str], values: Sequence[Any], *others: str) -> None:
        """Raises unless each input holds real numbers, or has one of the `others` as its dtype."""
        for name, value in zip(names, values, strict=True):
            if (dtype := self.dtype(value)) not in STORED and dtype not in (NUMBER, *others):
                raise unsupported(name, value.dtype)

    def gradient_dtype(self, value: Array, promoted: str, working: str) -> str:
        """The dtype of an input's gradient, in a call that is computed in `working`."""
        if (own := self.dtype(value)) in FLOATS:
            return own
        return working if own == NUMBER else promoted if self.is_torch else "float64"

    def extremes(self, array: Array) -> tuple[Any, Any]:
        """The least and the greatest element of an array that is not empty."""
        return array.min(), array.max()

    def autocast(self, array: Array) -> str | None:
        """The dtype in which products on this array's device are to be made just now, if any."""
        return None

    def wants_gradient(self, values: Sequence[Array]) -> bool:
        """Whether autograd must record a call on these inputs."""
        return False

    def versions(self, values: Sequence[Array]) -> list[int]:
        """Counts of the writes to these arrays, if the library keeps any."""
        return []

    def check_for_numpy(self, title: str, inputs: Sequence[Array], out: Any) -> None:  # noqa: B027
        """Raises if a call on NumPy's views of these host arrays would miss something."""

    def as_numpy(self, value: Array) -> Any:
        """NumPy's view of a host array. A number stays as it is."""
        return value if is_number(value) else np.asarray(value)

    def after(
        self, arrays: Sequence[Array], new: Sequence[Result | None]
    ) -> Callable[..., Any] | None:
        """A plan's `after`, for a call on these arrays that makes these new results."""
        return None

    def check_writable(self, name: str, out: Array) -> None:  # noqa: B027
        """Raises if an array of this library cannot be written."""

    def stage(self, out: Array) -> Array:
        """The array that a kernel writes in place of `out`. Nearly always `out` itself."""
        return out

    def deliver(self, out: Array, written: Array) -> Array:
        """Returns `out`, brought up to date if another array was written in its place."""
        return out
