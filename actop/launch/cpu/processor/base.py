"""What kernels need to know of any processor, with the instructions that LLVM can always emit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from actop.codegen.builder import Code
from actop.functor.precision import Precision


@dataclass(frozen=True)
class Processor:
    name: str
    vector_bytes: int = 16
    registers: int = 16  # for vectors
    has_fma: bool = False
    has_masks: bool = False  # whether one instruction loads or stores some of a vector's lanes
    converts_float16: bool = False
    gains_by_lockstep: bool = False  # whether several vectors should take each operation together
    # Whether LLVM makes `a < c or b < c` into `min(a, b) < c`, which a signalling NaN falsifies.
    compares_by_minimum: bool = False

    @property
    def tile_vectors(self) -> int:
        """NR in vectors. With an MR of 6, a tile then fills three quarters of the registers."""
        return self.registers // 8

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.bits

    @contextmanager
    def float_mode(self, code: Code, *, flushes: bool, reads_subnormals: bool) -> Iterator[None]:
        """Rounds to nearest within a block, whose arithmetic must start and end in memory.

        With `flushes`, subnormal results may be zero. So may operands, unless `reads_subnormals`.
        """
        yield

    def pause(self, code: Code) -> None:
        """Tells the core that this thread is spinning."""

    def permuted(self, code: Code, vector: ir.Value, lanes: ir.Value) -> ir.Value:
        """Picks a vector's lanes by a vector of 32-bit indices."""
        return code.pack([code.builder.extract_element(vector, at) for at in code.unpack(lanes)])

    def in_order(self, code: Code, vector: ir.Value) -> ir.Value:
        """Keeps LLVM from computing a vector before the last one that came through here."""
        return vector

    def pinned(self, code: Code, vector: ir.Value) -> ir.Value:
        """Keeps later loads behind a tile's sum, where LLVM would hoist them until sums spill."""
        return vector
