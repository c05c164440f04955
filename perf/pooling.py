"""Pooling on the CPU, against PyTorch."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import actop
from perf.harness import assert_close, training_step

FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# The function, (batch, channels, side), and the kernel, stride and padding.
CELLS = [
    ("max_pool2d", (16, 64, 112), (3, 2, 1)),
    ("max_pool2d", (1, 64, 112), (3, 2, 1)),
    ("max_pool2d", (8, 128, 56), (2, 2, 0)),
    ("max_pool2d", (8, 512, 14), (2, 2, 0)),
    ("max_pool2d", (8, 256, 20), (5, 1, 2)),
    ("max_pool2d", (32, 24, 36), (3, 3, 0)),
    ("avg_pool2d", (8, 128, 56), (2, 2, 0)),
    ("avg_pool2d", (8, 192, 35), (3, 1, 1)),
    ("avg_pool2d", (16, 512, 7), (7, 7, 0)),
    ("avg_pool2d", (8, 3, 224), (4, 4, 0)),
]


def pooling(run):
    """float32 in both layouts: forward, and with backward through autograd."""
    figures = {"forward": [], "training": []}
    cells = run.size(CELLS, [(name, (1, 3, 8), (2, 2, 0)) for name in ("max_pool2d", "avg_pool2d")])
    for (name, (batch, channels, side), window), layout in itertools.product(cells, FORMATS):
        x = torch.randn(batch, channels, side, side).to(memory_format=FORMATS[layout])
        options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
        owners = {"actop": actop, "PyTorch": F}
        functions = {who: partial(getattr(owner, name), **options) for who, owner in owners.items()}
        dy, leaf = torch.randn_like(functions["PyTorch"](x)), x.clone().requires_grad_()
        title = f"{name}, {batch}×{channels}×{side}², {window[0]}²/{window[1]}, {layout}"
        for way, calls in {
            "forward": {who: partial(each, x) for who, each in functions.items()},
            "training": {who: training_step(each, dy, leaf) for who, each in functions.items()},
        }.items():
            assert_close(calls["actop"](), calls["PyTorch"]())
            figures[way].append(run.speedup(f"{title}, {way}", run.race(calls), "PyTorch"))
    for way, found in figures.items():
        run.summarise(way, found, mean=3, worst=1)
