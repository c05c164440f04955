"""The shapes of attention's arrays, and views in which heads that share their keys broadcast."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from actop.arrays.library import Shape
from actop.arrays.op import Axes
from actop.functor.shapes import broadcast, may_equal
from actop.launch.planner import Buffer
from actop.ops.sums import with_rank


def heads_of(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


class Heads(NamedTuple):
    scores: Shape  # (..., L, S)
    result: Shape  # (..., L, Ev)
    shared: tuple[int, ...]  # the counts of key or value heads that divide q's, in rising order

    @classmethod
    def of(cls, title: str, names: Sequence[str], shapes: Sequence[Shape]) -> "Heads":
        """Checks the shapes of `q`, `k`, `v`, and the inputs that broadcast against the scores."""
        q, k, v, *others = shapes
        given = f"q {q}, k {k} and v {v}"
        if min(map(len, (q, k, v))) < 2 or not may_equal((q[-1], k[-2]), (k[-1], v[-2])):
            raise ValueError(
                f"{title}: q must be (..., L, E), k (..., S, E) and v (..., S, Ev); got {given}"
            )
        count = heads_of(q)
        shared = tuple(sorted(n for n in map(heads_of, (k, v)) if n != count and min(n, count) > 1))
        if any(more % less for less, more in pairwise((*shared, count))):
            raise ValueError(
                f"{title}: along axis -3, the heads of k and v must divide those of q, and one "
                f"count must divide the other; got {given}"
            )
        batches = [(*own[:-3], count) if heads_of(own) in shared else own[:-2] for own in (k, v)]
        if (batch := broadcast([q[:-2], *batches])) is None:
            raise ValueError(f"{title}: the leading axes of {given} do not broadcast")
        scores = *batch, q[-2], k[-2]
        for name, own in zip(names[3:], others, strict=True):
            if not may_equal(broadcast([scores, own]) or (), scores):
                raise ValueError(
                    f"{title}: {name} {own} does not broadcast to the scores' {scores}"
                )
        return cls(scores, (*batch, q[-2], v[-1]), shared)

    @property
    def batch(self) -> Shape:
        """The leading axes of the arranged views."""
        *batch, _, _ = self.scores
        return (*batch[:-1], *self._factors(batch[-1])) if self.shared else tuple(batch)

    def _factors(self, count: int) -> list[int]:
        """Splits so many heads at each count of shared ones."""
        levels = (min(level, count) for level in (1, *self.shared, self.scores[-3]))
        return [more // less for less, more in pairwise(levels)]

    def arranged(self, buffer: Buffer) -> Buffer:
        """Views any of a call's arrays with the axes of `batch`, and two more."""
        buffer = with_rank(buffer, len(self.scores))
        if not self.shared:
            return buffer
        _, shape, strides = buffer.layout
        factors, steps, step = self._factors(shape[-3]), [], strides[-3] * shape[-3]
        for factor in factors:
            steps.append(step := step // factor)
        return buffer.viewed(
            (*shape[:-3], *factors, *shape[-2:]), (*strides[:-3], *steps, *strides[-2:])
        )

    def axes(self, shapes: Sequence[Shape]) -> Axes:
        """Labels the axes. The batch may be cut, but not heads that share their keys."""
        batch = [f"batch {axis}" for axis in range(-len(self.scores), -2)]
        independent = set(batch[:-1] if self.shared else batch)
        ends = [
            ("query", "head"),
            ("key", "head"),
            ("key", "value"),
            *[("query", "key")] * len(shapes),
        ]
        inputs = []
        for place, (shape, end) in enumerate(zip(shapes, ends, strict=False)):
            is_shared = place in (1, 2) and heads_of(shape) in self.shared
            labels = *batch[:-1], *([f"heads {place}"] if is_shared else batch[-1:]), *end
            inputs.append(labels[len(labels) - len(shape) :])
        return Axes(inputs, (*batch, "query", "value"), independent)
