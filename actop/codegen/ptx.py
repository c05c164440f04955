"""The same operations for an NVIDIA GPU, where they need naming in PTX."""

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, Code, Variable
from actop.functor.expression import Value
from actop.functor.precision import Precision

# An explicit rounding mode stops the compiler fusing a product into a sum, which it would do in
# some copies of an expression and not in others.
_ROUNDED = {"add": "add.rn", "subtract": "sub.rn", "multiply": "mul.rn"}
_WHOLE = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "rint": "rni"}
_BOUNDED = {"at_least": "max.NaN", "at_most": "min.NaN"}
AMPERE = (8, 0)


class PtxArithmetic(Arithmetic):
    def __init__(self, code: Code, precision: Precision, capability: tuple[int, int]) -> None:
        super().__init__(code, precision)
        self.capability = capability
        self.has_nan_maximum = precision.bits == 32 and capability >= AMPERE

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """NaN if either is, in one instruction where `has_nan_maximum`."""
        return self._instruction("max.NaN", [a, b])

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
        """One correction of an estimate. `div.rn` adds a branch that costs 7% of the bandwidth."""
        inverse = self._instruction("rcp.approx.ftz", [b])
        estimate = self._instruction("mul.rn", [a, inverse])
        remainder = self._instruction("fma.rn", [self._instruction("neg", [b]), estimate, a])
        return self._instruction("fma.rn", [remainder, inverse, estimate])

    def libm(self, name: str, *args: ir.Value) -> ir.Value:
        return self.code.call(f"__nv_{name}", F64, *args)

    def _instruction(self, name: str, args: list[ir.Value]) -> ir.Value:
        register = "f" if self.precision.bits == 32 else "d"
        operands = ", ".join(f"${index}" for index in range(len(args) + 1))
        constraints = ",".join([f"={register}", *register * len(args)])
        text = f"{name}.f{self.precision.bits} {operands};"
        return self.code.assembly(text, constraints, self.type, args)
