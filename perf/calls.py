"""Calls as programs make them: after a product, with numbers and masks, and on other GPU arrays."""

import itertools
import math
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import torch

import actop
from perf.harness import assert_close, one_thread

rng = np.random.default_rng(0)
product = actop.activation(lambda x, w: x * w)


def beside_blas(run):
    """gelu(x @ w.T) in a loop, over the sum of the product and the activation timed alone."""
    for setting in ("plain", "torch"):
        command = [sys.executable, "-m", "perf.beside", setting, *["quick"] * run.quick]
        figures = []
        for line in subprocess.check_output(command, text=True).splitlines():
            size, ratio, product, activation, both = map(float, line.split())
            name, times = f"{setting}, {size:.0f}", {"actop": both, "parts": product + activation}
            figures.append(run.timed(name, ratio, "lower", 1.25, times, "actop", "parts"))
        run.summarise(setting, figures)


def anywhere(run):
    """The speed-up from threads in each kind of process, as a share of the best of them."""
    times = defaultdict(dict)
    for host in ("plain", "openmp", "threaded", "forked") * run.size(3, 1) + ("crowded",):
        command = [sys.executable, "-m", "perf.hosted", host, *["quick"] * run.quick]
        layer = {"NUMBA_THREADING_LAYER": "workqueue"} if host == "threaded" else {}
        for line in subprocess.check_output(command, env=os.environ | layer).splitlines():
            size, *found = map(float, line.split())
            # The best turn counts, since for seconds two virtual cores may share a real one.
            best = times[host].setdefault(int(size), {"one thread": math.inf, "actop": math.inf})
            best.update(zip(best, map(min, best.values(), found), strict=True))
    crowded = [
        run.slowdown(f"crowded, {size}", each, "one thread", most=1.25)
        for size, each in times.pop("crowded").items()
    ]
    run.summarise("crowded", crowded)
    # One thread does the same work in each, so the speed-ups are as the threads' own times.
    best = {size: min(own[size]["actop"] for own in times.values()) for size in times["plain"]}
    for host in ("plain", "threaded", "forked"):
        shares = [
            run.speedup(f"{host}, {size}", each | {"best": best[size]}, "best", least=0.8)
            for size, each in times[host].items()
        ]
        run.summarise(host, shares)


def _twins(library):
    """For each ordinary call: it, its plainest twin, and the values that it must give."""
    x, w, out = (library(rng.standard_normal((20, 16), np.float32)) for _ in range(3))
    both, other = (library(rng.standard_normal((20, 32), np.float32)) for _ in range(2))
    mask, labels = x > 0, library(rng.integers(0, 9, (20, 16), np.int8))
    leaky = np.where(x > 0, x, x * 0.1)
    yield "a Python number", lambda: actop.prelu(x, 0.1), lambda: actop.prelu(x, w), leaky
    tenth = np.float32(0.1)
    yield "a NumPy number", lambda: actop.prelu(x, tenth), lambda: actop.prelu(x, w), leaky
    yield "a mask", lambda: product(x, mask), lambda: product(x, w), x * mask
    yield "integer labels", lambda: product(x, labels), lambda: product(x, w), x * labels
    left, right, apart = both[:, :16], both[:, 16:], other[:, 16:]
    yield (
        "out= the other half of the input's buffer",
        lambda: actop.relu(left, out=right),
        lambda: actop.relu(left, out=apart),
        np.maximum(np.asarray(left), 0),
    )
    yield (
        "out= the two halves of one buffer",
        lambda: product.backward(x, x, w, out=(left, right)),
        lambda: product.backward(x, x, w, out=(left, apart)),
        (x * w, x * x),
    )
    yield (
        "a NumPy number as a parameter",
        lambda: actop.leaky_relu(x, negative_slope=tenth, out=out),
        lambda: actop.leaky_relu(x, negative_slope=0.1, out=out),
        leaky,
    )


def _batch_sizes(run, library, method):
    """Through thousands of batch sizes, over one size with as many elements on average."""
    count = run.size(3000, 30)
    whole, bias = (library(rng.standard_normal(shape, np.float32)) for shape in ((count, 4), 4))
    function = product if method == "forward" else lambda x, w: product.backward(x, x, w)[1]
    sizes = {"actop": rng.permutation(count) + 1, "twin": [count // 2] * count}
    batches = {name: itertools.cycle([whole[:n] for n in each]) for name, each in sizes.items()}
    for x in itertools.islice(batches["actop"], count):
        assert_close(function(x, bias), x * bias if method == "forward" else (x * x).sum(0), 1e-4)
    return {name: lambda each=each: function(next(each), bias) for name, each in batches.items()}


def ordinary(run):
    """On one thread and 320 elements: an ordinary call's time over that of its plainest twin."""
    figures = []

    def race(name, calls):
        figures.append(run.slowdown(name, run.race(calls, ours=calls), "twin", most=2))

    with one_thread():
        for name, library in (("NumPy", np.asarray), ("tensors", torch.from_numpy)):
            for what, call, twin, expected in _twins(library):
                assert_close(call(), expected)
                race(f"{what}, {name}", {"actop": call, "twin": twin})
            for method in ("forward", "backward"):
                what = f"a bias with many batch sizes, {method}, {name}"
                race(what, _batch_sizes(run, library, method))
    run.summarise("all", figures)


def gpu_arrays(run):
    """tanh on 784 elements: against CuPy's own, and on numba arrays against an empty kernel."""
    import cupy

    host = rng.standard_normal(784, np.float32)
    x, out = cupy.asarray(host), cupy.empty_like(cupy.asarray(host))
    for what, keywords in (("allocating", {}), ("out=", {"out": out})):
        calls = {
            name: partial(f, x, **keywords)
            for name, f in (("actop", actop.tanh), ("CuPy", cupy.tanh))
        }
        assert_close(calls["actop"]().get(), np.tanh(host))
        run.speedup(f"CuPy, {what}", run.race(calls, 15, 0.005), "CuPy", least=0.9)

    vars(np).setdefault("row_stack", np.vstack)  # which numba-cuda needs, and NumPy 2.5 removed
    from numba import cuda

    x, out, empty = (
        cuda.to_device(host),
        cuda.device_array_like(host),
        cuda.jit(lambda x, y: None)[512, 128],
    )
    for what, ours, theirs in (
        ("allocating", lambda: actop.tanh(x), lambda: empty(x, cuda.device_array_like(x))),
        ("out=", lambda: actop.tanh(x, out=out), lambda: empty(x, out)),
    ):
        assert_close(ours().copy_to_host(), np.tanh(host))
        times = run.race({"actop": ours, "numba": theirs}, 15, 0.005)
        run.speedup(f"numba, {what}", times, "numba", least=1)
