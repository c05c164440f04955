"""The arithmetic of pooling, the same for a CPU's vectors and a GPU's threads.

A window's *winner* is the number of the tap that holds its maximum. The backward gathers, for each
pixel, from the windows that cover it, so no two threads write to one place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import inf
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, Int, Variable
from actop.codegen.storage import Storage
from actop.kernels.convolution.geometry import Box

IMAGE, POOLED, WINNERS = range(3)
"""The operands: `x` or `dx`, `y` or `dy`, and any winners."""


class Windows(NamedTuple):
    """Along one axis, window `o` starts at o * stride - before."""

    size: Any  # of the image
    outputs: Any
    taps: Any
    stride: Any
    before: Any
    counted: Any  # how much of the padding on each side an average counts

    @property
    def fixed(self) -> tuple[int, ...]:
        """Gives what a kernel is compiled for, so that its loops unroll and it divides cheaply."""
        return self[2:]


class Strides(NamedTuple):
    image: Box
    pooled: Box
    winners: Box


class Problem(NamedTuple):
    """The words after the job."""

    images: Any
    channels: Any
    rows: Windows
    columns: Windows
    strides: Strides
    span: Any  # how many channels a CPU's task takes

    def plane(self, is_backward: bool) -> list[Int]:
        """Gives the height and the width of what a kernel writes."""
        return [axis.size if is_backward else axis.outputs for axis in (self.rows, self.columns)]

    def starts(self, addresses: list[Int], image: Int, channel: Int) -> list[Int]:
        """Gives the address of one plane in each operand."""
        pairs = zip(addresses, self.strides, strict=False)
        return [address + image * own.image + channel * own.channel for address, own in pairs]


class Scheme(NamedTuple):
    is_max: bool
    is_backward: bool
    lanes_are_columns: bool  # or else channels
    rows: tuple[int, ...]  # `Windows.fixed`
    columns: tuple[int, ...]


Reader = Callable[[int], ir.Value]  # from an operand's place


class Site(ABC):
    """The elements that one step computes. `starts` are the addresses of their planes."""

    def __init__(self, math: Storage, scheme: Scheme, problem: Problem, starts: list[Int]) -> None:
        self.math, self.scheme, self.starts = math, scheme, starts
        self.code, self.builder = math.code, math.builder
        self.rows = Windows(*problem.rows[:2], *map(self.code.integer, scheme.rows))
        self.columns = Windows(*problem.columns[:2], *map(self.code.integer, scheme.columns))
        self.width, self.stride = scheme.columns[:2]  # of a window, as Python's numbers
        self.strides = problem.strides
        self.nothing = math.constant(math.element, -inf if scheme.is_max else 0.0)

    def emit(self, row: Int, column: Int) -> None:
        if self.scheme.is_backward:
            self._gather(row, column)
            return
        top, left = _start(self.rows, row), self._left(self.lanes(column))
        results = (self._maximum if self.scheme.is_max else self._average)(top, left, column)
        for operand, value in zip(range(POOLED, len(self.starts)), results, strict=False):
            self.store(operand, row, column, value)

    def _maximum(self, top: Int, left: Int, column: Int) -> list[ir.Value]:
        """Gives the maximum and its tap: as in PyTorch the first of equals, or the last NaN.

        NaNs are noted on the side, which keeps their test out of the chain of comparisons.
        """
        code, builder, (first, end) = self.code, self.builder, _inside(self.rows, top)
        none, nan = (self.math.constant(self.math.element, each) for each in (-1.0, float("nan")))
        corner = self._number(self.each(first * self.width) + (left * -1).max(0))
        best, winner, of_nan = (Variable(code, each) for each in (self.nothing, corner, none))
        with code.range(first, end) as down, self.taps(top + down, column) as (across, value):
            tap = self._number(self.each(down * self.width + across))
            wins = builder.fcmp_ordered(">", value, best.get())
            best.set(builder.select(wins, value, best.get()))
            winner.set(builder.select(wins, tap, winner.get()))
            mark = tap if len(self.starts) > WINNERS else value  # which saves making the tap
            is_nan = builder.fcmp_unordered("uno", value, value)
            of_nan.set(builder.select(is_nan, mark, of_nan.get()))
        has_nan = builder.fcmp_unordered("!=", of_nan.get(), none)
        pairs = (nan, best.get()), (of_nan.get(), winner.get())
        return [builder.select(has_nan, *pair) for pair in pairs]

    def _average(self, top: Int, left: Int, column: Int) -> list[ir.Value]:
        """Sums each row apart, so that a large window loses few digits."""
        code, builder, total = self.code, self.builder, Variable(self.code, self.nothing)
        with code.range(*_inside(self.rows, top)) as down:
            own = Variable(code, self.nothing)
            with self.taps(top + down, column) as (_, value):
                own.set(builder.fadd(own.get(), value))
            total.set(builder.fadd(total.get(), own.get()))
        return [self._share(total.get(), top, left)]

    def _gather(self, row: Int, column: Int) -> None:
        code, builder, columns = self.code, self.builder, self.columns
        total = Variable(code, zero := self.math.constant(self.math.element, 0.0))
        with (
            code.range(*_covering(self.rows, row)) as down,
            self.windows(down, column) as (across, covers, read),
        ):
            top, left = _start(self.rows, down), self._left(across)
            if self.scheme.is_max:
                tap = self.each((row - top) * columns.taps) + self.lanes(column) - left
                has_won = builder.fcmp_ordered("==", read(WINNERS), self._number(tap))
                share = builder.select(has_won, read(POOLED), zero)
            else:
                share = self._share(read(POOLED), top, left)
            share = share if covers is None else builder.select(covers.ir, share, zero)
            total.set(builder.fadd(total.get(), share))
        self.store(IMAGE, row, column, total.get())

    def _left(self, windows: Int) -> Int:
        return windows * self.stride - self.each(self.columns.before)

    def _share(self, value: ir.Value, top: Int, left: Int) -> ir.Value:
        """Divides by the count of the window that starts there."""
        height, across = self.each(_count(self.rows, top)), Windows(*map(self.each, self.columns))
        return self.builder.fdiv(value, self._number(height * _count(across, left)))

    def _number(self, whole: Int) -> ir.Value:
        return self.builder.sitofp(whole.ir, self.math.type)

    def each(self, whole: Int) -> Int:
        """Gives every lane this integer, in 32 bits."""
        return Int(self.builder, self.math.spread(self.builder.trunc(whole.ir, I32)))

    def lanes(self, column: Int) -> Int:
        """Gives each lane's column, from the first one's."""
        return self.each(column)

    def address(self, operand: int, row: Int, column: Int) -> Int:
        strides = self.strides[operand]
        return self.starts[operand] + row * strides.row + column * strides.column

    @abstractmethod
    def taps(self, row: Int, window: Int) -> AbstractContextManager[tuple[Int, ir.Value]]:
        """Loops over a window's taps in one row of the image. Padding reads as `nothing`."""

    @abstractmethod
    def windows(
        self, row: Int, column: Int
    ) -> AbstractContextManager[tuple[Int, Int | None, Reader]]:
        """Loops over one row of windows: each lane's, whether that covers it, and its values."""

    @abstractmethod
    def store(self, operand: int, row: Int, column: Int, value: ir.Value) -> None: ...


class Pixel(Site):
    """A site whose lanes all lie at one pixel."""

    @contextmanager
    def taps(self, row: Int, window: Int) -> Iterator[tuple[Int, ir.Value]]:
        left = _start(self.columns, window)
        with self.code.range(*_inside(self.columns, left)) as tap:
            yield tap, self.load(IMAGE, self.address(IMAGE, row, left + tap))

    @contextmanager
    def windows(self, row: Int, column: Int) -> Iterator[tuple[Int, None, Reader]]:
        with self.code.range(*_covering(self.columns, column)) as own:
            yield self.each(own), None, lambda at: self.load(at, self.address(at, row, own))

    @abstractmethod
    def load(self, operand: int, address: Int) -> ir.Value: ...


def _covering(axis: Windows, place: Int) -> tuple[Int, Int]:
    """Gives the range of the windows that cover a place in the image."""
    padded = place + axis.before
    first = (padded - axis.taps + 1).max(0).ceil_div(axis.stride)
    return first, (padded // axis.stride + 1).min(axis.outputs)


def _inside(axis: Windows, start: Int) -> tuple[Int, Int]:
    """Gives the range of a window's taps that lie in the image."""
    return (start * -1).max(0), axis.taps.min(axis.size - start)


def _start(axis: Windows, window: Int) -> Int:
    return window * axis.stride - axis.before


def _count(axis: Windows, start: Int) -> Int:
    return (start + axis.taps).min(axis.size + axis.counted) - start.max(axis.counted * -1)
