"""CPU speed where it is easily lost: odd values, large sizes, a busy machine, a cold start."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import actop
from actop.bench import sweep
from actop.bench.baselines import NAIVE
from actop.bench.timing import seconds_per_call
from perf.compare import CORE, MODERN
from perf.harness import assert_close, show

rng = np.random.default_rng(0)


def uniform(size):
    return rng.random(size, np.float32) * 2 - 1


def tuning(run):
    """The tuned call against the better of one thread and all threads, on the sweep."""
    for name in run.size(CORE, CORE[:1]):
        for method in ("forward", "backward_from_output"):
            cells = [
                sweep.Cell(name, method, s, "float32") for s in run.size(sweep.SHAPES, [(784,)])
            ]
            times = [sweep.on_cpu(cell).microseconds for cell in cells]
            ratios = [t["tuned"] / min(t["one_thread"], t["all_threads"]) for t in times]
            note = " ".join(
                f"{t['one_thread']:.1f}/{t['all_threads']:.1f}/{t['tuned']:.1f}" for t in times
            )
            show(f"{name} {method}, worst shape", max(ratios), most=1.15, note=note)


def values(run):
    """Awkward values and in-place calls, as a multiple of the time on ordinary ones."""
    x = uniform(run.size(2**16, 2**8))
    inputs = {
        "usual": x,
        "huge": x * 1e38,
        "large": x * 90,
        "tiny": x * 1e-22,
        "subnormal": x * 1e-39,
    }
    inputs["NaN"], out = x * np.nan, x.copy()
    for name in run.size(CORE + MODERN, CORE[:1]):
        operator = actop.get(name)
        for method, call in (("forward", operator), ("backward", partial(operator.backward, x))):
            calls = {kind: partial(call, values, out=out) for kind, values in inputs.items()}
            times = run.race(calls | {"in place": partial(call, out, out=out)}, duration=0.004)
            slowest = max(times, key=times.get)
            show(f"{name} {method}", times[slowest] / times["usual"], most=2, note=slowest)


def bandwidth(run):
    """With out= at 2^25 elements: bytes per second against a copy on as many threads."""
    size, threads = run.size(2**25, 2**12), actop.get_num_threads()
    dy, x, out = uniform(size), uniform(size), uniform(size)
    with ThreadPoolExecutor(threads) as pool:

        def copy():
            list(pool.map(np.copyto, np.array_split(out, threads), np.array_split(x, threads)))

        for name in CORE:
            operator = actop.get(name)
            calls = {"forward": partial(operator, x, out=out)}
            calls["backward"] = partial(operator.backward_from_output, dy, x, out=out)
            assert_close(calls["forward"](), NAIVE[name][0](x))
            assert_close(calls["backward"](), NAIVE[name][1](dy, x))
            times = run.race(calls | {"copy": copy}, rounds=9)
            for method, arrays in (("forward", 2), ("backward", 3)):
                rate, ceiling = arrays * x.nbytes / times[method], 2 * x.nbytes / times["copy"]
                note = f"{rate / 1e9:.0f} against {ceiling / 1e9:.0f} GB/s"
                show(f"{name} {method}", rate / ceiling, least=0.9, note=note)


def sizes(run):
    """Time per element at ten times 2^25 elements, over that at 2^25."""
    size = run.size(2**25, 2**12)
    x = uniform(10 * size)
    out = np.zeros_like(x)
    for kind, small, large in (("out=", out[:size], out), ("allocating", None, None)):
        calls = {
            "small": partial(actop.tanh, x[:size], out=small),
            "large": partial(actop.tanh, x, out=large),
        }
        assert_close(calls["large"]()[-size:], np.tanh(x[-size:]))
        times = run.race(calls, rounds=3)
        show(f"tanh, {kind}", times["large"] / times["small"] / 10, most=1.25)


def busy(run):
    """With another process spinning on every core: the tuned call over the serial one."""
    with contextlib.ExitStack() as stack:
        for _ in range(actop.get_num_threads()):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
            )
            stack.callback(spinner.kill)
        for size in run.size((28_800, 86_400, 983_040, 2**24), (28_800,)):
            x, times = uniform(size), {"never": [], "tuned": []}
            call = partial(actop.tanh, x, out=x.copy())
            for _ in range(run.size(3, 1)):
                for when, series in times.items():
                    with sweep.parallel(when):
                        assert_close(call(), np.tanh(x))
                        series.append(seconds_per_call(call, run.size(0.25, 0.01)))
            show(f"tanh, {size} elements", sum(times["tuned"]) / sum(times["never"]), most=2)


FIRST_CALLS = """
from time import perf_counter
start = perf_counter()
import numpy as np, actop
from actop.launch.cpu import tuning
spent, seconds = [], tuning.seconds
def timed(call):
    begun = perf_counter()
    result = seconds(call)
    spent.append(perf_counter() - begun)
    return result
tuning.seconds = timed
assert actop.tanh(np.ones(10**6, np.float32))[-1] > 0.76
print(perf_counter() - start, sum(spent))
"""


def startup(run):
    """Seconds for `import actop` and a first call on a million elements."""

    def start(folder):
        env = {**os.environ, "ACTOP_CACHE_DIR": folder}
        return [
            float(t)
            for t in subprocess.check_output([sys.executable, "-c", FIRST_CALLS], env=env).split()
        ]

    trials = []
    for _ in range(run.size(3, 1)):
        with tempfile.TemporaryDirectory() as folder:
            trials.append((*start(folder), start(folder)[0]))
    cold, measuring, warm = map(statistics.median, zip(*trials, strict=True))
    show("cold cache", cold, most=4)
    show("of which tuning", measuring, most=0.1)
    show("warm cache", warm, most=1.5)


def memory(run):
    """The peak of new memory, in results."""
    both = uniform((run.size(4096, 256), 2048))
    gate, up, out = both[:, :1024], both[:, 1024:], uniform((len(both), 1024))
    for what, call, results in (
        ("tanh", lambda: actop.tanh(out), 1),
        ("tanh with out=", lambda: actop.tanh(gate, out=out), 0),
        ("swiglu on two halves", lambda: actop.swiglu(gate, up), 1),
        ("prelu backward", lambda: actop.prelu.backward(gate, up, out[0]), 1),
        (
            "quantizer backward",
            lambda: actop.fake_quantize_symmetric.backward(gate, up, out[:, :1]),
            1,
        ),
    ):
        call()
        tracemalloc.start()
        call()
        show(what, tracemalloc.get_traced_memory()[1] / out.nbytes, most=results + 0.1)
        tracemalloc.stop()
