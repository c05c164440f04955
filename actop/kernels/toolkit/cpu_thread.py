"""What every CPU kernel starts from, and the function that is compiled around its loops."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from llvmlite import ir

from actop.codegen.builder import I64, VOID, WORD, Code, Int
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch import jit
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.cpu.status import DONE, OUT_OF_MEMORY
from actop.launch.job import Job
from actop.launch.kernel import Kernel

S = TypeVar("S")


class CpuThread(ABC, Generic[S]):
    """Emits `status kernel(words, first_task, last_task)`, which runs a range of a job's tasks.

    The scheme holds what is fixed at compile time, beside the `Kernel`.
    """

    always_flushes = False  # whether subnormal results become zero, whatever the program
    reads_subnormals = False  # a product must, since a subnormal factor may meet a huge one

    def __init__(self, code: Code, kernel: Kernel, scheme: S) -> None:
        self.code, self.builder, self.kernel, self.scheme = code, code.builder, kernel, scheme
        self._words_address, self.first_task, self.last_task = code.arguments
        self._places = itertools.count()
        self.words = (code.word(self._words_address, place) for place in self._places)
        self.job = Job(code, kernel, self.words)
        self.lanes, self.size = processor().lanes(kernel.precision), kernel.precision.bits // 8
        self.math = Simd(code, kernel.precision, self.lanes)

    @abstractmethod
    def emit(self) -> None: ...

    def unread_words(self) -> Int:
        """Gives the address of the rest of `words`, which can then no longer be read in order."""
        return self._words_address + next(self._places) * WORD

    def scratch(self, size: Int, most_on_stack: int = 0) -> Int:
        """Allocates `size` bytes at a cache line. Without memory, the kernel returns a failure."""
        fail = partial(self.code.give, OUT_OF_MEMORY)
        return self.code.allocate(size + CACHE_LINE, fail, most_on_stack) + CACHE_LINE & -CACHE_LINE

    @classmethod
    def address(cls, kernel: Kernel, scheme: S) -> int:
        """Gives the kernel's machine code, compiled or read from the cache on first use."""
        return jit.function(repr((cls, kernel.key, scheme)), partial(cls.define, kernel, scheme))

    @classmethod
    def define(cls, kernel: Kernel, scheme: S, module: ir.Module, symbol: str) -> None:
        # The loops have a function of their own, so that no arithmetic crosses the change of mode.
        body = _vector_function(module, f"{symbol}_tasks", I64, arguments=3)
        body.builder.function.attributes.add("noinline")
        cls(body, kernel, scheme).emit()
        body.give(DONE)

        code = Code.define(module, symbol, I64, arguments=3)
        flushes = kernel.flushes or cls.always_flushes
        with processor().float_mode(code, flushes=flushes, reads_subnormals=cls.reads_subnormals):
            status = code.call_word(f"{symbol}_tasks", *code.arguments)
        if kernel.streaming:
            code.builder.fence("seq_cst")
        code.give(status)


def subroutine(
    key: object, emit: Callable[[Code], None], result: ir.Type = VOID, arguments: int = 1
) -> int:
    """Compiles a function that kernels call by its address, so that all epilogues share it."""

    def build(module: ir.Module, symbol: str) -> None:
        emit(code := _vector_function(module, symbol, result, arguments))
        if result is VOID:
            code.builder.ret_void()

    return jit.function(key, build)


def _vector_function(module: ir.Module, name: str, result: ir.Type, arguments: int) -> Code:
    code = Code.define(module, name, result, arguments)
    # Without this LLVM splits 512-bit vectors in two. llvmlite's own `add` refuses a string.
    width = f'"min-legal-vector-width"="{processor().vector_bytes * 8}"'
    set.add(code.builder.function.attributes, width)
    return code
