"""The GPU's implicit GEMM: result[m, n] = epilogue(sum over k of a[m, k] * b[k, n]).

`a` is an image. M and K each count through three axes, and together give a place in it. In a
convolution M is the pixels, K is a filter's channels and taps, and `b` is the weight. For the
weight's gradient M and K swap, and `b` is the gradient of the sums. A long K with few results is
split (split-K), and each split has a result of its own.

The operands are a, b, the epilogue's inputs and the result. The job's columns are N, and its
outer axes those of M.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from actop.codegen.builder import Int, Variable
from actop.kernels.toolkit import words
from actop.kernels.toolkit.gpu_thread import GpuThread
from actop.launch.job import moved

S = TypeVar("S")
A, B = 0, 1
CHAIN = 256  # steps of K in a block of a long sum, which then errs by under 1e-5 in float32


class Place(NamedTuple):
    """A position in both operands, or the step from one position to the next."""

    a: Any  # bytes
    row: Any  # of the image, to tell whether that is padding
    column: Any
    b: Any  # bytes

    def moved(self, step: "Place", count: Any) -> "Place":
        return Place._make(own + each * count for own, each in zip(self, step, strict=True))


class Run(NamedTuple):
    extent: Any
    step: Place


class Runs(NamedTuple):
    outer: Run
    middle: Run
    inner: Run

    @property
    def size(self) -> Any:
        return self.outer.extent * self.middle.extent * self.inner.extent

    def indices(self, number: Int) -> tuple[Int, Int, Int]:
        line = number // self.inner.extent
        plane = line // self.middle.extent
        return plane, line - plane * self.middle.extent, number - line * self.inner.extent

    def place(self, start: Place, indices: Sequence[Any]) -> Place:
        for run, index in zip(self, indices, strict=True):
            start = start.moved(run.step, index)
        return start


class Problem(NamedTuple):
    """The sizes and strides of a GEMM, which follow the job."""

    origin: Place
    height: Any
    width: Any
    rows: Runs
    k: Runs
    columns: Run  # within a group
    groups: Run
    k_per_split: Any


class GemmThread(GpuThread[S]):
    """What the threads of the tiled kernel and of the plain one share."""

    own_words = (Problem,)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.problem = words.read(Problem, self.words)

    def start(self, group: Int) -> Place:
        """Gives a group's origin, with addresses in place of offsets."""
        origin, (a, b) = self.problem.origin, self.job.addresses[:2]
        origin = origin._replace(a=a + origin.a, b=b + origin.b)
        return origin.moved(self.problem.groups.step, group)

    def load(self, operand: int, address: Int) -> ir.Value:
        return self.math.load(address, self.kernel.operands[operand].dtype)

    def load_or_zero(self, address: Int, row: Int, column: Int) -> ir.Value:
        """Loads from the padded image. `row` and `column` have 32 bits."""
        code, value = self.code, Variable(self.code, self.math.type(0))
        is_row_inside = row.is_below(code.narrow(self.problem.height))
        with code.when(is_row_inside & column.is_below(code.narrow(self.problem.width))):
            value.set(self.load(A, address))
        return value.get()

    def result_row(self, indices: Sequence[Int], split: Int) -> list[Int]:
        """Gives each operand's address at column zero of a row, in one split's result."""
        *addresses, result = self.job.addresses
        addresses.append(result + split * self.job.partial_stride)
        for index, (_, *steps) in zip(indices, self.job.kept[::-1], strict=True):
            addresses = moved(addresses, steps, index)
        return addresses
