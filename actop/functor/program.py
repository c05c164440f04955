"""Several expressions over the same leaves: what one kernel computes for each element."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from actop.functor import adjoint
from actop.functor.axis import Along, is_reduction
from actop.functor.expression import Value, input_at, substitute, to_listing, walk

_CHOICES = ("where", "clip", "maximum", "minimum", "call")


@dataclass(eq=False)
class Program:
    """`outputs` as functions of `inputs` array elements and `parameters` run-time scalars."""

    inputs: int
    parameters: int
    outputs: tuple[Value, ...]
    flushes: bool = False  # whether any subnormal number may count as zero: see `underflow`
    _digest: str = field(default="", init=False)

    @classmethod
    def identity(cls, count: int, parameters: int) -> Program:
        return cls(count, parameters, tuple(map(input_at, range(count))))

    def only(self, outputs: Sequence[int]) -> Program:
        return replace(self, outputs=tuple(self.outputs[i] for i in outputs))

    def pull_back(self, wanted: Sequence[int], along: Along | None = None) -> Program:
        """The gradients of the wanted inputs, from a gradient per output and then the inputs."""
        extra, along = len(self.outputs), along or Along(())
        dys, xs = list(map(input_at, range(extra))), [input_at(extra + i) for i in wanted]
        of_rows = frozenset(input_at(extra + i) for i in along.row_inputs)
        gradients = adjoint.pull_back(self._shifted(extra), dys, xs, along.row_outputs, of_rows)
        return replace(self, inputs=extra + self.inputs, outputs=gradients)

    def push_forward(self, moving: Sequence[int]) -> Program:
        """The tangents of the outputs, from a tangent per moving input and then the inputs."""
        extra = len(moving)
        given = {input_at(extra + i): input_at(j) for j, i in enumerate(moving)}
        tangents = adjoint.push_forward(self._shifted(extra), given)
        return replace(self, inputs=extra + self.inputs, outputs=tangents)

    def _shifted(self, places: int) -> tuple[Value, ...]:
        moved = {input_at(i): input_at(i + places) for i in range(self.inputs)}
        return substitute(self.outputs, moved)

    def nodes(self) -> list[Value]:
        return walk(self.outputs)

    def asks_for_double(self) -> bool:
        """Whether the formula converts something to float64."""
        return any(value.op == "widen" for value in self.nodes())

    def used_inputs(self) -> list[int]:
        return sorted(value.payload for value in self.nodes() if value.op == "input")

    def arithmetic_operands(self) -> set[Value]:
        """The nodes that are computed with, and not just compared, chosen or negated."""
        operands: set[Value] = set()
        for value in reversed(self.nodes()):
            passes_on = value.op == "negative" and value not in operands
            if not (value.is_condition or value.op in _CHOICES or passes_on):
                operands.update(value.args)
        return operands

    def uniform_nodes(self, inputs: Collection[int]) -> list[Value]:
        """The nodes that depend on nothing but constants, parameters and these inputs."""
        uniform: dict[Value, None] = {}
        for value in self.nodes():
            varies = (value.op == "input" and value.payload not in inputs) or is_reduction(value)
            if not varies and all(arg in uniform for arg in value.args):
                uniform[value] = None
        return list(uniform)

    def hoist(self, inputs: Collection[int]) -> tuple[Program, Program]:
        """Splits the program in two: the work on `inputs` alone, and the rest, which reads it."""
        nodes = self.nodes()
        early = set(self.uniform_nodes(inputs)) - set(self.uniform_nodes(()))
        # Only numbers can be stored, so a condition that late work reads is computed late.
        read_late = set(self.outputs)
        for value in reversed(nodes):
            if value in read_late and (value not in early or value.is_condition):
                read_late.update(value.args)
        handed = [
            v for v in nodes if v in early and v in read_late and v.args and not v.is_condition
        ]
        late = substitute(
            self.outputs, {v: input_at(self.inputs + i) for i, v in enumerate(handed)}
        )
        return (
            replace(self, outputs=tuple(handed)),
            replace(self, inputs=self.inputs + len(handed), outputs=late),
        )

    def digest(self) -> str:
        """A name for what is computed, the same in every process."""
        self._digest = self._digest or hashlib.sha256(self._text().encode()).hexdigest()
        return self._digest

    def _text(self) -> str:
        def spelled(op: str, payload: object) -> object:
            if isinstance(payload, Program):
                return payload.digest()
            return None if op == "call" else payload

        lines, outputs = to_listing(self.outputs)
        lines = [(op, spelled(op, payload), args) for op, payload, args in lines]
        return repr((self.inputs, self.parameters, self.flushes, lines, outputs))
