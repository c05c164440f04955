"""gelu on one thread, and on those that actop chooses: python -m perf.hosted HOST [quick]

HOST is the kind of process that it runs in. "threaded" has a second Python thread, as a notebook
does, and "forked" is the child of a process that has used its threads. "openmp" keeps to numba's
threading layer, and "crowded" shares the cores with twice as many copies of itself.
"""

import multiprocessing
import statistics
import sys
import threading
import warnings
from functools import partial

import numba
import numpy as np

import actop
from actop.bench.sweep import parallel
from actop.bench.timing import seconds_per_call
from actop.launch.cpu.clock import NEVER
from actop.launch.cpu.driver import gate
from actop.launch.cpu.team import NUMBAS_POOL

SIZES = 2**16, 2**19, 2**22


def measure(is_quick, meet=lambda: None):
    """For each size, the seconds on one thread, and on the chosen ones."""
    rows, rounds, duration = [], *((1, 0.001) if is_quick else (3, 0.02))
    for size in SIZES[:1] if is_quick else SIZES:
        x = np.random.default_rng(0).standard_normal(size, np.float32)
        call, times = partial(actop.gelu, x, out=np.empty_like(x)), {"never": [], "tuned": []}
        expected = call().copy()
        for when in list(times) * rounds:
            with parallel(when):
                assert np.array_equal(call(), expected)
                meet()
                times[when].append(seconds_per_call(call, duration))
        rows.append([size, *map(statistics.median, times.values())])
    return rows


def _in_children(count, is_quick):
    """The mean of what so many children measure, all at once."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count, timeout=60), context.Queue()
    for _ in range(count):
        context.Process(target=lambda: results.put(measure(is_quick, barrier.wait))).start()
    return np.mean([results.get(timeout=60) for _ in range(count)], axis=0)


def main(host, quick=""):
    warnings.simplefilter("error", RuntimeWarning)
    if host == "threaded":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if host in ("openmp", "threaded"):
        numba.get_num_threads()  # which starts its threading layer
    if host == "openmp":
        gate.chosen_pool, gate.choose_at = NUMBAS_POOL, NEVER
    children = {"forked": 1, "crowded": 2 * actop.get_num_threads()}.get(host)
    if children:
        actop.gelu(np.ones(SIZES[-1], np.float32))
    for row in _in_children(children, quick) if children else measure(quick):
        print(*row)


if __name__ == "__main__":
    main(*sys.argv[1:])
