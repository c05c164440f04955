"""What attention's kernels work on.

Their operands start with `q`, which stands where the score's program has its score, and that
program's other inputs. Each has a stride for the axes of the batch, the queries and the keys.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from actop.codegen.builder import Int
from actop.functor.expression import Value, input_at
from actop.functor.functions import exp, nonpositive
from actop.functor.lower import lower
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.launch.job import Grid
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis
from actop.launch.planner import Buffer

ENDLESS = 2**40  # positions
# Keeping only a logsumexp would lose the sum beside a huge maximum.
STATISTICS = 2  # a kept row is its result, its largest score, and 1 / the sum of its exponentials


class Sizes(NamedTuple):
    """The extents of a call, as Python numbers or in generated code."""

    queries: Any  # L
    keys: Any  # S
    head: Any  # E
    value_head: Any  # Ev
    # A query sees so many keys before its own position, and so many after it.
    behind: Any
    ahead: Any

    def band(self, first: Any, last: Any) -> tuple[Any, Any]:
        """The range of the keys that the queries in [first, last) see. It may be empty."""
        shift = self.keys - self.queries
        low, high = first + shift - self.behind, last + shift + self.ahead
        if isinstance(low, Int):
            return low.max(0), high.min(self.keys)
        return max(low, 0), min(high, self.keys)


class Problem(NamedTuple):
    """A call that is not empty. All its buffers have the batch's axes, and two more."""

    batch: tuple[int, ...]
    sizes: Sizes
    precision: Precision
    unit: float  # times the program's last parameter is the scale
    hiding: float | None  # the value that hides a pair in the mask, the program's last input
    score_hides: bool  # whether the formula may give -inf, which hides a pair too

    @property
    def has_band(self) -> bool:
        """Whether a query's position may limit the keys that it sees."""
        return bool(min(self.sizes.behind, self.sizes.ahead) < ENDLESS)

    @property
    def may_hide(self) -> bool:
        return self.has_band or self.score_hides or self.hiding is not None


@cache
def exponential(precision: Precision) -> Value:
    """exp(a - b), for an a that is at most b: the weights of a softmax, before their division."""
    program = Program(2, 0, (exp(nonpositive(input_at(0) - input_at(1))),), flushes=True)
    return lower(program, precision, precision.name).outputs[0]


def by_query(buffer: Buffer) -> Buffer:
    """Views an array with a row for each query as one that is the same for all keys."""
    return buffer.viewed((*buffer.layout.shape[:-1], 1), buffer.layout.strides)


def by_key(buffer: Buffer) -> Buffer:
    """Views an array with a row for each key as one that is the same for all queries."""
    _, (*batch, keys, _), (*strides, stride, _) = buffer.layout
    return buffer.viewed((*batch, 1, keys), (*strides, 0, stride))


def axes_of(problem: Problem, buffers: Sequence[Buffer]) -> list[Axis]:
    """Lists the axes of the scores, with a stride for each of these views."""
    shape = *problem.batch, problem.sizes.queries, problem.sizes.keys
    strides = zip(*(buffer.layout.strides_over(len(shape)) for buffer in buffers), strict=True)
    return list(map(Axis, shape, strides))


def kernel_of(
    program: Program, precision: Precision, operands: Sequence[Operand], pairs: set[int], grid: Grid
) -> Kernel:
    """Describes a kernel whose operands at the places `pairs` have an element for each score."""
    own = tuple(
        operand.at_stride(stride) if place in pairs else operand._replace(access=Access.STRIDED)
        for place, (operand, stride) in enumerate(zip(operands, grid.inner.strides, strict=True))
    )
    return Kernel(program, precision, own, Sums.COLUMNS, max(grid.room[0], 3), grid.room[1])
