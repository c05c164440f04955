"""What a small layer costs when it is called again and again, which is mostly overhead."""

import contextlib
import math
from functools import partial
from time import perf_counter

import numpy as np
import torch
import torch.nn.functional as F

import actop
from perf.harness import assert_close, one_thread, training_step

rng = np.random.default_rng(0)

# Each has the layer, its keywords, the shapes of its arrays, and the same in torch.
LAYERS = {
    "linear": (actop.linear, {}, [(8, 32), (16, 32)], F.linear),
    "linear, bias, gelu": (
        actop.linear,
        {"activation": actop.gelu},
        [(8, 32), (16, 32), (16,)],
        lambda *xs: F.gelu(F.linear(*xs)),
    ),
    "matmul, scale": (actop.matmul, {"scale": 0.125}, [(8, 32), (32, 16)], lambda a, b: a @ b / 8),
    "conv2d, bias, relu": (
        actop.conv2d,
        {"activation": actop.relu, "padding": 1},
        [(1, 4, 8, 8), (8, 4, 3, 3), (8,)],
        lambda *xs: F.relu(F.conv2d(*xs, padding=1)),
    ),
}
# The smallest products that actop leaves to BLAS: (dtype, the shapes of x and the weight)
TO_BLAS = {
    "complex": ("complex64", (4, 4), (4, 4)),
    "a matrix times a column": ("float32", (1025, 1024), (1, 1024)),
}


def _minima(calls, seconds):
    """The least time of each call. They alternate, as a machine drifts by more than they differ."""
    least, end = dict.fromkeys(calls, math.inf), perf_counter() + seconds
    while True:
        for name, call in calls.items():
            start = perf_counter()
            call()
            least[name] = min(least[name], perf_counter() - start)
        if perf_counter() > end:
            return least


def _over_blas(run, kind, library):
    for title, (dtype, *shapes) in TO_BLAS.items():
        x, w = (library(rng.standard_normal(shape).astype(dtype)) for shape in shapes)
        calls = {"actop": lambda x=x, w=w: actop.linear(x, w), "x @ w.T": lambda x=x, w=w: x @ w.T}
        if dtype == "complex64":  # which `linear` refuses
            calls["actop"] = lambda x=x, w=w: actop.matmul(x, w.T)
        np.testing.assert_allclose(*(call() for call in calls.values()), atol=1e-3)
        times = _minima(calls, run.size(1, 0.001))
        extra = (times["actop"] - times["x @ w.T"]) * 1e6
        run.timed(f"us over BLAS, {title}, {kind}", extra, "lower", 5, times, "actop", "x @ w.T")


def _through_vjp(layer, dy, *arrays, **keywords):
    y, backward = layer.vjp(*arrays, **keywords)
    return y, *backward(dy)[: len(arrays)]


def _time(run, name, call, expected, tolerance=0.01):
    """The tolerance allows for TF32, which cuDNN uses by default."""
    assert_close(call(), expected, tolerance)
    times = (run.race({"actop": call}, 1, 0.005)["actop"] for _ in range(run.size(15, 1)))
    run.microseconds(name, min(times))


def _layer(run, libraries, title):
    layer, keywords, shapes, in_torch = LAYERS[title]
    own, tensors = partial(layer, **keywords), [torch.randn(s, device=run.device) for s in shapes]
    leaves, y = [each.clone().requires_grad_() for each in tensors], in_torch(*tensors)
    dy = torch.randn_like(y)
    expected = training_step(in_torch, dy, *leaves)()
    for kind, library in libraries.items():
        arrays = list(map(library, tensors))
        _time(run, f"{title}, {kind}", partial(own, *arrays), y)
        step = partial(_through_vjp, layer, library(dy), *arrays, **keywords)
        _time(run, f"{title}, {kind}, vjp + backward", step, expected)
    _time(run, f"{title}, autograd", training_step(own, dy, *leaves), expected)
    with torch.autocast(run.device, torch.bfloat16):
        _time(run, f"{title}, autocast", partial(own, *tensors), y, 0.05)


def _lookup(run, libraries):
    """Four bags of five rows."""
    tables = actop.EmbeddingTables.quantize([rng.standard_normal((100, 16), np.float32)], bits=8)
    indices, offsets = torch.randint(100, (20,)), torch.arange(0, 21, 5)
    expected = torch.as_tensor(tables.dequantize(0))[indices].view(4, 5, 16).sum(1).to(run.device)
    tables = tables.to("cuda:0") if run.device == "cuda" else tables
    for kind, library in libraries.items():
        arrays = [library(each.to(run.device)) for each in (indices, offsets)]
        _time(run, f"lookup, {kind}", partial(tables, *arrays), expected)
        _time(run, f"lookup, {kind}, unchecked", partial(tables, *arrays, check=False), expected)


@contextlib.contextmanager
def _serial():
    """One thread in every library, since waking a pool varies by more than a call's overhead."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(one_thread())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        with contextlib.suppress(ImportError):  # without it NumPy's figures are only noisier
            from threadpoolctl import threadpool_limits

            stack.enter_context(threadpool_limits(1, "blas"))
        yield


@_serial()
def repeats(run):
    """Microseconds for repeated small layers and lookups, and what `linear` adds to BLAS."""
    if run.device == "cpu":
        libraries = {"NumPy": np.asarray, "tensors": torch.as_tensor}
        for kind, library in libraries.items():
            _over_blas(run, kind, library)
    else:
        import cupy

        libraries = {"CuPy": cupy.asarray, "tensors": torch.as_tensor}
    for title in LAYERS:
        _layer(run, libraries, title)
    _lookup(run, libraries)
