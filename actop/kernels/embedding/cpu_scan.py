"""The CPU kernel that looks over the offsets and indices before any row is read."""

from collections.abc import Callable
from functools import partial

from actop.codegen.builder import Int
from actop.kernels.embedding.work import Scan
from actop.kernels.toolkit.cpu_thread import CpuThread

PER_TASK = 4096  # offsets, and as many indices
LONG = 2048  # indices in a bag, from which threads share it


class ScanThread(CpuThread[bool]):
    """Fills in a `Report`. The scheme says whether it checks, or only counts `long_bags`."""

    def emit(self) -> None:
        work = Scan(self.job, self.words)
        first, last = self.first_task * PER_TASK, self.last_task * PER_TASK
        _measure_bags(work, first, last)
        if self.scheme:
            _check(work, first, last)


def _measure_bags(work: Scan, first: Int, last: Int) -> None:
    code, given = work.code, (work.bags.offset_count - 1).max(0)  # bags with both their offsets
    total = code.variable(0)

    def add(length: Int) -> None:
        total.value += code.choose(length >= LONG, length.min(work.index_count), 0)

    with code.range(first, last.min(given)) as bag:
        add(work.given_offset(bag + 1) - work.given_offset(bag))
    with code.range(first.max(given), last.min(work.bag_count)) as bag:
        add(work.offset(bag + 1) - work.offset(bag))
    work.note("long_bags", total.value, "sub")


def _check(work: Scan, first: Int, last: Int) -> None:
    code, bags = work.code, work.bags

    def find(
        begin: Int, end: Int, is_bad: Callable[[Int], Int], note: Callable[[Int], None]
    ) -> None:
        """Notes each bad position. The first loop has no branch, so that LLVM vectorises it."""
        seen = code.variable(0)
        with code.range(begin, end) as position:
            seen.value |= code.flag(is_bad(position))
        again = code.choose(seen.value != 0, end, begin)
        with code.range(begin, again) as position, code.when(is_bad(position)):
            note(position)

    with code.when(first == 0):
        work.check_ends()
    find(first, last.min(bags.offset_count), work.is_bad_offset, partial(work.note, "bad_offset"))
    with code.range(0, bags.feature_count) as number:
        begin, end = (work.offset(edge * bags.batch) for edge in (number, number + 1))
        find(
            begin.max(first),
            end.min(last),
            partial(work.is_bad_index, rows=work.feature(number).rows),
            lambda position: work.note("bad_index", position * bags.feature_count + number),
        )
