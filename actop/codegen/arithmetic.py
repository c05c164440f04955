"""Lowered expressions as LLVM instructions, on scalars or on vectors."""

import copy
from collections.abc import Iterable, Sequence
from functools import reduce

from llvmlite import ir

from actop.codegen.builder import F32, F64, I1, I32, Code, Int, Variable
from actop.functor.expression import Value, input_at
from actop.functor.precision import Precision
from actop.functor.program import Program

Known = dict[Value, ir.Value]
"""The nodes that have been emitted so far."""

_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "quotient": "fdiv",
    "vanishing_quotient": "fdiv",
    "negative": "fneg",
    "and": "and_",
    "or": "or_",
    "not": "not_",
    "where": "select",
}
_INTRINSICS = {
    "absolute": "fabs",
    **{name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
}
RARE = ("libm", "rarely", "mostly")
"""The operations on (needed, usual, *inputs) that call a function in the lanes that need it."""
_ORDERED = {"less": "<", "less_equal": "<=", "equal": "=="}
_QUIET = ("constant", "add", "subtract", "multiply", "divide", "fma")  # never a signalling NaN


def type_suffix(kind: ir.Type) -> str:
    """Spells a type as the name of an overloaded intrinsic does."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return str(kind.intrinsic_name)


class Arithmetic:
    """Emits operations on `lanes` elements at once, or on a scalar if `lanes` is None."""

    def __init__(self, code: Code, precision: Precision, lanes: int | None = None) -> None:
        self.code, self.builder, self.precision, self.lanes = code, code.builder, precision, lanes
        self.element, self.size = F32 if precision.bits == 32 else F64, precision.bits // 8
        self.type = self.of(self.element)

    def of(self, element: ir.Type) -> ir.Type:
        return element if self.lanes is None else ir.VectorType(element, self.lanes)

    def constant(self, element: ir.Type, value: float) -> ir.Value:
        return self.spread(element(value))

    def spread(self, scalar: ir.Value) -> ir.Value:
        """Broadcasts a scalar to every lane."""
        if self.lanes is None:
            return scalar
        first = self.builder.insert_element(self.of(scalar.type)(ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, self.of(I32)(None))

    def convert(self, value: ir.Value, kind: ir.Type | None = None) -> ir.Value:
        """Converts between float32 and float64: by default, to the type of the computation."""
        kind = kind or self.type
        cast = self.builder.fpext if kind == self.of(F64) else self.builder.fptrunc
        return cast(value, kind)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        """Gives a * b + c, which is fused if the processor has that instruction."""
        return self.code.call(f"llvm.fmuladd.{type_suffix(self.type)}", self.type, a, b, c)

    def to_single_for_half(self, value: ir.Value) -> ir.Value:
        """A float64 is rounded to odd, so that rounding it again to a half adds no error."""
        builder, single = self.builder, self.convert(value, self.of(F32))
        if value.type == single.type:
            return single
        back, bits = self.convert(single, value.type), builder.bitcast(single, self.of(I32))
        above, below = (builder.fcmp_ordered(sign, back, value) for sign in "><")
        is_negative = builder.icmp_signed("<", bits, bits.type(None))
        went_out = builder.zext(builder.select(is_negative, below, above), bits.type)
        is_inexact = builder.zext(builder.or_(above, below), bits.type)
        return builder.bitcast(builder.or_(builder.sub(bits, went_out), is_inexact), single.type)

    def settle_nan(self, value: ir.Value) -> ir.Value:
        """Gives every NaN one bit pattern, since the compiler chooses whose payload survives."""
        ones = self.builder.bitcast(self.constant(ir.IntType(self.precision.bits), -1), self.type)
        return self.builder.select(self.builder.fcmp_unordered("uno", value, value), ones, value)

    def evaluate(self, nodes: Iterable[Value], known: Known) -> None:
        """Adds the nodes, listed arguments first, to `known`, which holds the leaves."""
        for value in nodes:
            if value not in known:
                known[value] = self.operate(value, [known[arg] for arg in value.args])

    def operate(self, value: Value, args: list[ir.Value]) -> ir.Value:
        op, builder = value.op, self.builder
        if op in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[op])(*args)
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{type_suffix(self.type)}"
            return self.code.call(name, self.type, *args)
        if op in _ORDERED:
            quiet = (
                arg if each.op in _QUIET else self.quiet(arg)
                for each, arg in zip(value.args, args, strict=True)
            )
            return builder.fcmp_ordered(_ORDERED[op], *(args if op == "equal" else quiet))
        match op:
            case "constant":
                return self.constant(self.element, self.precision.round(value.payload))
            case "truth":
                return self.constant(I1, value.payload)
            case "not_equal":
                return builder.fcmp_unordered("!=", *args)
            case "at_least" | "at_most":
                x, bound = args
                beyond = builder.fcmp_ordered("<" if op == "at_least" else ">", x, bound)
                return builder.select(beyond, bound, x)
            case "bitwise":
                operation, integer = value.payload
                element = ir.IntType(self.precision.bits)
                bits = builder.bitcast(args[0], self.of(element))
                result = getattr(builder, operation)(bits, self.constant(element, integer))
                return builder.bitcast(result, self.type)
            case "unusual":
                return args[0]
            case "mostly" if self.lanes is None:  # a branch would stop a user's loop vectorising
                return self._by_program(value.payload, args[2:])
            case "libm" | "rarely" | "mostly":
                return self.rarely([(value, args)])[0]
        raise AssertionError(f"{op} should have been lowered")

    def quiet(self, value: ir.Value) -> ir.Value:
        """Quiets a signalling NaN, where the processor could compare it unlike other NaNs."""
        return value

    def libm(self, name: str, *args: ir.Value) -> ir.Value:
        return self.code.call(name, F64, *args)

    def _by_libm(self, name: str, args: Sequence[ir.Value]) -> ir.Value:
        """Calls a function of the C library, one lane at a time."""
        builder, doubles = self.builder, [self.convert(arg, self.of(F64)) for arg in args]
        if self.lanes is None:
            return self.convert(self.libm(name, *doubles))
        exact = Variable(self.code, doubles[0])
        with self.code.range(0, self.lanes) as lane:
            element = self.libm(name, *(builder.extract_element(d, lane.ir) for d in doubles))
            exact.set(builder.insert_element(exact.get(), element, lane.ir))
        return self.convert(exact.get())

    def _by_program(self, program: Program, inputs: Sequence[ir.Value]) -> ir.Value:
        known = {input_at(index): each for index, each in enumerate(inputs)}
        self.evaluate(program.nodes(), known)
        return known[program.outputs[0]]

    def rarely(self, calls: Sequence[tuple[Value, Sequence[ir.Value]]]) -> list[ir.Value]:
        """Emits several `RARE` nodes, each with a set of its arguments, behind a single branch."""
        builder, results = self.builder, [Variable(self.code, args[1]) for _, args in calls]
        conditions = {id(args[0]): args[0] for _, args in calls}
        with self.code.when(self.any(reduce(builder.or_, conditions.values())), likely=False):
            for result, (value, (needed, usual, *inputs)) in zip(results, calls, strict=True):
                careful = builder.call(self._function(value), inputs)
                result.set(builder.select(needed, careful, usual))
        return [result.get() for result in results]

    def any(self, condition: ir.Value) -> Int:
        """Tells whether a condition holds in any lane."""
        return Int(self.builder, self.builder.bitcast(condition, ir.IntType(self.lanes or 1))) != 0

    def _function(self, value: Value) -> ir.Function:
        """Defines rare work out of line, where it costs an unrolled loop no code or registers."""
        what = value.payload if value.op == "libm" else value.payload.digest()
        module, name = self.builder.module, f"rarely_{what}_{type_suffix(self.type)}"
        if name not in module.globals:
            kind = ir.FunctionType(self.type, [self.type] * (len(value.args) - 2))
            function = ir.Function(module, kind, name)
            function.linkage = "internal"
            # Caller and callee must agree on the width of a vector register.
            widths = {each for each in self.builder.function.attributes if "vector-width" in each}
            set.update(function.attributes, {"noinline", "cold"}, widths)
            inside = copy.copy(self)
            inside.code = type(self.code)(ir.IRBuilder(function.append_basic_block()))
            inside.builder = inside.code.builder
            compute = inside._by_libm if value.op == "libm" else inside._by_program
            inside.builder.ret(compute(value.payload, function.args))
        return module.globals[name]
