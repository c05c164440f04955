"""What a kind of layer must say for itself. `Layer` and its `Gradients` do all the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from actop.arrays.draft import Draft
from actop.arrays.library import CPU, Array, Library, Shape
from actop.arrays.op import Axes
from actop.launch.layout import Layout
from actop.launch.planner import Buffer
from actop.ops.devices.entries import Sharer
from actop.ops.devices.work import Ending
from actop.ops.epilogue import Epilogue


class Types(NamedTuple):
    """The dtypes of a layer's call."""

    result: str
    sums: str  # in which a library multiplies, and the sums are stored
    cast: str | None = None  # the dtype that autocast asks for, if it applies
    is_exact: bool = False  # whether all the arrays hold integers


class TorchSums(Protocol):
    """A kind of layer's sums in torch's operations."""

    def stock(self, a: Any, b: Any, bias: Any) -> Any:
        """The very call that a stock model would make. It asks nothing of a size or a dtype."""

    def eager(self, a: Any, b: Any, types: Types) -> Callable[[Any, Any, float], Any]:
        """A function `(a, b, alpha)` for operands like these, whose result is dense."""

    def gradient(self, place: int, dz: Any, a: Any, b: Any, types: Types, alpha: float) -> Any:
        """The gradient of the operand at `place`, from the gradient `dz` of the sums."""


class Sums(ABC):
    """A bilinear function of two operands. Instances are values: equal ones share their plans."""

    operands: ClassVar[tuple[str, str]]  # their names
    bias_axis: ClassVar[int] = -1  # of the result
    adds_bias_on_gpu: ClassVar[bool] = False  # whether torch's own kernel does, at no cost
    takes_complex: ClassVar[bool] = False
    # Whether `b` is packed codes. It then has no gradient, and `a` alone decides the dtype.
    is_packed: ClassVar[bool] = False

    @abstractmethod
    def shape(self, a: Shape, b: Shape) -> Shape:
        """Checks the operands' shapes, and gives that of the sums."""

    @abstractmethod
    def terms(self, a: Shape, b: Shape) -> int:
        """How many products there are in each sum."""

    @abstractmethod
    def axes(self, a: int, b: int) -> Axes:
        """Labels for the axes of operands of these ranks."""

    @abstractmethod
    def arranged(self, a: Buffer, b: Buffer, others: Sequence[Buffer]) -> list[Buffer]:
        """The views that the methods below take. `others` broadcast against the result."""

    @abstractmethod
    def add_steps(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
    ) -> None:
        """Adds the steps from operands that are not empty, and further inputs, to the result."""

    @abstractmethod
    def add_gradient(
        self, draft: Draft, head: Epilogue, types: Types, place: int, buffers: Sequence[Buffer]
    ) -> None:
        """Adds the steps from `a`, `b` and `dz` to the gradient of the operand at `place`."""

    @abstractmethod
    def in_torch(self) -> TorchSums: ...

    @abstractmethod
    def sharer(self, a: Array, b: Array, types: Types, ending: Ending) -> Sharer:
        """Cuts a call on host arrays into tiles, for `devices=`."""

    def order(self, a: Layout) -> tuple[int, ...]:
        """The `Result.order` of the result and of the first operand's gradient."""
        return ()

    def rounds_halves(self, library: Library, device: int, cast: str | None) -> bool:
        """Whether 16-bit sums come from a library that rounds them. Few CPUs multiply halves."""
        return device != CPU or cast is not None


def with_rank(buffer: Buffer, rank: int) -> Buffer:
    """A view with axes of length 1 in front."""
    (_, shape, strides), lacking = buffer.layout, rank - len(buffer.layout.shape)
    return buffer.viewed((1,) * lacking + shape, (0,) * lacking + strides)
