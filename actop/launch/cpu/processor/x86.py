"""x86-64, with SSE2, AVX, AVX2 or AVX-512."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from actop.codegen.builder import F32, I32, VOID, Code
from actop.launch.cpu.processor.base import Processor

# Round to nearest and mask every exception. Subnormals stall x86 tenfold, unless it flushes them.
_MXCSR, _FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 0x1F80, 0x8000, 0x40
_PERMUTES = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}  # by lanes


@dataclass(frozen=True)
class X86(Processor):
    has_avx2: bool = False

    @contextmanager
    def float_mode(self, code: Code, *, flushes: bool, reads_subnormals: bool) -> Iterator[None]:
        saved = code.reserve(I32)
        code.call("llvm.x86.sse.stmxcsr", VOID, saved)
        flushing = _FLUSH_TO_ZERO | (0 if reads_subnormals else _SUBNORMALS_ARE_ZERO)
        mode = _MXCSR | flushing if flushes else _MXCSR
        code.call("llvm.x86.sse.ldmxcsr", VOID, code.pointer(code.words(mode), I32))
        yield
        code.call("llvm.x86.sse.ldmxcsr", VOID, saved)

    def pause(self, code: Code) -> None:
        code.call("llvm.x86.sse2.pause", VOID)

    def permuted(self, code: Code, vector: ir.Value, lanes: ir.Value) -> ir.Value:
        kind = vector.type
        if self.has_avx2 and kind.element == F32 and kind.count in _PERMUTES:
            return code.call(_PERMUTES[kind.count], kind, vector, lanes)
        return super().permuted(code, vector, lanes)

    def in_order(self, code: Code, vector: ir.Value) -> ir.Value:
        return code.assembly("", "=v,0", vector.type, [vector], ordered=True)


def described(name: str, features: set[str]) -> X86:
    has_avx512 = "avx512f" in features
    has_avx = has_avx512 or not features.isdisjoint(("avx", "avx2"))
    return X86(
        name,
        vector_bytes=64 if has_avx512 else 32 if has_avx else 16,
        registers=32 if has_avx512 else 16,
        has_fma="fma" in features,
        has_masks=has_avx,
        converts_float16="f16c" in features,
        gains_by_lockstep=True,
        has_avx2="avx2" in features,
    )
