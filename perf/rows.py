"""Softmax and the norms, over rows of 10 to 50,000 and a thousand to ten million elements."""

import contextlib
import math
import statistics
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import actop
from perf.compare import race_peers, table_row
from perf.harness import assert_close, show, show_ratio, training_step
from perf.row_peers import ROW_PEERS, in_torch
from perf.worker import Worker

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


def _table(run, operators, shapes, axis, *, mean):
    shapes, ratios = run.size(shapes, shapes[:1]), {"forward": [], "training": []}
    with contextlib.ExitStack() as stack:
        workers = {
            peer: stack.enter_context(contextlib.closing(Worker(peer, calls)))
            for peer, calls in ROW_PEERS.items()
        }
        print(table_row("Shape", [f"{a} × {b}" for a, b in shapes]))
        for name in operators:
            for method, found in ratios.items():
                cells = (RowCell(name, method, shape, axis) for shape in shapes)
                races = [race_peers(run, workers, cell, rounds=5) for cell in cells]
                print(
                    table_row(f"{name} {method}", [f"{r:.2f} {p[0]}" for r, p in races]), flush=True
                )
                found += [ratio for ratio, _ in races]
    for method, found in ratios.items():
        show(f"{method}: geometric mean", statistics.geometric_mean(found), least=mean)
        show(f"{method}: worst cell", min(found), least=1)


def rows(run):
    """Along the last axis, against the fastest of PyTorch, JAX, SciPy and ONNX Runtime."""
    _table(run, OPERATORS, SHAPES, 1, mean=2)


def first_axis(run):
    """The same along the first axis, where the peers have no norms."""
    _table(run, OPERATORS[:3], [(n, count) for count, n in SHAPES if count > 1], 0, mean=1)


def _on_gpu(run, name, shape, dtype):
    """(forward, with backward called directly, through autograd, the share of a copy)"""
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
    times = run.race(calls, "cuda", rounds=3, duration=0.004)
    times["torch direct"] = min(times.get("torch direct", math.inf), times["torch autograd"])
    ratios = [times[f"torch {way}"] / times[way] for way in ("forward", "direct", "autograd")]
    return *ratios, times["copy"] / times["forward"] / (2 if name == "logsumexp" else 1)


def gpu_rows(run):
    """Against PyTorch: forward; with backward; that through autograd. Then the share of a copy."""
    lengths = run.size((10, 400, 4096, 8192, 50_000), (400,))
    for size in run.size((10**7, 10**8), (10**4,)):
        cells = {}
        for dtype in (torch.float32, torch.bfloat16):
            print(table_row(f"{size:.0e}, {dtype}", list(map(str, lengths))))
            for name in OPERATORS:
                own = {(name, dtype, n): _on_gpu(run, name, (size // n, n), dtype) for n in lengths}
                texts = [" ".join(f"{ratio:.2f}" for ratio in each) for each in own.values()]
                print(table_row(name, texts), flush=True)
                cells |= own
        *ratios, _ = zip(*cells.values(), strict=True)
        for way, found in zip(("forward", "with backward", "autograd"), ratios, strict=True):
            note = f"geometric mean {statistics.geometric_mean(found):.2f}"
            show(f"{way}: worst cell", min(found), least=1, note=note)
        shares = [each[-1] for (*_, n), each in cells.items() if n <= 8192]
        note = f"geometric mean {statistics.geometric_mean(shares):.2f}"
        show("share of a copy, rows up to 8,192: worst cell", min(shares), least=0.85, note=note)


@actop.activation
def _attention_weights(scores, mask):
    return actop.softmax(scores * 0.125 + mask)


def attention(run):
    """A scaled, masked softmax against PyTorch eager."""
    for device in run.devices:
        for dtype in (torch.float32, torch.bfloat16):
            scores = torch.randn(run.size((8, 12, 512, 512), (2, 2, 8, 8)), device=device).to(dtype)
            mask = torch.full_like(scores[0, 0], -math.inf).triu(1)
            calls = {
                "actop": partial(_attention_weights, scores, mask),
                "eager": lambda s=scores, m=mask: torch.softmax(s * 0.125 + m, -1),
            }
            assert_close(calls["actop"](), calls["eager"](), 8 * torch.finfo(dtype).eps)
            show_ratio(f"{dtype}, {device}", run.race(calls, device), "eager", least=1.5)
