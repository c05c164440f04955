"""What both back ends share in planning a convolution's steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from actop.functor.precision import DOUBLE, Precision
from actop.functor.program import Program
from actop.kernels.convolution.geometry import Geometry
from actop.launch.job import Grid
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer, Loop, Planner

MOST_SCRATCH = 2**25  # bytes, for the partial sums of a GPU's split-K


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
        """Adds a convolution. `buffers` are the image, weight, epilogue inputs and result."""

    @abstractmethod
    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        """Adds the weight's gradient, given the sums' gradient `dz`. `result` is C-ordered."""

    @property
    def identity(self) -> Program:
        return Program.identity(1, self.parameters)

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Adds a copy, which sums along any axis that the target lacks."""
        self.planner.add(Loop(self.identity, DOUBLE, source.layout.shape, [source], [target]))

    def splits(self, result: Buffer, count: int) -> Buffer:
        """Reserves a result for each of `count` splits of K, along a new first axis."""
        dtype, shape, strides = result.layout
        if count == 1 and dtype == self.precision.name:
            return result.viewed((1, *shape), (0, *strides))
        order = 2**62, *strides
        return self.planner.reserve(Layout.dense(self.precision.name, (count, *shape), order))


def grid_of(buffers: Sequence[Buffer], inner: int, outer: Sequence[int]) -> Grid:
    """Makes a grid of the result's axes, on which the two factors have no strides."""
    result = buffers[-1].layout
    strides = [(0,) * 4] * 2 + [buffer.layout.strides_over(4) for buffer in buffers[2:]]
    axes = list(map(Axis, result.shape, zip(*strides, strict=True)))
    if result.shape[inner] == 1:
        axes[inner] = Axis(1, (*axes[inner].strides[:-1], result.itemsize))
    return Grid(axes[inner], [axes[axis] for axis in outer])
