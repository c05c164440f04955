"""64-bit Arm, with NEON's 32 registers of 16 bytes. SVE serves only for its masks."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from actop.codegen.builder import F32, I8, I32, VOID, Code
from actop.launch.cpu.processor.base import Processor

_BYTES = ir.VectorType(I8, 16)
_YIELD = 1  # the number of that hint


class Arm(Processor):
    @contextmanager
    def float_mode(self, code: Code, *, flushes: bool, reads_subnormals: bool) -> Iterator[None]:
        """Subnormals cost nothing here, so the mode is FPCR's default of zero.

        Writing that register stalls the core, so it is written only if the host has changed it, as
        `torch.set_flush_denormal` does.
        """
        saved = code.call_word("llvm.aarch64.get.fpcr")
        with code.when(saved != 0, likely=False):
            code.call("llvm.aarch64.set.fpcr", VOID, 0)
        yield
        with code.when(saved != 0, likely=False):
            code.call("llvm.aarch64.set.fpcr", VOID, saved)

    def pause(self, code: Code) -> None:
        code.call("llvm.aarch64.hint", VOID, I32(_YIELD))

    def permuted(self, code: Code, vector: ir.Value, lanes: ir.Value) -> ir.Value:
        if vector.type != ir.VectorType(F32, 4):
            return super().permuted(code, vector, lanes)
        builder, kind = code.builder, lanes.type  # lane i is the bytes from 4i to 4i + 3
        picks = builder.add(builder.mul(lanes, kind([0x04040404] * 4)), kind([0x03020100] * 4))
        table, picks = (builder.bitcast(each, _BYTES) for each in (vector, picks))
        picked = code.call("llvm.aarch64.neon.tbl1.v16i8", _BYTES, table, picks)
        return builder.bitcast(picked, vector.type)

    def pinned(self, code: Code, vector: ir.Value) -> ir.Value:
        return code.assembly("", "=w,0", vector.type, [vector], ordered=True)


def described(name: str, features: set[str]) -> Arm:
    return Arm(
        name,
        registers=32,
        has_fma=True,
        has_masks="sve" in features,
        converts_float16=True,
        compares_by_minimum=True,
    )
