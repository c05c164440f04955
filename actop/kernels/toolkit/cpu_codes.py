"""Turns packed codes into the CPU's vectors of floats."""

from llvmlite import ir

from actop.codegen.builder import I8, I32, Int
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import processor


def decoded(math: Simd, start: Int, size: int, bits: int) -> list[ir.Value]:
    """Decodes `size` bytes. 4-bit codes give a vector of even columns and then one of odd."""
    code, builder, lanes, vectors = math.code, math.builder, math.type.count, []
    for offset in range(0, size, lanes):
        count = min(size - offset, lanes)
        stored = code.load(start, ir.VectorType(I8, count), offset, align=1)
        codes = code.shuffle(stored, stored.type(None), [min(k, count) for k in range(lanes)])
        parts = [builder.zext(codes, math.of(I32))]
        if bits == 4:
            low = builder.and_(parts[0], math.constant(I32, 15))
            parts = [low, builder.lshr(parts[0], math.constant(I32, 4))]
        vectors += [builder.sitofp(part, math.type) for part in parts]
    return vectors


def looked_up(math: Simd, start: Int, table: ir.Value) -> list[ir.Value]:
    """Gives the table's entries for 16 bytes of 4-bit codes, in the order of `decoded`.

    It needs AVX-512's 16 lanes of float32. The instruction ignores all but an index's low 4 bits.
    """
    builder = math.builder
    even = builder.zext(math.code.load(start, math.of(I8), align=1), math.of(I32))
    indices = even, builder.lshr(even, math.constant(I32, 4))
    return [processor().permuted(math.code, table, each) for each in indices]


def in_order(math: Simd, vectors: list[ir.Value], bits: int) -> list[ir.Value]:
    """Puts vectors that are ordered as `decoded` gives them into the order of their columns."""
    if bits == 8:
        return vectors
    lanes = math.type.count
    order = [column // 2 + column % 2 * lanes for column in range(2 * lanes)]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [
        math.code.shuffle(*pair, half) for pair in pairs for half in (order[:lanes], order[lanes:])
    ]
