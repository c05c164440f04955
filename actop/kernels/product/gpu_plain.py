"""The GPU's plain GEMM, with a thread for each result. It serves groups with one output channel."""

from typing import NamedTuple

from actop.codegen.builder import Int, IntLike
from actop.kernels.product.gpu_work import CHAIN, B, GemmThread
from actop.kernels.toolkit.accumulators import Accumulators, Reserve
from actop.kernels.toolkit.epilogue import finish_element
from actop.launch.kernel import BLOCK


class PlainScheme(NamedTuple):
    runs_across: bool  # whether neighbouring threads take neighbouring groups, or else rows
    is_long: bool  # whether K is summed in blocks


class PlainThread(GemmThread[PlainScheme]):
    """A split must be whole runs of K's innermost axis."""

    def emit(self) -> None:
        problem, order = self.problem, 1 if self.scheme.runs_across else -1
        number = self.block * BLOCK + self.thread
        near, far = (problem.groups.extent, problem.rows.size)[::order]
        line = number // near
        split = line // far
        group, row = (number - line * near, line - split * far)[::order]
        with self.code.when(split * problem.k_per_split < problem.k.size):
            self._sum(group, row, split)

    def _sum(self, group: Int, row: Int, split: Int) -> None:
        code, problem, k = self.code, self.problem, self.problem.k
        indices, total = problem.rows.indices(row), Accumulators(self.math, 1)
        start, begin = problem.rows.place(self.start(group), indices), split * problem.k_per_split
        outer, middle = map(code.variable, k.indices(begin)[:2])
        reserve = Reserve(self.math, total.each, code.integer(0)) if self.scheme.is_long else None

        def add(first: IntLike, last: Int) -> None:
            with code.range(first, last) as inner:
                place = k.place(start, (outer.value, middle.value, inner))
                a = self.load_or_zero(place.a, code.narrow(place.row), code.narrow(place.column))
                total.add_products([a], [self.load(B, place.b)])

        with code.range(begin, k.size.min(begin + problem.k_per_split), k.inner.extent):
            if reserve:
                with code.range(0, k.inner.extent, CHAIN) as first:
                    add(first, k.inner.extent.min(first + CHAIN))
                    reserve.take()
            else:
                add(0, k.inner.extent)
            wraps = middle.value + 1 == k.middle.extent
            outer.value += code.flag(wraps)
            middle.value = code.choose(wraps, 0, middle.value + 1)
        if reserve:
            reserve.give_back()
        finish_element(self, total.get()[0], self.result_row(indices, split), group)
