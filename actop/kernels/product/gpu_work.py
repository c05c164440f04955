"""What the GPU's kernels are given: result[m, n] = epilogue(sum over t of a[m, t] * b[t, n]).

`a` is the image. A row m and a term t each count through three axes, and together give a place in
it. In a convolution the rows are pixels, the terms are those of a filter, and `b` is the weight.
For the weight's gradient, rows and terms swap, and `b` is the gradient of the sums. A long sum
with few results is cut into *pieces*, each with a result of its own.

The operands are a, b, the epilogue's inputs and the result. The job's columns are n, and its
outer axes those of m.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.kernels.toolkit import words
from actop.kernels.toolkit.epilogue import finish_element
from actop.kernels.toolkit.gpu_units import Elements
from actop.launch import job
from actop.launch.job import Job
from actop.launch.kernel import Kernel

A, B = 0, 1


class Place(NamedTuple):
    """Or a step from one to the next."""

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
    """The words after the job."""

    origin: Place
    height: Any
    width: Any
    rows: Runs
    terms: Runs
    columns: Run  # within a group
    groups: Run
    piece_terms: Any


def word_count(kernel: Kernel) -> int:
    return job.length(kernel) + words.length(Problem)


class GpuWork:
    """A job and its `Problem`, as one thread's code sees them."""

    def __init__(
        self, code: Code, kernel: Kernel, word: Callable[[int], Int], capability: tuple[int, int]
    ) -> None:
        self.code, self.kernel, self.job = code, kernel, Job(code, kernel, word)
        self.problem = words.read(Problem, word, job.length(kernel))
        self.math = PtxArithmetic(code, kernel.precision, capability)
        self.elements = Elements(self.math)
        self.block, self.member = (
            code.call_int(f"llvm.nvvm.read.ptx.sreg.{name}.x") for name in ("ctaid", "tid")
        )

    def start(self, group: Int) -> Place:
        """With addresses in place of offsets."""
        origin, (a, b) = self.problem.origin, self.job.addresses[:2]
        return origin._replace(a=a + origin.a, b=b + origin.b).moved(
            self.problem.groups.step, group
        )

    def narrow(self, number: Int) -> Int:
        """In 32 bits, which hold any row or column of a padded image."""
        return Int(self.code.builder, self.code.c_int(number))

    def load(self, operand: int, address: Int) -> ir.Value:
        return self.elements.load(address, self.kernel.operands[operand].dtype)

    def load_or_zero(self, address: Int, row: Int, column: Int) -> ir.Value:
        """From the padded image. `row` and `column` are narrow."""
        value, (height, width) = Variable(self.code, self.math.type(0)), self.problem[1:3]
        with self.code.when(
            row.is_below(self.narrow(height)) & column.is_below(self.narrow(width))
        ):
            value.set(self.load(A, address))
        return value.get()

    def add_product(self, a: ir.Value, b: ir.Value, total: Variable) -> None:
        name = f"llvm.fma.f{self.kernel.precision.bits}"
        total.set(self.code.call(name, self.math.type, a, b, total.get()))

    def result_row(self, indices: Sequence[Int], piece: Int) -> list[Int]:
        """Each operand's address at column zero."""
        *addresses, result = self.job.addresses
        addresses.append(result + piece * self.job.piece_stride)
        for index, (_, *steps) in zip(indices, self.job.kept[::-1], strict=True):
            addresses = [at + index * step for at, step in zip(addresses, steps, strict=True)]
        return addresses

    def finish(self, total: ir.Value, row: list[Int], column: Int) -> None:
        """`column` counts through all the groups."""
        finish_element(self.job, self.elements, total, row, column)
