"""Products on a GPU: of host arrays against cuBLASXt, and on the device against PyTorch."""

import ctypes
import math
import statistics
import time
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import actop
from actop.bench import products
from actop.bench.sweep import settle
from perf.harness import assert_close, dtype_name, training_step

XT_SETTINGS = [(tile, is_pinned) for tile in (2048, 4096, 8192) for is_pinned in (0, 1)]


class CublasXt:
    def __init__(self):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = ctypes.c_void_p()
        assert not self._library.cublasXtCreate(ctypes.byref(self._handle))
        self._call("DeviceSelect", 1, ctypes.byref(ctypes.c_int(0)))

    def _call(self, name, *args):
        assert not getattr(self._library, f"cublasXt{name}")(self._handle, *args)

    def matmul(self, a, b, out, tile, is_pinned):
        """It reads by columns, so it is asked for the transpose."""
        self._call("SetBlockDim", tile)
        self._call("SetPinningMemMode", is_pinned)
        m, k, n = map(ctypes.c_size_t, (*a.shape, b.shape[1]))
        one, zero = np.ones(1, a.dtype), np.zeros(1, a.dtype)
        name = "Sgemm" if a.itemsize == 4 else "Dgemm"
        self._call(
            name, 0, 0, n, m, k, one.ctypes, b.ctypes, n, a.ctypes, k, zero.ctypes, out.ctypes, n
        )


def _seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _turns(run, a, b, out, calls):
    """Each is checked once."""
    check = products.checker(a, b)
    for call in filter(None, calls.values()):
        out.fill(np.nan)
        call()
        check(out)
    return in_turns(run, calls, run.size(5 if out.nbytes < 2**28 else 3, 1), peers=["Xt"])


def in_turns(run, calls, rounds, peers):
    """Each waits for the threads of the one before to fall asleep."""
    times = {name: [] for name in calls if run.peers or name not in peers}
    for _ in range(rounds):
        for name, series in times.items():
            settle()
            series.append(_seconds(calls[name]))
    return {name: statistics.median(times.get(name, [math.nan])) for name in calls}


def _best_setting(xt, a, b, out):
    settings = [partial(xt.matmul, a, b, out, *each) for each in XT_SETTINGS]
    if out.nbytes > 2**28:  # where the others take seconds
        settings = settings[3::2]
    settings[0]()
    return min(settings, key=_seconds)


def through_gpu(run):
    """Host arrays through one GPU into an existing result, against cuBLASXt at its best."""
    xt, both, twice = run.peers and CublasXt(), [], []
    for shape in run.size(products.FOR_GPUS, products.FOR_THE_CPU[:1]):
        for dtype in products.DTYPES:
            a, b = products.operands(shape, dtype)
            out, title = np.zeros((shape[0], shape[2]), dtype), "{}×{}×{}, {}".format(*shape, dtype)
            best = _best_setting(xt, a, b, out) if xt else None
            own, turns = partial(actop.matmul, a, b, out=out), partial(_turns, run, a, b, out)
            alone = {"GPU": partial(own, devices=[0])}
            note = best and f"Xt's tile and pinning are {best.args[3:]}"
            run.speedup(title, turns(alone | {"Xt": best}), "Xt", ours="GPU", least=1.5, note=note)
            if out.nbytes < 2**28:  # on the largest the CPU alone is far behind
                alone["CPU"] = partial(own, devices=["cpu"])
            mixed = {
                "both": partial(own, devices=[0, "cpu"]),
                "twice": partial(own, devices=[0, 0]),
            }
            times = turns(alone | mixed)
            better = min(alone, key=times.get)
            both.append(
                run.speedup(f"{title}, with the CPU", times, better, ours="both", least=0.9)
            )
            twice.append(run.speedup(f"{title}, the GPU twice", times, "GPU", ours="twice"))
    run.summarise("with the CPU", both)
    run.summarise("the GPU twice", twice)


def _on_device(run, size, dtype):
    import cupy

    x, weight = (torch.randn(size, size, device="cuda", dtype=dtype) / size**0.25 for _ in range(2))
    arrays = x, weight, torch.randn_like(x[0])
    leaves, dy = [each.clone().requires_grad_() for each in arrays], torch.randn_like(x)
    own, theirs = partial(actop.linear, activation=actop.gelu), lambda *xs: F.gelu(F.linear(*xs))
    pairs = {
        "linear + gelu": (partial(own, *arrays), partial(theirs, *arrays)),
        "linear": (partial(actop.linear, *arrays), partial(F.linear, *arrays)),
        "matmul": (partial(actop.matmul, x, weight), partial(torch.matmul, x, weight)),
        "training": (training_step(own, dy, *leaves), training_step(theirs, dy, *leaves)),
    }
    if dtype != torch.bfloat16:
        pairs["CuPy, with gelu"] = (
            partial(own, *map(cupy.asarray, arrays)),
            partial(theirs, *arrays),
        )
    for name, (ours, peer) in pairs.items():
        assert_close(ours(), peer(), 1e-4 if dtype.itemsize > 2 else 0.05)
        times = run.race({"actop": ours, "torch": peer}, rounds=5, duration=0.01)
        yield name, run.speedup(f"{name}, {dtype_name(dtype)}, {size}³", times, "torch")


def _group(name, size, dtype):
    """The summary that a case of `linear` belongs to. In the small ones, Python's time counts."""
    way = "training" if name == "training" else "forward"
    kind = "float32" if dtype == torch.float32 else "16-bit"
    if (way, kind) == ("forward", "float32"):
        return f"{way}, {kind}"
    most_small = 2048 if (way, kind) == ("training", "16-bit") else 1024
    return f"{way}, {kind}, {'small' if size <= most_small else 'large'}"


def gpu_products(run):
    """Square products of arrays that are on the GPU, against PyTorch eager."""
    figures, groups = [], defaultdict(list)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for size in run.size((1024, 2048, 4096, 8192), (64,)):
            for name, figure in _on_device(run, size, dtype):
                figures.append(figure)
                if name in ("linear + gelu", "linear", "training"):
                    groups[_group(name, size, dtype)].append(figure)
    for group, found in groups.items():
        run.summarise(group, found)
    run.summarise("all", figures, worst=0.95)
