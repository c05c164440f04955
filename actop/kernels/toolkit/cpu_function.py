"""The function around a CPU kernel's loops, which sets the floating-point mode."""

from collections.abc import Callable

from llvmlite import ir

from actop.codegen.builder import I32, I64, VOID, Code
from actop.launch.cpu.processor import processor

# Round to nearest and mask every exception. Subnormals stall x86 tenfold, unless it flushes them.
_MXCSR, _FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 0x1F80, 0x8000, 0x40


def define(
    emit: Callable[[Code], None],
    module: ir.Module,
    symbol: str,
    *,
    flushes: bool,
    is_streaming: bool = False,
    reads_subnormals: bool = False,
) -> None:
    """Any kernel's function, around the body that `emit` writes."""
    # A function of its own, so that no arithmetic can move across the change of mode.
    body = Code.define(module, f"{symbol}_tasks", I64, arguments=3)
    body.builder.function.attributes.add("noinline")
    use_whole_vectors(body)
    emit(body)

    code = Code.define(module, symbol, I64, arguments=3)
    if processor().is_x86:
        saved = code.reserve(I32)
        code.call("llvm.x86.sse.stmxcsr", VOID, saved)
        flushing = _FLUSH_TO_ZERO if reads_subnormals else _FLUSH_TO_ZERO | _SUBNORMALS_ARE_ZERO
        mode = _MXCSR | flushing if flushes else _MXCSR
        code.call("llvm.x86.sse.ldmxcsr", VOID, code.pointer(code.words(mode), I32))
    status = code.call_word(f"{symbol}_tasks", *code.arguments)
    if processor().is_x86:
        code.call("llvm.x86.sse.ldmxcsr", VOID, saved)
    if is_streaming:
        code.builder.fence("seq_cst")
    code.give(status)


def use_whole_vectors(code: Code) -> None:
    """Without this LLVM splits 512-bit vectors in two. llvmlite's own `add` refuses a string."""
    width = f'"min-legal-vector-width"="{processor().vector_bytes * 8}"'
    set.add(code.builder.function.attributes, width)
