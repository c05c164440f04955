"""Formulas that others run as several passes."""

import math
from functools import partial

import numba
import numpy as np
import torch
import torch.nn.functional as F

import actop
from perf.harness import assert_close, training_step


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


@actop.activation
def bias_gelu(x, bias):
    return actop.gelu(x + bias)


def formulas(run):
    """A user's formula against NumPy, and an operator in a user's numba loop against `math`."""
    x = np.random.default_rng(0).normal(size=run.size(10**6, 1000)).astype(np.float32)
    calls = {"actop": partial(actop.activation(mish), x), "NumPy": partial(mish, x)}
    assert_close(calls["actop"](), calls["NumPy"]())
    run.speedup("mish as a one-liner", run.race(calls), "NumPy", least=4)

    @numba.njit
    def with_actop(x, y):
        for i in range(x.size):
            y[i] = actop.softplus(x[i])
        return y

    @numba.njit
    def with_math(x, y):
        for i in range(x.size):
            y[i] = math.log1p(math.exp(x[i]))
        return y

    calls = {"actop": partial(with_actop, x, x.copy()), "math": partial(with_math, x, x.copy())}
    assert_close(calls["actop"](), calls["math"]())
    run.speedup("softplus in an @njit loop", run.race(calls), "math", least=5)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def race_training(run, functions, inputs, **options):
    dy = torch.randn_like(inputs[0])
    steps = {name: training_step(function, dy, *inputs) for name, function in functions.items()}
    assert_close(steps["actop"](), steps["eager"](), 1e-4)
    return run.race(steps, **options)


def gated(run):
    """swiglu and bias + GELU through autograd, forward and backward, against PyTorch eager."""
    shape = run.size((2048, 4096) if run.device == "cpu" else (8192, 8192), (8, 64))
    for name, ours, eager, other in (
        ("swiglu", actop.swiglu, lambda gate, up: F.silu(gate) * up, shape),
        ("bias + gelu", bias_gelu, lambda x, bias: F.gelu(x + bias), shape[1:]),
    ):
        times = race_training(
            run, {"actop": ours, "eager": eager}, leaves(run.device, shape, other)
        )
        run.speedup(name, times, "eager", least=1.5)


def saved_bytes(function, *inputs):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    return sum(storages.values())


def snake(run):
    """Snake with an alpha per channel, forward and backward."""

    def eager(x, alpha):
        return x + torch.sin(alpha * x) ** 2 / alpha

    compiled = torch.compile(eager, backend=run.size("inductor", "eager"))
    (x,) = leaves(run.device, run.size((8, 256, 8192), (2, 256, 16)))
    inputs = [x, (torch.rand(256, 1, device=run.device) + 0.5).requires_grad_()]
    times = race_training(
        run,
        {"actop": actop.snake, "eager": eager, "compiled": compiled},
        inputs,
        rounds=5,
    )
    run.speedup("eager", times, "eager", least=2.5)
    run.speedup("compiled", times, "compiled", least=0.95)
    saved = (saved_bytes(function, *inputs) for function in (actop.snake, eager))
    run.memory("saved memory", *saved, against="eager", most=0.5)


def autograd(run):
    """Built-in operators through autograd, forward and backward, against PyTorch eager."""
    for power in run.size((20, 23) if run.device == "cpu" else (20, 24, 26), (6,)):
        figures = []
        for name in ("relu", "sigmoid", "tanh", "softplus", "gelu", "silu", "mish"):
            eager = getattr(torch, name, None) or getattr(F, name)
            functions = {"actop": actop.get(name), "eager": eager}
            times = race_training(run, functions, leaves(run.device, 2**power), rounds=5)
            least = 1 if run.device == "cpu" and name in ("gelu", "mish", "softplus") else 0.95
            figures.append(run.speedup(f"{name}, 2^{power}", times, "eager", least=least))
        run.summarise(f"smooth, 2^{power}", figures[1:])
        run.summarise(f"all, 2^{power}", figures)


def small_tensor(run):
    """A CPU tensor of 784 elements, without grad, against PyTorch eager."""
    x, figures = torch.randn(784), []
    for name in ("relu", "sigmoid", "tanh", "softplus"):
        calls = {
            "actop": partial(actop.get(name), x),
            "eager": partial(getattr(torch, name, F.softplus), x),
        }
        assert_close(calls["actop"](), calls["eager"]())
        figures.append(run.speedup(name, run.race(calls), "eager", least=0.8))
    run.summarise("smooth", figures[1:])
