"""Fills in the manual's templates with the figures in perf/results."""

import statistics

import jinja2

from perf.runner.catalogue import ROOT
from perf.runner.records import Results

# Each results file, and the device whose figures the manual takes from it.
MACHINES = dict.fromkeys(["zen3", "zen4", "zen5", "sapphire", "emerald"], "cpu") | {"h200": "cuda"}


class Benchmark:
    """One benchmark's figures on one machine, as text."""

    def __init__(self, title, figures):
        self._title, self._figures = title, figures

    def figure(self, name):
        if name not in self._figures:
            raise ValueError(f"{self._title} has no figure named {name!r}")
        return self._figures[name]

    def __call__(self, name, digits=2):
        return f"{self.figure(name).value:,.{digits}f}"

    def mean(self, group="all"):
        return self(f"{group}: geometric mean")

    def lowest(self, group="all", digits=2):
        return self(f"{group}: lowest", digits)

    def highest(self, group="all", digits=2):
        return self(f"{group}: highest", digits)

    def summary(self, group):
        """The mean and the worst of a recorded group, or else of the figures that end in `group`.

        One is empty if it was not recorded, or if there is only one figure.
        """
        names = f"{group}: geometric mean", f"{group}: lowest"
        if self._figures.keys() & names:
            return [self(name) if name in self._figures else "" for name in names]
        cells = [f.value for k, f in self._figures.items() if k.endswith(group) and ": " not in k]
        return [f"{statistics.geometric_mean(cells):.2f}", f"{min(cells):.2f}" if cells[1:] else ""]

    def range(self, group="all"):
        return " to ".join(dict.fromkeys([self.lowest(group), self.highest(group)]))

    def us(self, name, whose="value"):
        """Microseconds, with a decimal below 100. `whose` may be "peer"."""
        time = getattr(self.figure(name), whose)
        return f"{time:.1f}" if time < 100 else f"{time:.0f}"


class Machine:
    """A results file, whose items are its benchmarks."""

    def __init__(self, name, folder=ROOT / "perf/results"):
        self._name, self._entries = name, Results.read(folder / f"{name}.json").entries

    def __getitem__(self, benchmark):
        key = f"{benchmark}:{MACHINES[self._name]}"
        title, entry = f"{key} in {self._name}.json", self._entries.get(key)
        if entry is None or entry.quick or entry.error:
            raise ValueError(f"{title} is missing, or is from a quick or unfinished run")
        return Benchmark(title, entry.figures)


def render(template, folder=ROOT / "perf/results"):
    """The text of a template in docs/, in which each machine goes by the name of its file."""
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    source = (ROOT / "docs" / template).read_text(encoding="utf-8")
    return environment.from_string(source).render({n: Machine(n, folder) for n in MACHINES})
