"""What every GPU kernel starts from: one thread's code, and its ways to meet other threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from llvmlite import ir

from actop.codegen.builder import F64, I32, VOID, Code, Int, IntLike
from actop.codegen.ptx import PtxArithmetic
from actop.codegen.storage import POSITION
from actop.kernels.toolkit.words import length
from actop.launch import job
from actop.launch.cuda.compiler import Source
from actop.launch.job import Job
from actop.launch.kernel import BLOCK, WARP, Kernel

S = TypeVar("S")
LOAD_BYTES = 16  # of the widest load
WARP_SHIFT = WARP.bit_length() - 1
_SHARED_MEMORY = 3  # the address space
_SHUFFLE_SINGLE = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
_SHUFFLE_DOUBLE = (
    "{ .reg .b32 low, high; mov.b64 {low, high}, $1; "
    "shfl.sync.bfly.b32 low, low, $2, 31, -1; shfl.sync.bfly.b32 high, high, $2, 31, -1; "
    "mov.b64 $0, {low, high}; }"
)


class GpuThread(ABC, Generic[S]):
    """Emits the code of one thread. The scheme is fixed at compile time, beside the `Kernel`."""

    own_words: tuple[type, ...] = ()  # the types of the words that follow the job

    def __init__(
        self, code: Code, kernel: Kernel, scheme: S, words: Iterator[Int], gpu: tuple[int, int]
    ) -> None:
        self.code, self.builder, self.kernel, self.scheme = code, code.builder, kernel, scheme
        self.job, self.words = Job(code, kernel, words), words
        self.math = PtxArithmetic(code, kernel.precision, capability=gpu)
        self.block = code.call_int("llvm.nvvm.read.ptx.sreg.ctaid.x")
        self.thread = code.call_int("llvm.nvvm.read.ptx.sreg.tid.x")  # within the block

    @abstractmethod
    def emit(self) -> None: ...

    @classmethod
    def source(
        cls, kernel: Kernel, scheme: S, block: int = BLOCK, blocks: int | None = None
    ) -> Source:
        def emit(code: Code, words: Iterator[Int], capability: tuple[int, int]) -> None:
            cls(code, kernel, scheme, words, capability).emit()

        count = job.length(kernel) + sum(map(length, cls.own_words))
        return Source(repr((cls, kernel.key, scheme)), count, emit, block, blocks)

    def barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier0", VOID)

    def vote(self, flag: ir.Value, *, in_warp: bool = False) -> ir.Value:
        """Gives 1 if any thread of the block or warp has this 32-bit flag. All must take part."""
        vote = "vote.sync.any.pred p, p, -1" if in_warp else "bar.red.or.pred p, 0, p"
        text = f"{{ .reg .pred p; setp.ne.u32 p, $1, 0; {vote}; selp.u32 $0, 1, 0, p; }}"
        return self.code.assembly(text, "=r,r", I32, [flag], ordered=True)

    def shuffle_xor(self, value: ir.Value, distance: IntLike) -> ir.Value:
        """Gives the value of the warp's lane whose number differs in the bits of `distance`."""
        text = (_SHUFFLE_DOUBLE, "=d,d,r") if value.type == F64 else (_SHUFFLE_SINGLE, "=f,f,r")
        bits = I32(distance) if isinstance(distance, int) else self.code.c_int(distance)
        return self.code.assembly(*text, value.type, [value, bits], ordered=True)

    def shared_array(self, kind: ir.Type, count: int) -> Callable[[Int], ir.Value]:
        """Declares an array in shared memory, and gives a function from an index to a pointer."""
        module, whole = self.builder.module, ir.ArrayType(kind, count)
        array = ir.GlobalVariable(module, whole, module.get_unique_name("shared"), _SHARED_MEMORY)
        array.linkage, array.initializer, array.align = "internal", whole(ir.Undefined), LOAD_BYTES
        return lambda index: self.builder.gep(array, [I32(0), self.code.c_int(index)])

    def prefetch(self, index: int, row: list[Int], column: Int) -> None:
        """Brings an operand's element into the L2 cache."""
        if self.kernel.operands[index].dtype == POSITION:
            return
        address = row[index] + column * self.job.stride(index)
        self.code.assembly("prefetch.global.L2 [$0];", "l", VOID, [address.ir], ordered=True)
