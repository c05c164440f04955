"""From a convolution's layouts to its steps: what both back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from actop.functor.precision import DOUBLE, Precision
from actop.functor.program import Program
from actop.kernels.convolution.geometry import Geometry
from actop.kernels.toolkit.epilogue import after_operands
from actop.launch.job import Grid
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer, Loop, Planner

MOST_SCRATCH = 2**25  # bytes, for the pieces of a GPU's sums


@dataclass
class Steps(ABC):
    """Adds steps to a plan. Every buffer has four axes, and none is empty."""

    planner: Planner
    geometry: Geometry
    precision: Precision
    parameters: int  # the call's count, which every step's job has room for
    scratch: int = MOST_SCRATCH

    @abstractmethod
    def forward(self, epilogue: Program, buffers: Sequence[Buffer]) -> None:
        """`buffers` are the image, the weight, the epilogue's inputs and the result."""

    @abstractmethod
    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        """From the image and the gradient of the sums, into a C-ordered result."""

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Sums along any axis that the target lacks."""
        program = Program.identity(1, self.parameters)
        self.planner.add(Loop(program, DOUBLE, source.layout.shape, [source], [target]))

    def converted(self, buffer: Buffer) -> Buffer:
        """In the type of the sums."""
        if buffer.layout.dtype == self.precision.name:
            return buffer
        self.copy(
            buffer,
            own := self.planner.reserve(Layout.dense(self.precision.name, buffer.layout.shape)),
        )
        return own

    def pieces(self, result: Buffer, count: int) -> Buffer:
        """Room for so many parts of the result's sums, along a new first axis."""
        dtype, shape, strides = result.layout
        if count == 1 and dtype == self.precision.name:
            return result.viewed((1, *shape), (0, *strides))
        order = 2**62, *strides
        return self.planner.reserve(Layout.dense(self.precision.name, (count, *shape), order))

    def bare_kernel(self, buffers: Sequence[Buffer]) -> tuple[Kernel, Grid]:
        """For a job that holds nothing but addresses."""
        operands = (Operand(self.precision.name, Access.CONSTANT),) * len(buffers)
        program = Program.identity(len(buffers) - 1, self.parameters).only([0])
        kernel = Kernel(program, self.precision, operands, Sums.NONE, 0, 0)
        return kernel, Grid(Axis(1, (0,) * len(buffers)))


def grid_of(buffers: Sequence[Buffer], inner: int, outer: Sequence[int]) -> Grid:
    """The result's axes. The first two buffers, which the sums come from, have no strides here."""
    result = buffers[-1].layout
    strides = [(0,) * 4] * 2 + [buffer.layout.strides_over(4) for buffer in buffers[2:]]
    axes = list(map(Axis, result.shape, zip(*strides, strict=True)))
    if result.shape[inner] == 1:
        axes[inner] = Axis(1, (*axes[inner].strides[:-1], result.itemsize))
    return Grid(axes[inner], [axes[axis] for axis in outer])


def kernel_of(
    epilogue: Program, precision: Precision, buffers: Sequence[Buffer], grid: Grid
) -> Kernel:
    operands = tuple(
        Operand(buffer.layout.dtype, Access.CONSTANT).at_stride(stride)
        for buffer, stride in zip(buffers, grid.inner.strides, strict=True)
    )
    return Kernel(after_operands(epilogue, 2), precision, operands, Sums.NONE, *grid.room)
