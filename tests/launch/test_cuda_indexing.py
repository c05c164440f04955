"""The GPU kernel's loops, compiled for the CPU and run a thread at a time.

Only the arithmetic, the thread's number and the exchange within a warp are stood in for, so a
machine without a GPU still checks which thread reads and writes what.
"""

import ctypes
import itertools
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import actop
from actop.arrays.execute import execute
from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, VOID, Code
from actop.kernels.elementwise import gpu_loops as loops
from actop.kernels.elementwise import gpu_sums as sums
from actop.launch import jit
from actop.launch.job import Field
from actop.operator import bind
from tests.support import PlannedForGpu


class HostArithmetic(Arithmetic):
    def __init__(self, code, precision, capability):
        super().__init__(code, precision)
        self.capability = capability


class HostCode(Code):
    """Of a function (job, block, thread, running totals)."""

    exchanges = 0

    def call_int(self, target, *args):
        return self.arguments[1 if "ctaid" in target else 2]

    def assembly(self, text, *args, **options):
        assert text.startswith("prefetch")


class HostRowSum(sums.RowSum):
    def _over_team(self, total):
        """Threads run from last to first, so a team's first member sees the sum of all."""
        place = self.code.pointer(self.code.arguments[3], F64, 8 * self.code.exchanges)
        self.code.exchanges += 1
        total = self.builder.fadd(self.builder.load(place), total)
        self.builder.store(self.builder.select((self.team.member == 0).ir, F64(0), total), place)
        return total


class Emulated(PlannedForGpu):
    has_approximate_instructions = False
    most_pieces = math.inf  # a kernel with reductions needs its threads to run together

    def launcher(self, kernel, words, size):
        def build(module, symbol):
            code = HostCode.define(module, symbol, VOID, arguments=4)
            loops.Thread(code, kernel, lambda i: code.word(code.arguments[0], i), (7, 0)).emit()
            code.builder.ret_void()

        signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 2, ctypes.c_void_p)
        thread = signature(
            jit.function(("emulated", kernel.key, Path(__file__).read_text()), build)
        )

        def run(job, tasks):
            blocks = -(-(tasks << words[Field.TEAM_SHIFT]) // loops.BLOCK)
            totals = (ctypes.c_double * 8)()
            for index in reversed(range(blocks * loops.BLOCK)):
                thread(job, *divmod(index, loops.BLOCK), totals)

        return run


@pytest.fixture
def emulate(monkeypatch):
    monkeypatch.setattr(loops, "PtxArithmetic", HostArithmetic)
    monkeypatch.setattr(loops, "RowSum", HostRowSum)
    product = actop.activation(lambda x, weight: x * weight)

    def call(role, *arrays, out):
        return execute(Emulated(), bind(product, role, {}), arrays, out, True)

    return call


def window(rng, shape, dtype, offset):
    """Small integers, `offset` elements past a 64-byte boundary, with room on either side."""
    room = np.zeros(math.prod(shape) + 128, dtype)
    start = 32 + -(room.ctypes.data // room.itemsize) % 32 + offset
    array = room[start : start + math.prod(shape)].reshape(shape)
    array[...] = rng.integers(-3, 4, shape)
    return array


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_each_element_is_written_once(dtype, emulate, rng):
    shapes = [(1,), (7,), (256,), (1021,), (1026,), (3, 5), (5, 300)]
    for shape, offset, out_offset in itertools.product(shapes, (0, 1), (0, 3, 4)):
        x, weight = window(rng, shape, dtype, offset), window(rng, shape, np.float32, 0)
        out = window(rng, shape, np.float32, out_offset)
        columns = slice(1, None) if len(shape) > 1 else slice(None)
        expected = out.base.copy()
        np.ndarray(shape, np.float32, expected, out.ctypes.data - out.base.ctypes.data)[
            ..., columns
        ] += (x * weight)[..., columns]
        emulate("forward", x[..., columns], weight[..., columns], out=out[..., columns])
        assert np.array_equal(out.base, expected)


@pytest.mark.parametrize(
    ("shape", "small"),
    [
        ((5000,), (1,)),
        ((700, 3), (3,)),
        ((40, 131), (131,)),
        ((50, 9), (50, 1)),
        ((9, 4, 701), (4, 1)),
    ],
)
def test_each_term_is_summed_once(shape, small, emulate, rng):
    dy, x = (window(rng, shape, np.float32, offset) for offset in (0, 1))
    weight = window(rng, small, np.float32, 0)
    dx, dweight = emulate("backward", dy, x, weight, out=(np.ones_like(x), np.ones_like(weight)))
    padded = (1,) * (len(shape) - len(small)) + small
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    assert np.array_equal(dx, dy * weight + 1)
    assert np.array_equal(dweight, (dy * x).sum(axes).reshape(small) + 1)
