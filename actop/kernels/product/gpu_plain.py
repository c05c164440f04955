"""The GPU's plain kernel: a thread for each result. It serves groups with one output channel."""

from collections.abc import Callable

from actop.codegen.builder import Code, Int, Variable
from actop.kernels.product.gpu_work import B, GpuWork, word_count
from actop.launch.cuda.compiler import Source
from actop.launch.kernel import BLOCK, Kernel


def source(kernel: Kernel, *, runs_across: bool) -> Source:
    """With `runs_across`, neighbouring threads take neighbouring groups, and otherwise rows.

    A piece must be whole runs of the innermost axis of the terms.
    """

    def emit(code: Code, word: Callable[[int], Int], capability: tuple[int, int]) -> None:
        work = GpuWork(code, kernel, word, capability)
        problem, number = work.problem, work.block * BLOCK + work.member
        near, far = (problem.groups.extent, problem.rows.size)[:: 1 if runs_across else -1]
        line = number // near
        piece = line // far
        group, row = (number - line * near, line - piece * far)[:: 1 if runs_across else -1]
        with code.when(piece * problem.piece_terms < problem.terms.size):
            _sum(work, group, row, piece)

    return Source(repr((kernel.key, "plain", runs_across)), word_count(kernel), emit)


def _sum(work: GpuWork, group: Int, row: Int, piece: Int) -> None:
    code, problem, terms = work.code, work.problem, work.problem.terms
    indices, total = problem.rows.indices(row), Variable(code, work.math.type(0))
    start, begin = problem.rows.place(work.start(group), indices), piece * problem.piece_terms
    outer, middle = map(code.variable, terms.indices(begin)[:2])
    with code.range(begin, terms.size.min(begin + problem.piece_terms), terms.inner.extent):
        with code.range(0, terms.inner.extent) as inner:
            place = terms.place(start, (outer.value, middle.value, inner))
            a = work.load_or_zero(place.a, work.narrow(place.row), work.narrow(place.column))
            work.add_product(a, work.load(B, place.b), total)
        wraps = middle.value + 1 == terms.middle.extent
        outer.value += code.flag(wraps)
        middle.value = code.choose(wraps, 0, middle.value + 1)
    work.finish(total.get(), work.result_row(indices, piece), group)
