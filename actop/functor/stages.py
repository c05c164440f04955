"""A lowered program with reductions, as passes over a row."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from actop.functor.axis import is_reduction
from actop.functor.expression import Value, number, walk

_WORTH_KEEPING = 8  # operations; fewer are as quick to repeat as to store and load


class Total(NamedTuple):
    """A pass's accumulator. A sum, a mean and the mean's error share one."""

    term: Value
    is_max: bool

    @classmethod
    def of(cls, reduction: Value) -> "Total":
        return cls(reduction.args[0], reduction.op == "amax")

    @property
    def counted(self) -> Value | None:
        """The condition whose true elements this total counts, or None if it is not a count."""
        is_count = self.term.op == "where" and self.term is number(self.term.args[0])
        return self.term.args[0] if is_count and not self.is_max else None

    def __eq__(self, other: object) -> bool:  # a node's own == builds a comparison
        return isinstance(other, Total) and other.term is self.term and other.is_max == self.is_max

    def __hash__(self) -> int:
        return hash((id(self.term), self.is_max))


class Stage(NamedTuple):
    per_row: list[Value]  # to compute before the pass, arguments first
    reductions: list[Value]  # known after the pass; the last stage has none
    roots: list[Value]  # what the pass computes for each element
    writes: bool  # whether the roots include the outputs that vary along the row

    @property
    def totals(self) -> list[Total]:
        return list(dict.fromkeys(map(Total.of, self.reductions)))


class Stages:
    """A program's passes over a row, with each reduction in the earliest possible pass."""

    def __init__(
        self,
        roots: Iterable[Value],
        row_inputs: Collection[int],
        outputs: list[Value],
        *,
        may_write_early: bool = False,
    ) -> None:
        """`row_inputs` are constant along a row, and `outputs` are the roots that vary along it.

        Those have a last pass to themselves, or with `may_write_early`, only if they need it.
        """
        nodes, levels = walk(roots), dict[Value, int]()
        self.per_row: set[Value] = set()
        for value in nodes:
            levels[value] = max((levels[a] for a in value.args), default=0) + is_reduction(value)
            varies = value.op == "input" and value.payload not in row_inputs
            if is_reduction(value) or not (varies or set(value.args) - self.per_row):
                self.per_row.add(value)
        self.passes, last = [], max(levels.values(), default=0)
        is_early = may_write_early and 0 < last > max((levels[v] for v in outputs), default=last)
        for level in range(last + 1):
            own = [v for v in nodes if v in self.per_row and levels[v] == level]
            reductions = [v for v in nodes if is_reduction(v) and levels[v] == level + 1]
            writes, own = level == last - is_early, [v for v in own if not is_reduction(v)]
            roots = [value.args[0] for value in reductions] + outputs * writes
            self.passes.append(Stage(own, reductions, roots, writes))

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.passes)

    def place(self, stage: Stage) -> int:
        return [each is stage for each in self.passes].index(True)

    def per_element(self, roots: list[Value], ready: Collection[Value] = ()) -> list[Value]:
        """The nodes that a pass needs for each element, with those in `ready` as leaves."""
        nodes = walk(roots, is_leaf=lambda value: value in self.per_row or value in ready)
        return [value for value in nodes if value not in self.per_row]

    def is_exact(self, total: Total) -> bool:
        """Whether each term must be added in float64, because the error of the mean is wanted."""
        reductions = (value for stage in self.passes for value in stage.reductions)
        return any(value.op == "mean_error" and Total.of(value) == total for value in reductions)

    def new_work(self, stage: Stage) -> int:
        """How many operations a pass has for each element, that no earlier pass has."""
        earlier = self.passes[: self.place(stage)]
        done = {value for each in earlier for value in self.per_element(each.roots)}
        return len(set(self.per_element(stage.roots)) - done)

    def most_carried(self) -> int:
        """How many values of an element one pass may leave to later ones, if none is redone."""
        done, counts = set[Value](), [0]
        for place, stage in enumerate(self.passes, start=1):
            done.update(self.per_element(stage.roots))
            later = [root for each in self.passes[place:] for root in each.roots]
            counts.append(len(done.intersection(self.per_element(later, done))))
        return max(counts)

    def worth_keeping(self, costly: Collection[Value] = ()) -> list[Value]:
        """Values that a later pass needs again, and that take long to compute or to load."""
        kept, seen = dict[Value, None](), set[Value]()

        def is_kept(value: Value) -> bool:
            if value in seen and value not in kept and not value.is_condition:
                work = self.per_element([value], kept)
                if sum(bool(each.args) for each in work) >= _WORTH_KEEPING or value in costly:
                    kept[value] = None
            return value in kept or value in self.per_row

        for stage in self.passes:
            seen |= set(walk(stage.roots, is_leaf=is_kept)) - self.per_row
        return list(kept)
