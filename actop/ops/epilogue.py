"""What a layer does to its finished sums, as one element-wise routine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from actop.arrays.draft import Draft
from actop.arrays.library import COMPLEX, Array
from actop.functor.expression import input_at, parameter_at, substitute
from actop.functor.precision import SINGLE
from actop.functor.program import Program
from actop.launch.memo import remember
from actop.launch.planner import Buffer, Loop
from actop.ops.formula.bound import Bound
from actop.ops.formula.routine import Routine

_MOST_FUSED = 256
# Equal graphs are one object, which an entry keeps alive so that its id stays its own.
_fused: dict[tuple[object, ...], tuple[Bound | None, Routine]] = {}


@dataclass(eq=False)
class Epilogue:
    """activation(scale * sum + out_scale * out + bias + residual)

    Its routine's inputs are the sum, the addends, and the activation's further inputs.
    """

    title: str
    activation: Bound | None = None
    parameters: tuple[float, ...] = ()  # the activation's
    addends: tuple[str, ...] = ()  # some of "out", "bias" and "residual"
    scale: complex = 1.0
    out_scale: complex = 0.0
    is_double: bool = False  # whether it computes in float64 whatever the arrays are

    def __post_init__(self) -> None:
        own = self.activation and self.activation.routine
        self.further = own.names[1:] if own else ()
        graph = own and id(own.program.outputs[0]), len(self.parameters)
        key = self.title, self.addends, self.further, graph, bool(self.scale == 1)
        entry = _fused.get(key) or remember(
            _fused, key, (self.activation, self._fuse()), _MOST_FUSED
        )
        factors = [0.0 if isinstance(f, complex) else f for f in (self.scale, self.out_scale)]
        self.all_parameters: tuple[float, ...] = (*self.parameters, *factors)
        routine = entry[1].for_parameters(self.all_parameters)
        self.routine = routine.with_types(in_double=True) if self.is_double else routine

    def _fuse(self) -> Routine:
        count, shift = len(self.parameters), len(self.addends)
        own = self.activation.routine.program if self.activation else Program.identity(1, count)
        z = input_at(0) if self.scale == 1 else input_at(0) * parameter_at(count)
        for place, name in enumerate(self.addends, start=1):
            z += input_at(place) * parameter_at(count + 1) if name == "out" else input_at(place)
        moved = {input_at(i): input_at(i + shift) for i in range(1, own.inputs)}
        outputs = substitute(own.outputs, {input_at(0): z, **moved})
        names = "the sum", *self.addends, *[f"the activation's {name}" for name in self.further]
        return Routine(
            self.title, Program(own.inputs + shift, count + 2, outputs, own.flushes), names
        )

    @property
    def bound(self) -> Bound:
        return Bound(self.routine, self.all_parameters)

    @property
    def is_nothing(self) -> bool:
        return not self.addends and self.is_bias_only

    @property
    def is_bias_only(self) -> bool:
        """Whether the epilogue does nothing but add a bias, if there is one."""
        return self.addends in ((), ("bias",)) and not self.activation and bool(self.scale == 1)

    @property
    def has_alpha(self) -> bool:
        """Whether BLAS may apply the scale, which it does before halves can overflow.

        At 0 it would drop a NaN, and a scale that torch.compile has made symbolic would be fixed.
        """
        scale = self.scale
        return type(scale) is float and scale not in (0, 1) and SINGLE.holds(scale)

    @cached_property
    def head(self) -> Epilogue:
        """The part that belongs to the sums: the scale, if BLAS may apply it."""
        return Epilogue(
            self.title, None, self.parameters, scale=self.scale if self.has_alpha else 1
        )

    @cached_property
    def rest(self) -> Epilogue:
        """The part that follows `head`."""
        return replace(self, scale=1.0) if self.has_alpha else self

    def add_pass(self, draft: Draft, dtype: str, z: Buffer, others: Sequence[Buffer]) -> None:
        """Adds the step that takes finished sums to the result, which is the last of `others`."""
        *inputs, y = others
        if self.is_nothing:
            draft.add_copy(z, y)
        elif dtype in COMPLEX:
            buffers = [z] if z.place == y.place else [z, y, *inputs]
            draft.add_call(lambda op, *views: op.epilogue.apply_complex(*views), buffers)
        else:
            draft.planner.add(loop_of(self.routine, draft, dtype, y, [z, *inputs], [y]))

    def apply_complex(self, z: Array, y: Array = None, earlier: Array = None) -> None:
        """Finishes complex sums in the library's own arithmetic, since actop's kernels are real."""
        if self.scale != 1:
            z *= self.scale
        if y is not None:
            y[...] = z if earlier is None else earlier
        if earlier is not None:
            y *= self.out_scale
            y += z


def loop_of(
    routine: Routine,
    draft: Draft,
    dtype: str,
    whole: Buffer,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> Loop:
    """An element-wise routine over the shape of `whole`, for a layer whose result has `dtype`."""
    program = routine.lowered(dtype, on_tensors=draft.library.is_torch)
    return Loop(program, routine.precision(dtype), whole.layout.shape, inputs, outputs)
