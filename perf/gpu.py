"""The GPU against PyTorch eager and a device copy. Every timing waits for the device."""

import math
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F

import actop
from actop.bench.sweep import SHAPES, Cell
from perf.compare import CORE
from perf.harness import assert_close, dtype_name
from perf.peers import torch_functions

aten = torch.ops.aten
INTO = {
    ("relu", "forward"): lambda x, out: partial(torch.clamp_min, x, 0, out=out),
    ("sigmoid", "forward"): lambda x, out: partial(torch.sigmoid, x, out=out),
    ("tanh", "forward"): lambda x, out: partial(torch.tanh, x, out=out),
    ("softplus", "forward"): lambda x, out: partial(F.softplus, x, out=out),
    ("relu", "backward"): lambda *a, out: partial(
        aten.threshold_backward.grad_input, *a, 0, grad_input=out
    ),
    ("sigmoid", "backward"): lambda *a, out: partial(
        aten.sigmoid_backward.grad_input, *a, grad_input=out
    ),
    ("tanh", "backward"): lambda *a, out: partial(
        aten.tanh_backward.grad_input, *a, grad_input=out
    ),
    # torch has no backward from softplus's output. Its one kernel from the input is the fair rival.
    ("softplus", "backward"): lambda *a, out: partial(
        aten.softplus_backward.grad_input, *a, 1, 20, grad_input=out
    ),
}


def _call_costs(run, cell):
    arrays = cell.arrays()
    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    out, operator = torch.full_like(tensors[0], torch.nan), actop.get(cell.operator)
    ours = partial(
        operator if cell.method == "forward" else operator.backward_from_output, *tensors
    )
    theirs = partial(torch_functions(cell.operator, cell.method, None)[0], *tensors)
    if (cell.operator, cell.method) == ("softplus", "backward_from_output"):
        theirs = partial(aten.softplus_backward.default, *tensors, 1, 20)
    calls = {"actop": ours, "torch": theirs, "actop out": partial(ours, out=out)}
    calls["torch out"] = INTO[cell.operator, cell.method.split("_")[0]](*tensors, out=out)
    for name in ("actop", "actop out"):
        cell.checker(arrays)(name, calls[name]().cpu())
    return run.race(calls, rounds=15, duration=0.003, ours=("actop", "actop out"))


def gpu_calls(run):
    """PyTorch's time per call over actop's on the sweep, with out= and allocating."""
    ways, figures = {"out=": (" out", 1.1), "allocating": ("", 0.95)}, defaultdict(list)
    for name in CORE:
        for method in ("forward", "backward_from_output"):
            for shape in run.size(SHAPES, SHAPES[:1]):
                times = _call_costs(run, Cell(name, method, shape, "float32"))
                for way, (suffix, _) in ways.items():
                    title = f"{name} {method.split('_')[0]}, {math.prod(shape)}, {way}"
                    figure = run.speedup(title, times, f"torch{suffix}", ours=f"actop{suffix}")
                    figures[way].append(figure)
    for way, (_, least) in ways.items():
        run.summarise(way, figures[way], mean=least, worst=least)


def gpu_bandwidth(run):
    """At 2^28 elements: bytes per second against a device copy, and halves against PyTorch."""
    figures = defaultdict(list)
    for dtype in (torch.float32, torch.bfloat16):
        x, out = torch.randn(2, run.size(2**28, 2**12), device="cuda", dtype=dtype)
        for name in (*CORE, "gelu", "silu", "mish"):
            theirs, operator = torch_functions(name, "forward", None)[0], actop.get(name)
            calls = {"actop": partial(operator, x, out=out), "torch": partial(theirs, x)}
            assert_close(calls["actop"](), calls["torch"](), 2 * torch.finfo(dtype).eps + 1e-6)
            calls |= {
                "copy": partial(out.copy_, x),
                "backward": partial(operator.backward, x, x.flip(0), out=out),
            }
            times = run.race(calls, rounds=5, duration=0.005, ours=("actop", "backward"))
            note = f"{2 * x.nbytes / times['actop'] / 1e9:.0f} GB/s"
            ways = {
                "forward": {"theirs": "copy", "least": 0.95, "note": note},
                "backward": {"theirs": "copy", "ours": "backward", "scale": 1.5},
            }
            if dtype == torch.bfloat16 and name in ("softplus", "mish"):
                ways["PyTorch"] = {"theirs": "torch", "least": 1.3, "derived": True}
            for way, how in ways.items():
                figures[way].append(
                    run.speedup(f"{name}, {dtype_name(dtype)}, {way}", times, **how)
                )
    for way, found in figures.items():
        run.summarise(way, found)


def gpu_views(run):
    """Misaligned and row-strided views against PyTorch."""
    figures = []
    for dtype in (torch.float32, torch.bfloat16):
        for side in run.size((1024, 8192), (64,)):
            base = torch.randn(side, 2 * side, device="cuda", dtype=dtype)
            views = {
                "misaligned": base.view(-1)[1:],
                "half rows": base[:, :side],
                "odd rows": base[:, 1 : side + 2],
            }
            for what, x in views.items():
                calls = {"actop": partial(actop.tanh, x), "torch": partial(torch.tanh, x)}
                assert_close(calls["actop"](), calls["torch"](), 2 * torch.finfo(dtype).eps + 1e-6)
                name, times = f"{what} of {side}, {dtype_name(dtype)}", run.race(calls, 15, 0.005)
                figures.append(run.speedup(name, times, "torch", least=0.95))
    run.summarise("all", figures)
