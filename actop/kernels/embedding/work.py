"""What both back ends' embedding kernels are given, and how generated code reads it.

Indices and offsets are never trusted: an offset is clamped as it is read, and a row is read only
if `is_row` holds.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from actop.codegen.builder import I64, WORD, Code, Int, IntLike
from actop.codegen.storage import STORED
from actop.kernels.toolkit import words
from actop.kernels.toolkit.coding import Coding
from actop.launch.job import Field, Job
from actop.launch.kernel import Access, Operand

Mode: TypeAlias = Literal["sum", "mean", "none"]
INDICES, OFFSETS, WEIGHTS, FURTHER = range(4)
"""Places among a kernel's operands. The activation's further inputs come last but for the result.

To the program, the first input is the finished sum.
"""

PRUNED = -1
MOST_COLUMNS = 2**16  # of a table
NOTHING_FOUND = 0x7F7F7F7F7F7F7F7F  # in a `Report`; a GPU fills it in a byte at a time


class Table(NamedTuple):
    """Where a table lies. Strides are bytes from row to row."""

    coding: Coding
    rows: int
    width: int
    codes: int
    codes_stride: int
    affine: int
    affine_stride: int

    @property
    def code_bytes(self) -> int:
        return self.width * self.coding.bits // 8


class Pooling(NamedTuple):
    """What is fixed when a kernel is compiled, beside its `Kernel`."""

    mode: Mode
    is_weighted: bool
    is_padded: bool  # whether `Feature.padding` names a row


class Feature(NamedTuple):
    """The words that describe one feature: numbers in Python, and `Int`s in generated code."""

    rows: Any
    width: Any
    codes: Any
    codes_stride: Any
    affine: Any
    affine_stride: Any
    code_bytes: Any
    column: Any  # the first of its columns in the result
    padding: Any  # a row that is left out of its bag, and of a mean's count
    reader: Any  # what a back end needs to decode these rows


class Bags(NamedTuple):
    """The sizes of a lookup, which follow the job."""

    features: Any  # the address of the first `Feature`
    feature_count: Any
    batch: Any
    offset_count: Any  # if that leaves out the last, the last bag ends with the indices
    per_task: Any  # in the back end's own unit
    widest: Any


class Chunks(NamedTuple):
    """The words after `Bags`, unless a scan has its `Report`'s address there.

    A *chunk* is an aligned range of the indices. One that lies within a bag is summed beforehand.
    """

    shift: Any  # the logarithm of a chunk's length
    address: Any  # of the chunks' sums


class Report(NamedTuple):
    """What a scan finds. Each word starts as NOTHING_FOUND, and any thread may lower it."""

    bad_offset: int  # the position of the first bad offset
    bad_index: int  # the first bad index's position * the count of features + its feature
    long_bags: int  # on a CPU, lowered by the count of indices in long bags


def integer_at(code: Code, operand: Operand, address: Int, offset: Int) -> Int:
    stored = code.load(address, STORED[operand.dtype], offset, None if code.is_on_gpu else 1)
    return Int(code.builder, code.builder.sext(stored, I64))


def stride_of(operand: Operand, stride: Int) -> IntLike:
    return operand.itemsize if operand.access is Access.CONTIGUOUS else stride


def is_row(index: Int, feature: Feature, pooling: Pooling) -> Int:
    is_inside = index.is_below(feature.rows)
    return is_inside & (index != feature.padding) if pooling.is_padded else is_inside


class BagWork:
    """A job and its `Bags`, as generated code sees them."""

    def __init__(self, job: Job, rest: Iterator[Int]) -> None:
        self.code, self.job, self.bags = job.code, job, words.read(Bags, rest)
        self.index_count = self.job[Field.COLUMNS]
        self.bag_count = self.bags.batch * self.bags.feature_count
        self.index, self.given_offset = (partial(self._integer, i) for i in (INDICES, OFFSETS))

    def _integer(self, operand: int, position: Int) -> Int:
        job = self.job
        offset = position * job.stride(operand)
        return integer_at(self.code, job.kernel.operands[operand], job.addresses[operand], offset)

    def offset(self, bag: Int) -> Int:
        """Gives the position of a bag's first index, clamped to the indices."""
        count = self.index_count
        position = self.code.variable(count)
        with self.code.when(bag < self.bags.offset_count, likely=True):
            position.value = self.given_offset(bag).max(0).min(count)
        return position.value

    def span(self, bag: Int) -> tuple[Int, Int]:
        begin = self.offset(bag)
        return begin, self.offset(bag + 1).max(begin)

    def is_bad_offset(self, position: Int) -> Int:
        offset, before = self.given_offset(position), self.given_offset((position - 1).max(0))
        return (offset < before) | (offset < 0) | (offset > self.index_count)

    def is_bad_index(self, position: Int, rows: Int) -> Int:
        return ~(self.index(position) - PRUNED).is_below(rows - PRUNED)

    def feature_address(self, number: Int) -> Int:
        return self.bags.features + number * (len(Feature._fields) * WORD)

    def feature(self, number: Int) -> Feature:
        return words.read_at(Feature, self.code, self.feature_address(number))

    def feature_at(self, position: Int) -> Int:
        """Finds the feature whose bags hold an index: -1 before them all, or their count after."""
        batch, edges = self.bags.batch, self.bags.feature_count + 1
        return self.search(edges, lambda edge: self.offset(edge * batch) > position) - 1

    def bag_around(self, begin: Int, end: Int) -> tuple[Int, Int]:
        """Finds the bag at the position `begin`, and whether it reaches as far as `end`."""
        bag = self.search(self.bag_count, lambda bag: self.offset(bag + 1) > begin)
        first, last = self.span(bag)
        return bag, (bag < self.bag_count) & (first <= begin) & (end <= last)

    def search(self, count: Int, has_passed: Callable[[Int], Int]) -> Int:
        """Bisects for the first number below `count` that has passed a mark, or else `count`.

        Whatever the offsets, a later mark never gives a smaller number.
        """
        code = self.code
        low, high = code.variable(0), code.variable(count)
        with code.loop_while(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            passed = has_passed(middle)
            low.value = code.choose(passed, low.value, middle + 1)
            high.value = code.choose(passed, middle, high.value)
        return low.value

    def row(self, number: Int) -> list[Int]:
        """Gives each operand's address at column zero of this row of the result."""
        return self.job.advance(self.job.addresses, self.job.kept, number)


class Scan(BagWork):
    """The work of a kernel that fills in a `Report`, whose address is the word after `Bags`."""

    def __init__(self, job: Job, rest: Iterator[Int]) -> None:
        super().__init__(job, rest)
        self._report = next(rest)

    def note(self, field: str, value: Int, operation: str = "min") -> None:
        self.code.atomic(operation, self._report + Report._fields.index(field) * WORD, value)

    def check_ends(self) -> None:
        """Notes the first or the last offset as bad if it leaves an index in no bag."""
        for bag, end in ((self.code.integer(0), 0), (self.bag_count, self.index_count)):
            with self.code.when(self.offset(bag) != end):
                self.note("bad_offset", bag)
