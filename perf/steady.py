"""CPU speed where it is easily lost: odd values, large sizes, a busy machine, a cold start."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import actop
from actop.bench import sweep
from actop.bench.baselines import NAIVE
from actop.bench.devices import gpu_arrays
from actop.bench.timing import seconds_per_call
from perf.compare import CORE, MODERN
from perf.harness import assert_close

rng = np.random.default_rng(0)

ALONG = "softmax", "log_softmax", "layer_norm", "rms_norm"


def uniform(size):
    return rng.random(size, np.float32) * 2 - 1


def _sweep(run, name):
    """(method, shape, the seconds of each way to run it) for each cell of `actop bench`."""
    for method in ("forward", "backward_from_output"):
        for shape in run.size(sweep.SHAPES, sweep.SHAPES[:1]):
            cell = sweep.Cell(name, method, shape, "float32")
            row = sweep.on_cpu(cell) if run.device == "cpu" else sweep.on_gpu(cell, gpu_arrays())
            times = {way: each / 1e6 for way, each in row.microseconds.items()}
            yield method.split("_")[0], ",".join(map(str, shape)), times


def shapes(run):
    """Microseconds for tanh on the sweep's shapes, as `actop bench --op tanh` gives them."""
    for method, shape, times in _sweep(run, "tanh"):
        if run.device == "cuda":
            run.microseconds(f"{method}, {shape}", times["actop"])
            continue
        name, tuned = f"{method}, {shape}", times["tuned"] * 1e6
        run.timed(name, tuned, "lower", None, times, "tuned", "numpy")
        run.microseconds(f"{name}, one thread", times["one_thread"])


def tuning(run):
    """The tuned call against the better of one thread and all threads, on the sweep."""
    figures = defaultdict(list)
    for name in run.size(CORE, CORE[:1]):
        for method, shape, times in _sweep(run, name):
            better, title = min("one_thread", "all_threads", key=times.get), f"{name} {method}"
            figure = run.slowdown(f"{title}, {shape}", times, better, ours="tuned", most=1.15)
            figures[title].append(figure)
    run.summarise("worst shapes", [max(row, key=lambda f: f.value) for row in figures.values()])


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
    inputs["NaN"], out, figures = x * np.nan, x.copy(), []
    for name in run.size(CORE + MODERN, CORE[:1]):
        operator = actop.get(name)
        for method, call in (("forward", operator), ("backward", partial(operator.backward, x))):
            calls = {kind: partial(call, values, out=out) for kind, values in inputs.items()}
            calls["in place"] = partial(call, out, out=out)
            times = run.race(calls, duration=0.004, ours=calls)
            title, slowest = f"{name} {method}", max(times, key=times.get)
            figures.append(run.slowdown(title, times, "usual", ours=slowest, most=2, note=slowest))
    run.summarise("all", figures)


def bandwidth(run):
    """With out= at 2^25 elements: bytes per second against a copy on as many threads."""
    size, threads = run.size(2**25, 2**12), actop.get_num_threads()
    dy, x, out, figures = uniform(size), uniform(size), uniform(size), []
    with ThreadPoolExecutor(threads) as pool:

        def copy():
            list(pool.map(np.copyto, np.array_split(out, threads), np.array_split(x, threads)))

        for name in CORE:
            operator = actop.get(name)
            calls = {"forward": partial(operator, x, out=out)}
            calls["backward"] = partial(operator.backward_from_output, dy, x, out=out)
            assert_close(calls["forward"](), NAIVE[name][0](x))
            assert_close(calls["backward"](), NAIVE[name][1](dy, x))
            times = run.race(calls | {"copy": copy}, rounds=9, ours=calls)
            for method, arrays in (("forward", 2), ("backward", 3)):
                note = f"{arrays * x.nbytes / times[method] / 1e9:.0f} GB/s"
                how = {"ours": method, "scale": arrays / 2, "least": 0.9, "note": note}
                figures.append(run.speedup(f"{name} {method}", times, "copy", **how))
        run.summarise("all", figures)
        shares, lengths = [], run.size((512, 4096, 65536), (512,))
        for name, length in itertools.product(ALONG, lengths):
            operator, rows = actop.get(name), x.reshape(-1, length)
            call = partial(operator, rows, out=out.reshape(rows.shape))
            assert_close(call()[-1], operator(rows[-1].astype(float)))
            times = run.race({"actop": call, "copy": copy})
            shares.append(run.speedup(f"{name}, rows of {length}", times, "copy"))
        run.summarise("rows", shares)


def sizes(run):
    """Time per element at ten times 2^25 elements, over that at 2^25."""
    size = run.size(2**25, 2**12)
    x = uniform(10 * size)
    out, figures = np.zeros_like(x), []
    for kind, small, large in (("out=", out[:size], out), ("allocating", None, None)):
        calls = {
            "small": partial(actop.tanh, x[:size], out=small),
            "large": partial(actop.tanh, x, out=large),
        }
        assert_close(calls["large"]()[-size:], np.tanh(x[-size:]))
        times = run.race(calls, rounds=3, ours=calls)
        figures.append(run.slowdown(kind, times, "small", ours="large", scale=0.1, most=1.25))
    run.summarise("all", figures)


# Its input ends with its parent, which may crash.
SPIN = """
import sys, threading
(reader := threading.Thread(target=sys.stdin.read, daemon=True)).start()
while reader.is_alive():
    sum(range(10**6))
"""


def busy(run):
    """With another process spinning on every core: the tuned call over the serial one."""
    figures = []
    with contextlib.ExitStack() as stack:
        for _ in range(actop.get_num_threads()):
            spinner = subprocess.Popen([sys.executable, "-c", SPIN], stdin=subprocess.PIPE)
            stack.callback(stack.enter_context(spinner).kill)
        for size in run.size((28_800, 86_400, 983_040, 2**24), (28_800,)):
            x, times = uniform(size), {"never": [], "tuned": []}
            call = partial(actop.tanh, x, out=x.copy())
            for _ in range(run.size(3, 1)):
                for when, series in times.items():
                    with sweep.parallel(when):
                        assert_close(call(), np.tanh(x))
                        series.append(seconds_per_call(call, run.size(0.25, 0.01)))
            means = {when: statistics.mean(series) for when, series in times.items()}
            figures.append(run.slowdown(f"tanh, {size}", means, "never", ours="tuned", most=2))
    run.summarise("all", figures)


FIRST_CALLS = """
from time import perf_counter
start = perf_counter()
import sys, numpy as np, actop
# Another commit may keep this module in another folder.
(tuning,) = (m for n, m in sys.modules.items() if n[:6] == "actop." and n.endswith(".tuning"))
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
    run.seconds("cold cache", cold, most=4)
    run.seconds("of which tuning", measuring, most=0.1, derived=True)
    run.seconds("warm cache", warm, most=1.5)


def memory(run):
    """The peak of new memory, in results."""
    both = uniform((run.size(4096, 256), 2048))
    gate, up, out = both[:, :1024], both[:, 1024:], uniform((len(both), 1024))
    allocating = []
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
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        figure = run.memory(what, peak, out.nbytes, against="the result", most=results + 0.1)
        allocating += [figure] * results
    run.summarise("allocating", allocating)
