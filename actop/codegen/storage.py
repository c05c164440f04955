"""Loads and stores, which convert in registers between a dtype and the computation's type."""

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F32, F64, I8, I16, I32, Int

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBER = "number"  # the dtype of a float64 that is passed by value, in place of an address
POSITION = "position"  # the dtype of an operand whose value is its address, which counts from zero
STORED = {
    **dict(zip(FLOATS, (I16, I16, F32, F64), strict=True)),
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": I8,
}
ITEMSIZE = {
    name: getattr(kind, "width", 32 if kind is F32 else 64) // 8 for name, kind in STORED.items()
}
ITEMSIZE |= {
    NUMBER: 0,
    POSITION: 1,
    "complex64": 8,
    "complex128": 16,
}  # no kernel reads the last two

_SIGN, _HALF_INFINITY, _HALF_NAN, _HALF_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_BFLOAT_NAN, _INFINITY = 0x7FC0, 0x7F800000
_REBIAS = (127 - 15) << 23
_DROPPED_BITS = {"float16": 13, "bfloat16": 16}


class Storage(Arithmetic):
    """Arithmetic on values that are loaded from and stored to arrays of any dtype."""

    alignment: int | None = None  # that an array's elements are known to have; None is natural

    @property
    def native_half(self) -> bool:
        """Whether LLVM may convert float16 itself. Otherwise integer instructions do."""
        return False

    def load(self, address: Int, dtype: str) -> ir.Value:
        if dtype == POSITION:
            return self.spread(self.builder.sitofp(address.ir, self.element))
        stored = self.code.load(address, self.of(STORED[dtype]), align=self.alignment)
        return self.widen(stored, dtype)

    def store(self, address: Int, value: ir.Value, dtype: str, *, adds: bool = False) -> None:
        if adds:
            value = self.builder.fadd(self.load(address, dtype), value)
        self.code.store(address, self.narrow(value, dtype), align=self.alignment)

    def widen(self, stored: ir.Value, dtype: str) -> ir.Value:
        builder = self.builder
        if dtype == "bool":  # any byte but zero is true
            stored = builder.icmp_unsigned("!=", stored, stored.type(None))
        if dtype not in FLOATS:
            to_float = builder.sitofp if dtype.startswith("int") else builder.uitofp
            return to_float(stored, self.type)
        if dtype == "bfloat16":
            stored = self._float(builder.shl(builder.zext(stored, self.of(I32)), self._int(16)))
        elif dtype == "float16" and self.native_half:
            stored = builder.fpext(builder.bitcast(stored, self.of(ir.HalfType())), self.of(F32))
        elif dtype == "float16":
            stored = self._from_half_bits(builder.zext(stored, self.of(I32)))
        return self.convert(stored)

    def narrow(self, value: ir.Value, dtype: str) -> ir.Value:
        builder = self.builder
        if ITEMSIZE[dtype] > 2:
            return self.convert(value, self.of(STORED[dtype]))
        value = self.to_single_for_half(value)
        if dtype == "float16" and self.native_half:
            return builder.bitcast(builder.fptrunc(value, self.of(ir.HalfType())), self.of(I16))
        if dtype == "float16":
            bits, nan = self._to_half_bits(value), _HALF_NAN
        else:
            bits, nan = self._round_off(self._bits(value), _DROPPED_BITS[dtype]), _BFLOAT_NAN
        is_nan = builder.fcmp_unordered("!=", value, value)
        return builder.trunc(builder.select(is_nan, self._int(nan), bits), self.of(I16))

    def _from_half_bits(self, half: ir.Value) -> ir.Value:
        builder = self.builder
        size = builder.and_(half, self._int(_SIGN - 1))
        moved = builder.shl(size, self._int(_DROPPED_BITS["float16"]))
        units = builder.sitofp(size, self.of(F32))
        subnormal = self._bits(builder.fmul(units, self.constant(F32, 2.0**-24)))
        bits = builder.select(
            self._below(size, _HALF_INFINITY),
            builder.add(moved, self._int(_REBIAS)),
            builder.or_(moved, self._int(_INFINITY)),
        )
        bits = builder.select(self._below(size, _HALF_NORMAL), subnormal, bits)
        return self._float(builder.or_(bits, builder.shl(builder.xor(half, size), self._int(16))))

    def _to_half_bits(self, value: ir.Value) -> ir.Value:
        builder, bits = self.builder, self._bits(value)
        size = builder.and_(bits, self._int(2**31 - 1))
        normal = self._round_off(builder.sub(size, self._int(_REBIAS)), _DROPPED_BITS["float16"])
        half = builder.select(
            self._below(normal, _HALF_INFINITY), normal, self._int(_HALF_INFINITY)
        )
        # One half's last place is float16's smallest step, so adding it rounds a subnormal.
        offset = self.constant(F32, 0.5)
        subnormal = builder.sub(
            self._bits(builder.fadd(self._float(size), offset)), self._bits(offset)
        )
        half = builder.select(self._below(size, _REBIAS + (1 << 23)), subnormal, half)
        return builder.or_(half, builder.lshr(builder.xor(bits, size), self._int(16)))

    def _round_off(self, bits: ir.Value, places: int) -> ir.Value:
        """Shifts right by `places`, rounding to nearest with ties to even."""
        builder = self.builder
        odd = builder.and_(builder.lshr(bits, self._int(places)), self._int(1))
        raised = builder.add(builder.add(bits, self._int(2 ** (places - 1) - 1)), odd)
        return builder.lshr(raised, self._int(places))

    def _below(self, bits: ir.Value, limit: int) -> ir.Value:
        return self.builder.icmp_unsigned("<", bits, self._int(limit))

    def _int(self, value: int) -> ir.Value:
        return self.constant(I32, value)

    def _bits(self, value: ir.Value) -> ir.Value:
        return self.builder.bitcast(value, self.of(I32))

    def _float(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, self.of(F32))
