"""A GEMM with gathered rows, around the micro-kernel: c[m, n] += a[rows[m] + steps[k]] * b[k, n].

`rows` and `steps` are tables of byte offsets, so the windows of an image are read where they lie.
Lanes run along N, and a *panel* is NR columns.
"""

from enum import Enum
from typing import NamedTuple

from actop.codegen.builder import WORD, Code, Int
from actop.functor.precision import Precision
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_microkernel import (
    Order,
    Tile,
    broadcast_loader,
    gathered_walk,
    vector_loader,
)
from actop.kernels.toolkit.cpu_thread import subroutine
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import processor

_MOST_KC = 512  # so that a panel's block of K stays in the L2 cache


class Lanes(Enum):
    """The axis of a convolution that a vector's lanes run along."""

    CHANNELS = "N is the output channels: a is the image, and b is the packed filters."
    DEPTHWISE = "N is the channels of both operands, so a too has an element for each lane."
    PIXELS = "N is the pixels: a is the filters, and b is the image, which is gathered too."


class Gathered(NamedTuple):
    """An M x K matrix, with the address of a table of byte offsets for each axis."""

    address: Int
    rows: Int
    m: Int
    steps: Int
    k: Int


class Matrix(NamedTuple):
    address: Int
    stride: Int  # bytes from row to row; for b with lanes along pixels, a table of offsets


class Gemm(NamedTuple):
    """The arguments of the function at `address`. Along N it reads and writes whole vectors."""

    a: Gathered
    b: Matrix
    n: Int
    c: Matrix
    adds: Int  # whether c has a value already


def address(lanes: Lanes, precision: Precision, order: Order = Order.C_FIRST) -> int:
    def emit(code: Code) -> None:
        math = Simd(code, precision, processor().lanes(precision))
        _blocks(math, lanes, order, words.read_at(Gemm, code, code.arguments[0]))

    return subroutine((lanes, precision, order), emit)


def _blocks(math: Simd, lanes: Lanes, order: Order, whole: Gemm) -> None:
    code, widest, is_table = math.code, processor().tile_vectors, lanes is Lanes.PIXELS
    vectors = (whole.n * math.size).ceil_div(math.nbytes)
    (a, rows, m, steps, depth), (b, stride) = whole.a, whole.b
    kc = depth.ceil_div(depth.ceil_div(_MOST_KC))
    with code.range(0, vectors, widest) as first, code.range(0, depth, kc) as k:
        offset, panel = first * math.nbytes, b + first * math.nbytes
        start = a + offset if lanes is Lanes.DEPTHWISE else a
        block = whole._replace(
            a=Gathered(start, rows, m, steps + k * WORD, kc.min(depth - k)),
            b=Matrix(panel, stride + k * WORD) if is_table else Matrix(panel + k * stride, stride),
            c=whole.c._replace(address=whole.c.address + offset),
            adds=whole.adds | k,
        )
        for width in range(1, widest + 1):
            with code.when((vectors - first).min(widest) == width):
                row = code.variable(0)
                for height in (6 if width == widest else 8, 4, *[3] * is_table, 2, 1):
                    with code.loop_while(lambda: row.value + height <= m):  # noqa: B023
                        _tile(Tile(math, height, width), lanes, order, block, row.value)
                        row.value += height


def _tile(tile: Tile, lanes: Lanes, order: Order, gemm: Gemm, first: Int) -> None:
    math, code, width = tile.math, tile.math.code, tile.width
    rows = [gemm.a.address + code.word(gemm.a.rows, first + r) for r in range(len(tile.rows))]
    c = [gemm.c.address + (first + r) * gemm.c.stride for r in range(len(rows))]
    is_depthwise, is_table = lanes is Lanes.DEPTHWISE, lanes is Lanes.PIXELS
    a = vector_loader(math, rows, width) if is_depthwise else broadcast_loader(math, rows)
    walk = gathered_walk(code, gemm.a.k, gemm.a.steps, gemm.b.stride, b_is_table=is_table)
    with tile.stored_in(c, gemm.adds != 0, order):
        tile.multiply(walk, a, vector_loader(math, [gemm.b.address], width))
