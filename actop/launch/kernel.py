"""What is fixed when a kernel is compiled. Shapes, strides and parameters are not: see `job`."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import NamedTuple

from actop.codegen.storage import ITEMSIZE, POSITION
from actop.functor.expression import FALSE, Value
from actop.functor.nans import may_mix_nans
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.stages import Stages
from actop.functor.unusual import versions

WARP = 32
BLOCK = 128  # threads on a GPU, unless a row needs more
REGISTERS = 2**16  # of a GPU's multiprocessor


class Access(Enum):
    """How an operand moves along a row."""

    CONTIGUOUS = "contiguous"
    CONSTANT = "constant"
    STRIDED = "strided"


class Sums(Enum):
    """What a kernel's summed outputs add up."""

    NONE = "none"
    ROWS = "rows"  # whole rows, as for a weight per channel in channels-first order
    COLUMNS = "columns"  # each column on its own, as for a bias along the last axis


class Operand(NamedTuple):
    dtype: str
    access: Access = Access.CONSTANT
    summed: bool = False
    accumulated: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def is_worth_prefetching(self) -> bool:
        return self.access is Access.CONTIGUOUS and self.dtype != POSITION

    def at_stride(self, stride: int) -> "Operand":
        """Gives this operand with the access that a column stride, in bytes, implies."""
        named = {self.itemsize: Access.CONTIGUOUS, 0: Access.CONSTANT}
        return self._replace(access=named.get(stride, Access.STRIDED))


class RowScheme(NamedTuple):
    """How a kernel with reductions goes through its rows."""

    per_row: tuple[int, ...]  # the operands that are the same along a row
    lanes_cross_rows: bool = False  # whether each lane of a vector or a warp has its own row
    transposed: tuple[int, ...] = ()  # the operands that a CPU then transposes in registers
    # On a GPU, a team of threads shares a row. Each loads `fragments` of `lanes` columns at once.
    team: int = 1
    fragments: int = 1
    lanes: int = 1
    is_held: bool = False  # whether the fragments cover the row, which stays in registers
    is_skewed: bool = False  # whether rows start between loads, so their ends go one by one
    deferred: tuple[int, ...] = ()  # the weights that are loaded only as each fragment needs them
    blocks: int = 1  # how many blocks must fit in a multiprocessor's registers

    @property
    def block(self) -> int:
        return max(self.team * (WARP if self.lanes_cross_rows else 1), BLOCK)


class Course(NamedTuple):
    """The passes that take a row to its results."""

    stages: Stages
    outputs: dict[int, Value]  # by their places among the operands


@dataclass(frozen=True, eq=False)
class Kernel:
    program: Program  # lowered
    precision: Precision
    operands: tuple[Operand, ...]  # inputs, then outputs
    sums: Sums
    kept_axes: int  # room for outer axes that every output keeps
    summed_axes: int  # room for outer axes that are summed over
    streaming: bool = False  # whether its stores are non-temporal
    is_max: bool = False  # whether its summed outputs take a maximum instead
    scheme: RowScheme | None = None  # for a program with reductions

    @property
    def key(self) -> str:
        return repr((self.program.digest(), *(getattr(self, f.name) for f in fields(self)[1:])))

    @property
    def is_flat(self) -> bool:
        """Whether the work is a single row with nothing summed."""
        return self.sums is Sums.NONE and not self.kept_axes

    @property
    def outputs(self) -> dict[int, Value]:
        """Each output's expression, by its place among the operands."""
        return dict(enumerate(self.program.outputs, start=self.program.inputs))

    @property
    def summed(self) -> list[int]:
        return [index for index, operand in enumerate(self.operands) if operand.summed]

    @property
    def flushes(self) -> bool:
        """Whether subnormal numbers may count as zero. Those of float32 are not tiny in float64."""
        narrow = ("float32", "bfloat16") if self.precision.bits == 64 else ()
        inputs = self.operands[: self.program.inputs]
        return self.program.flushes and not any(each.dtype in narrow for each in inputs)

    def must_settle_nans(self) -> bool:
        """Tells whether results need `settle_nan`, so that their position changes no bit."""
        if self.scheme:  # which copy of the code computes an element does not depend on the threads
            return False
        return any(operand.accumulated for operand in self.operands) or may_mix_nans(self.program)

    def row_constants(self) -> list[Value]:
        """Lists the nodes that need computing only once per row."""
        inputs = enumerate(self.operands[: self.program.inputs])
        return self.program.uniform_nodes({i for i, o in inputs if o.access is Access.CONSTANT})

    def courses(self) -> tuple[Course, Value, Course]:
        """Gives the passes of a usual row, the condition for an unusual one, and its passes."""
        assert self.scheme
        per_row = self.scheme.per_row
        usual, alarm, general = versions(self.program, per_row)

        def course(program: Program, *wanted: Value) -> Course:
            outputs = dict(enumerate(program.outputs, start=program.inputs))
            varying = [value for index, value in outputs.items() if index not in per_row]
            roots = *program.outputs, *wanted  # nothing may be written before an alarm is known
            return Course(Stages(roots, per_row, varying, may_write_early=alarm is FALSE), outputs)

        return course(usual, alarm), alarm, course(general)

    def varying_inputs(self) -> list[int]:
        used = self.program.used_inputs()
        return [i for i in used if self.operands[i].access is not Access.CONSTANT]
