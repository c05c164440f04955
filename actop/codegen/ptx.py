"""Arithmetic, loads and stores for an NVIDIA GPU, in inline PTX where LLVM IR will not do."""

from llvmlite import ir

from actop.codegen.builder import F32, F64, I16, I32, I64, Code, Variable
from actop.codegen.storage import ITEMSIZE, STORED, Storage
from actop.functor.expression import Value
from actop.functor.precision import Precision

# An explicit rounding mode stops the compiler fusing a product into a sum, which it would do in
# some copies of an expression and not in others.
_ROUNDED = {"add": "add.rn", "subtract": "sub.rn", "multiply": "mul.rn"}
_WHOLE = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "rint": "rni"}
_BOUNDED = {"at_least": "max.NaN", "at_most": "min.NaN"}
AMPERE = (8, 0)


class PtxArithmetic(Storage):
    def __init__(self, code: Code, precision: Precision, capability: tuple[int, int]) -> None:
        super().__init__(code, precision)
        self.capability = capability
        self.has_nan_maximum = precision.bits == 32 and capability >= AMPERE

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Gives the maximum, or NaN if either is NaN. The GPU must have `has_nan_maximum`."""
        return self._instruction("max.NaN", [a, b])

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.code.call(f"llvm.fma.f{self.precision.bits}", self.type, a, b, c)

    def operate(self, value: Value, args: list[ir.Value]) -> ir.Value:
        op = value.op
        if op in _ROUNDED:
            return self._instruction(_ROUNDED[op], args)
        if op in _WHOLE:
            return self._instruction(f"cvt.{_WHOLE[op]}.f{self.precision.bits}", args)
        if op in _BOUNDED and self.has_nan_maximum:
            return self._instruction(_BOUNDED[op], args)
        match op:
            case "mostly":
                needed, usual, *inputs = args
                result = Variable(self.code, usual)
                with self.code.when(self.any(needed), likely=False):
                    result.set(self._by_program(value.payload, inputs))
                return result.get()
            case "approximate":
                return self._instruction(f"{value.payload}.approx.ftz", args)
            case "quotient" if self.precision.bits == 32:
                return self._refined_quotient(*args)
            case "vanishing_quotient" if self.precision.bits == 32:
                a, b = args  # an infinite b would turn the correction into a NaN
                finite = self._instruction("min", [b, self.type(self.precision.largest)])
                return self._refined_quotient(a, finite)
            case "sqrt":
                return self._instruction("sqrt.rn", args)
            case "absolute":
                return self._instruction("abs", args)
            case "copysign":
                return self._instruction("copysign", args[::-1])
            case "negative":
                return self._instruction("neg", args)
        return super().operate(value, args)

    def _refined_quotient(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Divides by one Newton step. `div.rn` adds a branch that costs 7% of the bandwidth."""
        inverse = self._instruction("rcp.approx.ftz", [b])
        estimate = self._instruction("mul.rn", [a, inverse])
        remainder = self._instruction("fma.rn", [self._instruction("neg", [b]), estimate, a])
        return self._instruction("fma.rn", [remainder, inverse, estimate])

    def libm(self, name: str, *args: ir.Value) -> ir.Value:
        return self.code.call(f"__nv_{name}", F64, *args)

    def widen(self, stored: ir.Value, dtype: str) -> ir.Value:
        if dtype != "float16":
            return super().widen(stored, dtype)
        return self.convert(self.code.assembly("cvt.f32.f16 $0, $1;", "=f,h", F32, [stored]))

    def narrow(self, value: ir.Value, dtype: str) -> ir.Value:
        if dtype != "float16":
            return super().narrow(value, dtype)
        single = self.to_single_for_half(value)
        return self.code.assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", I16, [single])

    # Vector loads and stores move 32- or 64-bit words, so 16-bit elements go in pairs.

    def join(self, stored: list[ir.Value], dtype: str) -> list[ir.Value]:
        builder = self.builder
        if ITEMSIZE[dtype] > 2:
            return [builder.bitcast(element, word_type(dtype)) for element in stored]
        wide = [builder.zext(element, I32) for element in stored]
        return [builder.or_(low, builder.shl(high, I32(16))) for low, high in _pairs(wide)]

    def split(self, words: list[ir.Value], dtype: str) -> list[ir.Value]:
        builder = self.builder
        if ITEMSIZE[dtype] > 2:
            return [builder.bitcast(word, STORED[dtype]) for word in words]
        halves = (half for word in words for half in (word, builder.lshr(word, I32(16))))
        return [builder.trunc(half, I16) for half in halves]

    def from_words(self, words: list[ir.Value], dtype: str) -> list[ir.Value]:
        return [self.widen(stored, dtype) for stored in self.split(words, dtype)]

    def to_words(self, values: list[ir.Value], dtype: str) -> list[ir.Value]:
        if ITEMSIZE[dtype] > 2 or self.capability < AMPERE:
            return self.join([self.narrow(value, dtype) for value in values], dtype)
        text = f"cvt.rn.{'f16' if dtype == 'float16' else 'bf16'}x2.f32 $0, $2, $1;"
        singles = [self.to_single_for_half(value) for value in values]
        return [self.code.assembly(text, "=r,f,f", I32, pair) for pair in _pairs(singles)]

    def _instruction(self, name: str, args: list[ir.Value]) -> ir.Value:
        register = "f" if self.precision.bits == 32 else "d"
        operands = ", ".join(f"${index}" for index in range(len(args) + 1))
        constraints = ",".join([f"={register}", *register * len(args)])
        text = f"{name}.f{self.precision.bits} {operands};"
        return self.code.assembly(text, constraints, self.type, args)


def word_type(dtype: str) -> ir.Type:
    return I64 if ITEMSIZE[dtype] == 8 else I32


def _pairs(items: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return list(zip(items[::2], items[1::2], strict=True))
