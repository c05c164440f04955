"""Softmax and the norms, over rows of 10 to 50,000 and a thousand to ten million elements."""

import itertools
import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import actop
from perf.compare import race_peers
from perf.harness import assert_close, dtype_name, training_step
from perf.row_peers import ROW_PEERS, in_torch
from perf.worker import started

OPERATORS = ("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm")
LENGTHS, SIZES = (10, 400, 4096, 50_000), (10**3, 10**5, 10**7)
SHAPES = list(dict.fromkeys((max(1, size // n), n) for n in LENGTHS for size in SIZES))
FACTORS = {"layer_norm": 2, "rms_norm": 1}


class RowCell(NamedTuple):
    operator: str
    method: str  # "forward", or "training" for the value and every gradient
    shape: tuple[int, int]
    axis: int

    def arrays(self):
        """x, any weight and bias, and for training dy."""
        rng, length = np.random.default_rng(0), self.shape[self.axis]
        shapes = [self.shape, *[(length,)] * FACTORS.get(self.operator, 0)]
        if self.method == "training":
            shapes.append(
                (self.shape[1 - self.axis],) if self.operator == "logsumexp" else self.shape
            )
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def checker(self, arrays):
        tensors = [torch.from_numpy(array).double() for array in arrays]
        exact = in_torch(self, tensors)[0]()
        return lambda _, results: assert_close(results, exact, 2e-4)


def _table(run, operators, shapes, axis, *, mean, worst):
    shapes, figures = run.size(shapes, shapes[:1]), {"forward": [], "training": []}
    with started(run, ROW_PEERS) as workers:
        for name, method, shape in itertools.product(operators, figures, shapes):
            race = race_peers(run, workers, RowCell(name, method, shape, axis), rounds=5)
            figures[method].append(race.record(run, f"{name} {method}, {shape[0]} × {shape[1]}"))
    for method, found in figures.items():
        run.summarise(method, found, mean=mean, worst=worst)


def rows(run):
    """Along the last axis, against the fastest of PyTorch, JAX, SciPy and ONNX Runtime."""
    _table(run, OPERATORS, SHAPES, 1, mean=2.2, worst=1.2)


def first_axis(run):
    """The same along the first axis, where the peers have no norms."""
    _table(run, OPERATORS[:3], [(n, count) for count, n in SHAPES if count > 1], 0, mean=1, worst=1)


def _on_gpu(run, title, name, shape, dtype):
    """A figure for the forward, `backward` called directly, autograd, and the share of a copy."""
    cell, operator = RowCell(name, "forward", shape, 1), actop.get(name)
    sizes = [shape, *[shape[1:]] * FACTORS.get(name, 0)]
    xs = [torch.randn(size, device="cuda", dtype=dtype) for size in sizes]
    dy, copy = torch.randn_like(operator(*xs)), torch.empty_like(xs[0])
    training = cell._replace(method="training")
    recorded, *direct = in_torch(training, [*xs, dy])
    calls = {
        "forward": partial(operator, *xs),
        "direct": ROW_PEERS["actop"](training, [*xs, dy])[0][0],
        "autograd": training_step(operator, dy, *(x.detach().requires_grad_() for x in xs)),
        "torch forward": in_torch(cell, xs)[0],
        "torch autograd": recorded,
        **({"torch direct": direct[0]} if direct else {}),
        "copy": partial(copy.copy_, xs[0]),
    }
    for way in ("direct", "autograd"):
        assert_close(calls[way](), recorded(), 2e-4 if dtype == torch.float32 else 0.05)
    ways = ("forward", "direct", "autograd")
    times = run.race(calls, rounds=3, duration=0.004, ours=ways)
    times["torch direct"] = min(times["torch autograd"], times.get("torch direct", math.inf))
    figures = {way: run.speedup(f"{title}, {way}", times, f"torch {way}", ours=way) for way in ways}
    moved = 0.5 if name == "logsumexp" else 1  # of a copy's bytes
    share = run.speedup(f"{title}, copy", times, "copy", ours="forward", scale=moved, derived=True)
    return figures | ({"copy": share} if shape[1] <= 8192 else {})


def gpu_rows(run):
    """Against PyTorch: forward; with backward; that through autograd. Then the share of a copy."""
    lengths = run.size((10, 400, 4096, 8192, 50_000), (400,))
    for power in run.size((7, 8), (4,)):
        figures = defaultdict(list)
        for dtype, name, n in itertools.product(
            (torch.float32, torch.bfloat16), OPERATORS, lengths
        ):
            title = f"10^{power}, {name}, {dtype_name(dtype)}, rows of {n}"
            for way, figure in _on_gpu(run, title, name, (10**power // n, n), dtype).items():
                figures[way].append(figure)
        for way, found in figures.items():
            run.summarise(f"10^{power}, {way}", found, worst=0.85 if way == "copy" else 1)


@actop.activation
def _attention_weights(scores, mask):
    return actop.softmax(scores * 0.125 + mask)


def attention(run):
    """A scaled, masked softmax against PyTorch eager."""
    for dtype in (torch.float32, torch.bfloat16):
        scores = torch.randn(run.size((8, 12, 512, 512), (2, 2, 8, 8)), device=run.device).to(dtype)
        mask = torch.full_like(scores[0, 0], -math.inf).triu(1)
        calls = {
            "actop": partial(_attention_weights, scores, mask),
            "eager": lambda s=scores, m=mask: torch.softmax(s * 0.125 + m, -1),
        }
        assert_close(calls["actop"](), calls["eager"](), 8 * torch.finfo(dtype).eps)
        run.speedup(dtype_name(dtype), run.race(calls), "eager", least=1.5)


@actop.activation
def _batch_norm(x, weight, bias, *, eps=1e-5):
    axes = (0, 2, 3)
    mean, spread = x.mean(axis=axes, keepdims=True), x.var(axis=axes, keepdims=True)
    return (x - mean) / np.sqrt(spread + eps) * weight + bias


IMAGES = (32, 64, 56, 56), (32, 256, 14, 14), (64, 512, 7, 7), (8, 32, 128, 128), (16, 16, 16, 16)


def batch_norm(run):
    """Batch norm as a formula, forward and backward through autograd, against F.batch_norm."""
    formats = {"NCHW": torch.contiguous_format, "channels last": torch.channels_last}
    figures = {layout: [] for layout in formats}
    for shape, layout in itertools.product(run.size(IMAGES, IMAGES[-1:]), formats):
        x, dy = (
            torch.randn(shape, device=run.device).to(memory_format=formats[layout]) for _ in "xy"
        )
        factors = [torch.randn(shape[1], device=run.device) for _ in range(2)]
        own = [each[:, None, None].clone().requires_grad_() for each in factors]
        leaves = [each.requires_grad_() for each in (x, *factors)]
        stock = partial(F.batch_norm, running_mean=None, running_var=None, training=True)
        calls = {
            "actop": training_step(_batch_norm, dy, x, *own),
            "PyTorch": training_step(lambda x, w, b, f=stock: f(x, weight=w, bias=b), dy, *leaves),
        }
        assert_close([each.squeeze() for each in calls["actop"]()], calls["PyTorch"](), 1e-3)
        title = f"{' × '.join(map(str, shape))}, {layout}"
        figures[layout].append(run.speedup(title, run.race(calls), "PyTorch"))
    targets = {"mean": 1.2, "worst": 1} if run.device == "cpu" else {}
    for layout, found in figures.items():
        run.summarise(layout, found, **targets)
