"""The allocating call on the CPU, against the fastest peer in each cell."""

import contextlib
import math
import statistics
from typing import NamedTuple

from actop.bench.baselines import baselines
from actop.bench.sweep import SHAPES, Cell
from perf.harness import show
from perf.peers import PEERS, threads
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


def compare(run, suite):
    shapes = run.size(suite.shapes, SHAPES[:1])
    ratios = []
    with contextlib.ExitStack() as stack:
        workers = {
            peer: stack.enter_context(contextlib.closing(Worker(peer)))
            for peer in PEERS
            if peer not in suite.without
        }
        print(
            f"The fastest peer's time over actop's (its initial; actop's us), {threads()} threads"
        )
        print(f"{'elements':22}" + "".join(f"{math.prod(shape):>18,}" for shape in shapes))
        for name in suite.operators:
            for method in baselines(name):
                print(f"{name + ' ' + method.split('_')[0]:22}", end="")
                for shape in shapes:
                    ratio, peer, own = _race(run, workers, Cell(name, method, shape, suite.dtype))
                    ratios.append(ratio)
                    print(f"{f'{ratio:.2f} {peer[0]} {own * 1e6:.1f}':>18}", end="", flush=True)
                print()
    show("geometric mean", statistics.geometric_mean(ratios), least=suite.mean)
    show("worst cell", min(ratios), least=suite.worst)


def _race(run, workers, cell):
    """After the first round, a peer far behind the best one sits out."""
    times = {peer: [] for peer in workers}
    for _ in range(run.size(5, 1)):
        for peer, series in times.items():
            series.append(workers[peer].time(cell, run.size(0.01, 0.001)))
        best = min(min(series) for peer, series in times.items() if peer != "actop" and series[0])
        times = {p: s for p, s in times.items() if p == "actop" or (s[0] and min(s) < 2.5 * best)}
    medians = {peer: statistics.median(series) for peer, series in times.items()}
    own = medians.pop("actop")
    fastest = min(medians, key=medians.get)
    return medians[fastest] / own, fastest, own


def sweep(run):
    """The sweep in float32."""
    compare(run, Suite(CORE, SHAPES, "float32", *((1.7, 0.95) if threads() <= 2 else (1.5, 0.8))))


def sweep64(run):
    """The sweep in float64."""
    compare(run, Suite(CORE, SHAPES, "float64", 1.5, 0.9))


def modern(run):
    """gelu, silu, mish, elu and log_sigmoid, backward from the input."""
    compare(run, Suite(MODERN, SHAPES[1:], "float32", 2, 0.95))


def large(run):
    """The core four at 2^25 elements. ONNX Runtime is left out: it reuses its buffers."""
    compare(run, Suite(CORE, ((2**25,),), "float32", 1.5, 0.9, without=("ONNX Runtime",)))
