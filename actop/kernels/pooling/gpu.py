"""The GPU's pooling kernel, with a thread for each element of the result."""

from llvmlite import ir

from actop.codegen.builder import Int
from actop.kernels.pooling.windows import Pixel, Problem, Scheme
from actop.kernels.toolkit import words
from actop.kernels.toolkit.gpu_thread import GpuThread
from actop.launch.kernel import BLOCK


class PoolThread(GpuThread[Scheme]):
    own_words = (Problem,)

    def emit(self) -> None:
        code, problem = self.code, words.read(Problem, self.words)
        height, width = problem.plane(self.scheme.is_backward)
        number = self.block * BLOCK + self.thread
        if not self.scheme.lanes_are_columns:
            number, channel = code.divmod(number, problem.channels)
        number, column = code.divmod(number, width)
        image, row = code.divmod(number, height)
        if self.scheme.lanes_are_columns:
            image, channel = code.divmod(image, problem.channels)
        with code.when(image < problem.images):
            starts = problem.starts(self.job.addresses, image, channel)
            _Element(self, problem, starts).emit(row, column)


class _Element(Pixel):
    def __init__(self, thread: PoolThread, problem: Problem, starts: list[Int]) -> None:
        super().__init__(thread.math, thread.scheme, problem, starts)
        self.dtypes = [operand.dtype for operand in thread.kernel.operands]

    def load(self, operand: int, address: Int) -> ir.Value:
        return self.math.load(address, self.dtypes[operand])

    def store(self, operand: int, row: Int, column: Int, value: ir.Value) -> None:
        self.math.store(self.address(operand, row, column), value, self.dtypes[operand])
