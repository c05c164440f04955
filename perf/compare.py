"""The allocating call on the CPU, against the fastest peer in each cell."""

import contextlib
import math
import statistics
from functools import partial
from typing import NamedTuple

from actop.bench.baselines import baselines
from actop.bench.sweep import SHAPES, Cell
from actop.bench.timing import typical
from perf.harness import show
from perf.peers import PEERS, idioms, threads
from perf.worker import Worker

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


def _measure(run, suite, shapes):
    """{a row's title: (ratio, fastest peer) for each shape}, in fresh processes."""
    with contextlib.ExitStack() as stack:
        workers = {
            peer: stack.enter_context(contextlib.closing(Worker(peer, partial(idioms, peer))))
            for peer in PEERS
            if peer not in suite.without
        }
        return {
            f"{name} {method.split('_')[0]}": [
                race_peers(run, workers, Cell(name, method, shape, suite.dtype)) for shape in shapes
            ]
            for name in suite.operators
            for method in baselines(name)
        }


def compare(run, suite):
    shapes, ratios = run.size(suite.shapes, SHAPES[:1]), []
    tables = [_measure(run, suite, shapes) for _ in range(run.size(suite.runs, 1))]
    print(f"The fastest peer's time over actop's, and its initial, on {threads()} threads")
    print(table_row("Elements", [f"{math.prod(shape):,}" for shape in shapes]))
    print(table_row("---", ["---:"] * len(shapes)))
    for title in tables[0]:
        races = list(map(statistics.median_low, zip(*(t[title] for t in tables), strict=True)))
        print(table_row(title, [f"{ratio:.2f} {peer[0]}" for ratio, peer in races]))
        ratios += [ratio for ratio, _ in races]
    show("geometric mean", statistics.geometric_mean(ratios), least=suite.mean)
    show("worst cell", min(ratios), least=suite.worst)


def table_row(title, cells):
    return f"| {title:20} |" + "".join(f" {cell:>10} |" for cell in cells)


def race_peers(run, workers, cell, rounds=9):
    """A peer that has twice been far behind the best one sits out the other rounds."""
    times = {peer: [] for peer in workers}
    for _ in range(run.size(rounds, 1)):
        for peer, series in times.items():
            series.append(workers[peer].time(cell, run.size(0.01, 0.001)))
        best = min(min(series) for peer, series in times.items() if peer != "actop" and series[0])
        for peer, series in list(times.items()):
            if peer != "actop" and (not series[0] or (series[1:] and min(series) > 2 * best)):
                del times[peer]
    medians = typical(times)
    own = medians.pop("actop")
    fastest = min(medians, key=medians.get)
    return medians[fastest] / own, fastest


def sweep(run):
    """The sweep in float32, three times."""
    compare(run, Suite(CORE, SHAPES, "float32", 2.4, 0.95, runs=3))


def sweep64(run):
    """The sweep in float64."""
    compare(run, Suite(CORE, SHAPES, "float64", 1.5, 0.9))


def modern(run):
    """gelu, silu, mish, elu and log_sigmoid, backward from the input."""
    compare(run, Suite(MODERN, SHAPES[1:], "float32", 2, 0.95))


def large(run):
    """The core four at 2^25 elements. ONNX Runtime is left out: it reuses its buffers."""
    compare(run, Suite(CORE, ((2**25,),), "float32", 1.5, 0.9, without=("ONNX Runtime",)))
