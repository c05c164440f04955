"""Turns packed codes into floats on a GPU."""

from itertools import product

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F32, I32

SHRINK = 2.0**-30
_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"
_ONE, _FRACTION_BITS = 127, 23  # float32's exponent field for 1, and the bits below that field


def decoded(math: Arithmetic, words: list[ir.Value], bits: int) -> list[ir.Value]:
    """Converts the codes in 32-bit words, without the GPU's slow instruction for that.

    A code is masked where it lies, under the exponent that makes its lowest bit worth 1, and
    the power of two that this adds is subtracted.
    """
    builder, values = math.builder, []
    for half in (part for word in words for part in (word, builder.lshr(word, I32(16)))):
        for shift in range(0, 16, bits):
            mask, power = (1 << bits) - 1 << shift, _FRACTION_BITS - shift
            operands = [half, I32(mask), I32(_ONE + power << _FRACTION_BITS)]
            raised = builder.bitcast(math.code.assembly(_AND_OR, "=r,r,r,r", I32, operands), F32)
            values.append(math.convert(builder.fsub(raised, F32(2.0**power))))
    return values


def shrunk_values(
    math: Arithmetic, words: list[ir.Value], bits: int, pair: list[ir.Value]
) -> list[ir.Value]:
    """Gives (code * scale + bias) * SHRINK in float32, for a scale and a bias that were float16.

    A masked code is a subnormal float already, which a GPU multiplies at full speed. That saves
    `decoded`'s subtraction. The scale makes up for its smallness, but for what would overflow.
    """
    builder, (scale, bias), values = math.builder, pair, []
    bias = builder.fmul(bias, F32(SHRINK))
    for word, offset in product(words, range(0, 32, bits)):
        # Bits 8 to 23 are as high as a code can lie and still count in proportion.
        place = offset + 8 if offset < 8 else offset if offset + bits <= 24 else offset - 8
        shift = builder.shl if place > offset else builder.lshr
        masked = builder.and_(shift(word, I32(abs(place - offset))), I32((1 << bits) - 1 << place))
        factor = builder.fmul(scale, F32(SHRINK * 2.0 ** (_ONE + _FRACTION_BITS - 1 - place)))
        values.append(math.multiply_add(builder.bitcast(masked, F32), factor, bias))
    return values
