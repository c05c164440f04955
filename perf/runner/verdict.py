"""The rule that says whether a benchmark has regressed from one entry to another."""

import statistics
from dataclasses import dataclass, replace

from perf.runner.records import Entry

TOLERANCE = 0.5  # for one figure, which moves by 30% between runs
_MOST_INDEPENDENT = 25  # a mean of any number of figures still moves by 5%
_LEAST_BYTES = 2**20  # below this, an allocator's habits decide
_LEAST_VALUE = 0.01  # the last digit that is published


def costs(old, new):
    """Two comparable numbers, lower being better: actop's own time or memory, or else the values.

    A peer's time would only add its noise. It gives None if the figures have neither in common.
    """
    if old.actop is not None and new.actop is not None:
        least = _LEAST_BYTES if new.unit == "bytes" else _LEAST_VALUE
        return max(old.actop, least), max(new.actop, least)
    if old.value is None or new.value is None:
        return None
    power = 1 if new.better == "lower" else -1
    return tuple(max(each.value, _LEAST_VALUE) ** power for each in (old, new))


def best(earlier, later):
    """The better of each figure from two rounds of one benchmark, since noise only adds time."""
    if earlier is None:
        return later
    figures = earlier.figures | later.figures
    for name, figure in earlier.figures.items():
        if (pair := costs(figure, figures[name])) and pair[0] < pair[1]:
            figures[name] = figure
    return replace(later, figures=figures, error=earlier.error or later.error)


@dataclass
class Verdict:
    old: Entry | None
    new: Entry | None
    tolerance: float = TOLERANCE

    def __post_init__(self):
        old, new = (side.figures if side else {} for side in (self.old, self.new))
        self.pairs = {name: (old.get(name), new.get(name)) for name in old | new}
        both = {name: costs(*pair) for name, pair in self.pairs.items() if all(pair)}
        self.slowdowns = {name: pair[1] / pair[0] for name, pair in both.items() if pair}
        # Published results may have only a mean and a range, and then those must serve.
        cells = {name: each for name, each in self.slowdowns.items() if not new[name].derived}
        self.judged = cells or self.slowdowns

    @property
    def mean(self):
        """The geometric mean, in which one stalled timing of the old side cannot hide the rest."""
        least = 1 / (1 + self.tolerance)
        return statistics.geometric_mean(max(each, least) for each in self.judged.values())

    @property
    def mean_limit(self):
        """The noise of a mean falls with the square root of its count."""
        return 1 + self.tolerance / min(len(self.judged), _MOST_INDEPENDENT) ** 0.5

    @property
    def regressed_figures(self):
        return [name for name, each in self.judged.items() if each > 1 + self.tolerance]

    @property
    def has_regressed(self):
        if not self.judged or self.old.quick or self.new.quick:
            return False
        return bool(self.regressed_figures) or self.mean > self.mean_limit

    @property
    def problem(self):
        """Why the benchmark cannot be said to pass, if there is a reason beside its speed."""
        for side, entry in (("old", self.old), ("new", self.new)):
            if entry is None:
                return f"the {side} side does not have it"
            if entry.error:
                return f"it failed on the {side} side: {entry.error}"
        return None if self.judged else "the sides have no figure in common"
