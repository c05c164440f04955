"""Attention as an operation, whose inputs are `q`, `k`, `v`, any mask, and the score's others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, final

from actop.arrays.draft import Draft
from actop.arrays.growth import add_growing
from actop.arrays.imports import lazy
from actop.arrays.library import CPU, HALVES, Array, Library, Result, Shape, shape_of
from actop.arrays.op import Axes, Op
from actop.codegen.storage import NUMBER
from actop.functor.precision import DOUBLE, SINGLE
from actop.functor.program import Program
from actop.kernels.attention import gpu_mend
from actop.kernels.attention.cpu_steps import BackwardSteps, ForwardSteps
from actop.kernels.attention.work import ENDLESS, STATISTICS, Problem, Sizes
from actop.kernels.cpu import Cpu
from actop.launch.planner import Buffer
from actop.ops.attention.blocks import Blocks
from actop.ops.attention.heads import Heads
from actop.ops.attention.score import Score, hiding_of
from actop.ops.formula.bound import Bound
from actop.ops.formula.rules import check_dy

T = TypeVar("T")
MASK = 3  # its place among the inputs


class Options(NamedTuple):
    """All that a call's plans depend on, beside its score and its arrays."""

    causal: bool
    window: int | None
    has_mask: bool
    has_scale: bool
    is_positive: bool  # of the scale, as the vendors' kernels assume
    in_double: bool
    # The dtype that autocast asked for, or "" if it was off, once the call may have left it.
    cast: str | None = None
    for_vjp: bool = False  # whether a second result keeps what the gradients need
    is_unrounded: bool = False  # whether a 16-bit result stays in float32
    mends: bool = False  # whether `out` already holds a vendor's result, or its `dq`


@final
@dataclass(eq=False)
class Attention(Op):
    """softmax(score(scale * q @ k.T) + mask) @ v. The scale is its last parameter."""

    score: Score
    options: Options
    values: tuple[float, ...]  # of the parameters
    formula: Any = None  # the score as a function of arrays, if there is one
    again: Any = field(default=None, repr=False)
    frozen = ()  # the names of the inputs whose gradient is None

    @classmethod
    def of(
        cls,
        formula: Bound | None,
        causal: bool,
        window: int | None,
        has_mask: bool,
        scale: float | None,
        again: Any,
    ) -> Attention:
        score, factor = Score.of(formula), 1.0 if scale is None else scale
        in_double = score.routine.types.in_double or not SINGLE.holds(factor)
        window = window and min(window, ENDLESS + 1)
        options = Options(causal, window, has_mask, scale is not None, bool(factor > 0), in_double)
        values = *(formula.parameters if formula else ()), factor
        return cls(score, options, values, formula and formula.again, again)

    def __post_init__(self) -> None:
        self.parameters, self.sees_autocast = self.values, True
        self.plans = self.score.routine.plans_within(self.options)
        self.keeps = int(self.options.for_vjp)
        self.count = 1 + self.keeps
        self.with_growing = bytes([0, 2, 2, *[1] * (len(self.names) - 3)])

    def changed(self, **options: Any) -> Attention:
        return replace(self, options=self.options._replace(**options))

    @property
    def title(self) -> str:
        return "attention"

    @cached_property
    def further(self) -> dict[str, str]:
        """The names of the score's further inputs, as `wrt` has them and as `names` has."""
        own = self.score.routine.names[1:]
        return {
            f"{prefix}{name}": f"the score's {name}" for name in own for prefix in ("", "score.")
        }

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (
            "q",
            "k",
            "v",
            *["mask"] * self.options.has_mask,
            *dict.fromkeys(self.further.values()),
        )

    @cached_property
    def for_vjp(self) -> Attention:
        return replace(self.changed(for_vjp=True), again=None)

    def heads(self, inputs: Sequence[Array]) -> Heads:
        return Heads.of(self.title, self.names, list(map(shape_of, inputs)))

    def hiding(self, library: Library, inputs: Sequence[Array]) -> float | None:
        return hiding_of(library, inputs[MASK]) if self.options.has_mask else None

    def dtype(self, library: Library, inputs: Sequence[Array]) -> str:
        """Checks the inputs' dtypes, and gives that of the result, which autocast may choose."""
        library.check_dtypes(self.names, inputs)
        self.hiding(library, inputs)
        dtype = library.promote(inputs[:3])
        if dtype != "float64":
            cast = self.options.cast
            dtype = (library.autocast(inputs[0]) if cast is None else cast) or dtype
        return "float32" if self.options.is_unrounded and dtype in HALVES else dtype

    def working(self, dtype: str) -> str:
        """The dtype of the scores, for a result of this one."""
        return "float64" if self.options.in_double or dtype == "float64" else "float32"

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        shape, dtype = self.heads(inputs).result, self.dtype(library, inputs)
        # A GPU's backward has whole rows of scores at hand, and so needs nothing kept.
        kept = (*shape[:-1], shape[-1] + STATISTICS) if library.device(inputs[0]) == CPU else (1,)
        return [Result(shape, dtype), Result(kept, self.working(dtype))][: self.count]

    def problem(self, library: Library, inputs: Sequence[Array], heads: Heads) -> Problem:
        (queries, keys), head, options = heads.scores[-2:], inputs[0].shape[-1], self.options
        reach = options.window - 1 if options.window else ENDLESS
        sizes = Sizes(queries, keys, head, heads.result[-1], reach, 0 if options.causal else reach)
        precision = DOUBLE if self.working(self.dtype(library, inputs)) == "float64" else SINGLE
        unit = 1.0 if options.has_scale else 1 / math.sqrt(max(head, 1))
        hiding = self.hiding(library, inputs)
        return Problem(heads.batch, sizes, precision, unit, hiding, self.score.hides)

    def program(self, library: Library, problem: Problem) -> Program:
        masked = self.score.masked(problem.hiding)
        return self.score.lowered(masked, problem.precision, on_tensors=library.is_torch)

    def in_kernel_order(self, inputs: Sequence[T]) -> list[T]:
        """Orders the inputs as the score's program does, with `q` first, and `k` and `v` last."""
        q, k, v, *others = inputs
        masks = int(self.options.has_mask)
        return [q, *others[masks:], *others[:masks], k, v]

    def add_steps(self, draft: Draft) -> bool:
        library, values, y = draft.library, draft.values, draft.outputs[0]
        heads = self.heads(values)
        if not (y.layout.size and heads.scores[-1]):
            draft.add_zeros(y)
            return False
        problem, dtype = self.problem(library, values, heads), self.dtype(library, values)
        program = self.program(library, problem)
        if isinstance(draft.planner.backend, Cpu):
            add = partial(self._add_on_cpu, heads, problem, program)
            return add_growing(draft, self.with_growing, add)
        is_free = library.is_torch and not (draft.written or self.keeps)
        if is_free and (vendors := _tensors().vendors_way(self, values)):
            draft.add_maker(vendors, draft.inputs, y.layout, y)
            return bool(values[0].shape[-2] == 1)  # one query sees all keys, however many
        buffers = [*self.in_kernel_order(draft.inputs), y]
        *inputs, y = buffers = list(map(heads.arranged, buffers))
        if not self.options.mends:
            Blocks(draft, problem, self.score, dtype, inputs).add_forward(y)
        if problem.may_hide:
            gpu_mend.add(draft.planner, problem, program, buffers)
        return False

    def _add_on_cpu(self, heads: Heads, problem: Problem, program: Program, draft: Draft) -> bool:
        (q, *others), (y, *kept) = self.in_kernel_order(draft.inputs), draft.outputs
        problem = problem._replace(sizes=problem.sizes._replace(keys=others[-1].layout.shape[-2]))
        inputs = list(map(heads.arranged, [_with_dense_rows(draft, q, problem), *others]))
        own = y if _has_dense_rows(y) else draft.stand_in(y, y.layout.dtype)
        steps = ForwardSteps(draft.planner, problem, program, inputs)
        steps.add_to(list(map(heads.arranged, [own, *kept])))
        draft.add_copy(own, y)
        return steps.can_grow

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        way: Callable[..., Any] = _tensors().way_of_attention(self, inputs)
        return way

    def in_double(self) -> Attention:
        return self.changed(in_double=True)

    def unrounded(self, places: tuple[int, ...]) -> Attention:
        return self.changed(is_unrounded=True)

    def backward(self, wanted: tuple[int, ...], cast: str | None = None) -> AttentionGradients:
        return AttentionGradients(self.changed(cast=cast) if cast else self._settled, wanted)

    @cached_property
    def _settled(self) -> Attention:
        """The same call, in which an autocast that began after it has no say."""
        return self.changed(cast=self.options.cast or "")

    def axes(self, shapes: Sequence[Shape]) -> Axes:
        return Heads.of(self.title, self.names, shapes).axes(shapes)

    @property
    def graph_name(self) -> str:
        """A name for this operation in a compiled graph, the same in every process."""
        return f"{self.title}:{self.score.routine.program.digest()[:24]}:{tuple(self.options)}"

    def with_parameters(self, parameters: tuple[float, ...]) -> Attention:
        return replace(self, values=parameters)


def _has_dense_rows(buffer: Buffer) -> bool:
    dtype, shape, strides = buffer.layout
    return dtype != NUMBER and (shape[-1] < 2 or strides[-1] == buffer.layout.itemsize)


def _with_dense_rows(draft: Draft, buffer: Buffer, problem: Problem) -> Buffer:
    """Copies an array whose rows are not contiguous, but leaves a broadcast row as one row."""
    if _has_dense_rows(buffer):
        return buffer
    _, (*outer, columns), strides = buffer.layout
    shape = *(n if stride else 1 for n, stride in zip(outer, strides, strict=False)), columns
    copy = draft.copied(buffer.viewed(shape, strides), problem.precision.name)
    return copy.viewed(
        buffer.layout.shape, (*copy.layout.strides_over(len(shape))[:-1], copy.layout.itemsize)
    )


@lazy
def _tensors() -> ModuleType:
    from actop.ops.attention import tensors

    return tensors


@final
class AttentionGradients(Op):
    """The gradients of the `wanted` inputs, from `dy`, the inputs, and what the forward kept."""

    def __init__(self, forward: Attention, wanted: tuple[int, ...]) -> None:
        self.forward, self.wanted, self.count = forward, wanted, len(wanted)
        self.parameters, self.sees_autocast = forward.parameters, True
        self.plans = forward.score.routine.plans_within((forward.options, wanted))

    @property
    def title(self) -> str:
        return "attention.backward"

    @property
    def names(self) -> tuple[str, ...]:
        return "dy", *self.forward.names, "the kept rows"

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        dy, *own, _ = inputs
        y, kept = self.forward.results(library, own)
        library.check_dtypes(["dy"], [dy])
        check_dy(self.title, "dy", shape_of(dy), y.shape)
        if MASK in self.wanted and self.forward.hiding(library, own) == 0:
            raise TypeError(f"{self.title}: a boolean mask has no gradient")
        dtypes = (library.gradient_dtype(own[place], y.dtype, kept.dtype) for place in self.wanted)
        return [Result(shape_of(own[p]), d, 1) for p, d in zip(self.wanted, dtypes, strict=True)]

    def add_steps(self, draft: Draft) -> bool:
        forward, library, values = self.forward, draft.library, draft.values[1:-1]
        heads = forward.heads(values)
        if 0 in (*heads.scores, *heads.result):
            for target in draft.outputs:
                draft.add_zeros(target)
            return False
        problem, (dy, *inputs, kept) = forward.problem(library, values, heads), draft.inputs
        given = dict(zip(self.wanted, map(heads.arranged, draft.outputs), strict=True))
        dq, *others, dk, dv = forward.in_kernel_order(list(map(given.get, range(len(inputs)))))
        further = {place: own for place, own in enumerate(others, start=1) if own}
        (q, *inputs), strides = forward.in_kernel_order(inputs), dy.layout.strides_over
        dy = dy.viewed(heads.result, strides(len(heads.result)))
        if not isinstance(draft.planner.backend, Cpu):
            dtype, inputs = forward.dtype(library, values), list(map(heads.arranged, [q, *inputs]))
            if forward.options.mends and dq:
                program = forward.program(library, problem)
                gpu_mend.add(draft.planner, problem, program, [*inputs, dq], heads.arranged(dy))
            else:
                blocks = Blocks(draft, problem, forward.score, dtype, inputs)
                blocks.add_backward(heads.arranged(dy), [dq, dk, dv], further)
            return False
        program = forward.score.with_gradients(problem.hiding, (0, *further))
        program = forward.score.lowered(program, problem.precision, on_tensors=library.is_torch)
        dy, kept, q = (_with_dense_rows(draft, each, problem) for each in (dy, kept, q))
        dy, kept, *inputs = map(heads.arranged, [dy, kept, q, *inputs])
        steps = BackwardSteps(draft.planner, problem, program, inputs)
        steps.add_to(dy, kept, [dq, dk, dv, *further.values()])
        return False

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        way: Callable[..., Any] = _tensors().way_of_gradients(self, inputs)
        return way

    def in_double(self) -> AttentionGradients:
        return AttentionGradients(self.forward.in_double(), self.wanted)

    def for_inputs(self, inputs: Sequence[Any]) -> AttentionGradients:
        """The kept rows have the forward's precision, in which `dy` has had no say."""
        return super().for_inputs(inputs[1:])

    @property
    def graph_name(self) -> str:
        return f"{self.forward.graph_name}:{self.wanted}"

    def with_parameters(self, parameters: tuple[float, ...]) -> AttentionGradients:
        return AttentionGradients(self.forward.with_parameters(parameters), self.wanted)
