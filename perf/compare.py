"""The allocating call on the CPU, against the fastest peer in each cell."""

import math
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

from actop.bench.baselines import baselines
from actop.bench.sweep import SHAPES, Cell
from actop.bench.timing import typical
from perf.peers import PEERS, idioms, paired_idioms
from perf.worker import started

CORE = ("relu", "sigmoid", "tanh", "softplus")
MODERN = ("gelu", "silu", "mish", "elu", "log_sigmoid")


class Suite(NamedTuple):
    operators: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    mean: float  # the targets
    worst: float
    without: tuple[str, ...] = ()
    runs: int = 1  # each cell is the median of so many
    saving: tuple[str, ...] = ()  # the operators whose backward in a peer reads what it saved


class PairCell(Cell):
    """A backward, which is timed with the forward before it."""


class Race(NamedTuple):
    """The seconds of actop and of the fastest peer."""

    actop: float
    peer: float = math.nan
    against: str = "no peer"

    def record(self, run, name):
        return run.speedup(name, {"actop": self.actop, self.against: self.peer}, self.against)


def race_peers(run, workers, cell, rounds=9):
    """A peer that has twice been far behind the best one sits out the other rounds."""
    times = {peer: [] for peer in workers}
    for _ in range(run.size(rounds, 1)):
        for peer, series in times.items():
            series.append(workers[peer](cell, run.size(0.01, 0.001)))
        peers = {peer: series for peer, series in times.items() if peer != "actop"}
        best = min((min(series) for series in peers.values() if series[0]), default=None)
        for peer, series in peers.items():
            if not series[0] or (series[1:] and min(series) > 2 * best):
                del times[peer]
    medians = typical(times)
    own, fastest = medians.pop("actop"), min(medians, key=medians.get, default=None)
    return Race(own, medians[fastest], fastest) if fastest else Race(own)


def _idioms(peer, cell, arrays):
    return (paired_idioms if isinstance(cell, PairCell) else idioms)(peer, cell, arrays)


def compare(run, suite):
    cells = {
        f"{name} {method.split('_')[0]}, {math.prod(shape)}": Cell(name, method, shape, suite.dtype)
        for name in suite.operators
        for method in baselines(name)
        for shape in run.size(suite.shapes, SHAPES[:1])
    }
    pairs = {name: name.replace("backward", "vjp") for name in cells if "backward" in name}
    pairs = {name: pair for name, pair in pairs.items() if cells[name].operator in suite.saving}
    cells |= {pair: PairCell(*astuple(cells[name])) for name, pair in pairs.items()}
    peers = {peer: partial(_idioms, peer) for peer in PEERS if peer not in suite.without}
    # Without peers it is one round of a comparison, which has its own repeats.
    runs, races, figures = run.size(suite.runs if run.peers else 1, 1), {n: [] for n in cells}, {}
    for _ in range(runs):
        with started(run, peers) as workers:
            for name, cell in cells.items():
                races[name].append(race_peers(run, workers, cell))
                if len(races[name]) == runs:
                    median = sorted(races[name], key=lambda race: race.peer / race.actop)[runs // 2]
                    figures[name] = median.record(run, name)
    alone = [name for name in cells if name not in pairs.values()]
    if pairs:
        run.summarise("all", [figures[name] for name in alone])
    judged = [figures[pairs.get(name, name)] for name in alone]
    run.summarise("with vjp" if pairs else "all", judged, mean=suite.mean, worst=suite.worst)


def sweep(run):
    """The sweep in float32, three times."""
    compare(run, Suite(CORE, SHAPES, "float32", 2.7, 1, runs=3))


def sweep64(run):
    """The sweep in float64."""
    compare(run, Suite(CORE, SHAPES, "float64", 1.5, 0.9))


def modern(run):
    """gelu, silu, mish, elu and log_sigmoid, backward from the input."""
    compare(run, Suite(MODERN, SHAPES[1:], "float32", 3.8, 1, saving=("log_sigmoid",)))


def large(run):
    """The core four at 2^25 elements. ONNX Runtime is left out: it reuses its buffers."""
    compare(run, Suite(CORE, ((2**25,),), "float32", 1.5, 0.9, without=("ONNX Runtime",)))
