"""This checkout's kernels beside another's: python -m perf.against OTHER [--device cuda] [PATTERN]

Each checkout has a process of its own, and they take turns on the same random data. A figure is
this one's time over the other's. Where arrays lie can cost a third, so each side counts its best
of several sets. On the CPU they use one thread and arrays that fit the cache, where an added
instruction shows most.
"""

import multiprocessing
import re
import sys
from collections import deque
from functools import partial
from pathlib import Path
from time import perf_counter

import click
import numpy as np

ELEMENTS = {"cpu": 2**15, "cuda": 2**25}
ROUNDS, TURNS = 7, 5
TURN = 0.003  # seconds


def cases(actop):
    """{name: (operator, inputs, columns, keywords)}. With columns, further inputs are weights."""
    from scipy.special import erf, expit

    formulas = {
        "log(exp(x))": lambda x: np.log(np.exp(x)),
        "log(x * x)": lambda x: np.log(x * x),
        "1 / (1 + exp(-x))": lambda x: 1 / (1 + np.exp(-x)),
        "log1p(exp(x))": lambda x: np.log1p(np.exp(x)),
        "x * exp(-x * x)": lambda x: x * np.exp(-x * x),
        "x * exp(x)": lambda x: x * np.exp(x),
        "x * expit(x)": lambda x: x * expit(x),
        "x * tanh(log1p(exp(x)))": lambda x: x * np.tanh(np.log1p(np.exp(x))),
        "x * (1 + erf(x))": lambda x: x * (1 + erf(x)),
        "x + sqrt(x * x + 4)": lambda x: x + np.sqrt(x * x + 4),
        "x + sin(x) ** 2": lambda x: x + np.sin(x) ** 2,
        "abs(x / y) ** 0.7": lambda x, y: abs(x / y) ** 0.7,
        "gelu(x + y)": lambda x, y: actop.gelu(x + y),
    }
    along = {
        "own rms_norm": lambda x: x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6),
        "softmax(0.3 * x)": lambda x: actop.softmax(0.3 * x),
        "gelu(layer_norm(x))": lambda x: actop.gelu(actop.layer_norm(x)),
    }
    table = {
        n: (actop.activation(f), f.__code__.co_argcount, None, {}) for n, f in formulas.items()
    }
    table |= {name: (actop.get(name), 2, None, {}) for name in ("glu", "geglu", "swiglu")}
    table |= {name: (actop.activation(f), 1, 1024, {}) for name, f in along.items()}
    inputs = {"softmax": 1, "log_softmax": 1, "logsumexp": 1, "rms_norm": 2, "layer_norm": 3}
    for name, count in inputs.items():
        for columns, axis in ((16, -1), (1024, -1), (2**20, -1), (256, 0)):
            title = f"{name}, {columns} columns, axis {axis}"
            table[title] = actop.get(name), count, columns, {"axis": axis}
    return table


def prepare(case, method, device):
    """(the call, a sample of its first result)."""
    import torch

    operator, count, columns, keywords = case
    shape = (max(ELEMENTS[device] // columns, 1), columns) if columns else (ELEMENTS[device],)
    if keywords.get("axis") == 0 and device == "cpu":
        shape = (4096, columns)  # too long for one kernel
    torch.manual_seed(0)
    xs = [torch.randn(shape[-1:] if i and columns else shape, device=device) for i in range(count)]
    if method == "backward":
        xs.insert(0, torch.randn_like(operator(*xs, **keywords)))
    call = partial(getattr(operator, method), *xs, **keywords)
    first = out = call()
    first = first[0] if isinstance(out, tuple) else first
    return partial(call, out=out), first.flatten()[:999].cpu().numpy().copy()


def serve(checkout, device, pipe):
    sys.path.insert(0, str(checkout))
    import torch

    import actop

    assert Path(actop.__file__).is_relative_to(checkout)
    torch.set_num_threads(1)
    wait, table = torch.cuda.synchronize if device == "cuda" else lambda: None, cases(actop)
    pipe.send(list(table))
    earlier = deque(maxlen=ROUNDS)
    while request := pipe.recv():
        if not isinstance(request, int):
            call, sample = prepare(table[request[0]], request[1], device)
            earlier.append(call)  # whose memory the next arrays would otherwise take
            pipe.send(sample)
            continue
        call(), wait()
        start = perf_counter()
        for _ in range(request):
            call()
        wait()
        pipe.send((perf_counter() - start) / request)


def ask(pipe, request):
    pipe.send(request)
    return pipe.recv()


def race(pipes, name, method):
    """Each checkout's median time, on new arrays."""
    for pipe in pipes:
        pipe.send((name, method))
    ours, theirs = (pipe.recv() for pipe in pipes)
    np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4 * abs(theirs).max())
    calls = max(1, round(TURN / ask(pipes[0], 3)))
    return np.median([[ask(pipe, calls) for pipe in pipes] for _ in range(TURNS)], axis=0)


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("pattern", default="")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
def main(other, pattern, device):
    context, pipes = multiprocessing.get_context("spawn"), []
    for checkout in (Path(__file__).resolve().parent.parent, other):
        pipe, end = context.Pipe()
        context.Process(target=serve, args=(checkout, device, end), daemon=True).start()
        end.close()
        pipes.append(pipe)
    names, _ = (pipe.recv() for pipe in pipes)
    print(f"| {'Formula':40} | Forward | Backward |\n| --- | ---: | ---: |")
    for name in filter(re.compile(pattern).search, names):
        ratios = []
        for method in ("forward", "backward"):
            rounds = [race(pipes, name, method) for _ in range(ROUNDS)]
            ours, theirs = np.min(rounds, axis=0)
            ratios.append(ours / theirs)
        print(f"| {name:40} | {ratios[0]:7.2f} | {ratios[1]:8.2f} |", flush=True)
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
