"""The worst errors of softmax and the norms: python -m perf.accuracy.rows"""

import numpy as np
import torch

import actop
from perf.accuracy.contract import spacing

ROW_BOUND = 8
OPERATORS = ("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm")
LENGTHS = (2, 10, 400, 4096, 50_000, 200_000)
SPREADS = ((0, 1), (0, 20), (5000, 1), (-3, 0.01))  # (mean, standard deviation)


def exact(name, x):
    """In longdouble, along the last axis: (the result, the size whose ULP counts, ULP excused)."""
    gap = x - x.max(-1, keepdims=True)
    total = np.exp(gap).sum(-1, keepdims=True)
    if name == "softmax":
        return np.exp(gap) / total, np.exp(gap) / total, -gap
    others = np.sort(gap, -1)[:, :-1]
    logarithm, lead = np.log1p(np.exp(others).sum(-1, keepdims=True)), -others[:, -1:]
    if name == "log_softmax":
        return gap - logarithm, logarithm - gap, lead * (gap == 0)
    if name == "logsumexp":
        top, logarithm = x.max(-1), logarithm[:, 0]
        return (
            top + logarithm,
            abs(top) + logarithm,
            lead[:, 0] * logarithm / (abs(top) + logarithm),
        )
    for _ in range(2 * (name == "layer_norm")):
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + (1e-5 if name == "layer_norm" else 1e-6))
    return y, np.maximum(abs(y), 1), 0


def worst(name, dtype, length, size, device="cpu"):
    """In ULP, over about `size` random elements of each spread, along either axis."""
    errors, generator = [], torch.Generator().manual_seed(length)
    for mean, deviation in SPREADS:
        x = torch.randn(max(2, size // length), length, dtype=torch.float64, generator=generator)
        x = (x * deviation + mean).to(dtype)
        y, scale, excused = exact(name, x.double().numpy().astype(np.longdouble))
        unit = spacing(torch.from_numpy(scale.astype(float)), dtype).numpy()
        for actual in (
            actop.get(name)(x.to(device)),
            actop.get(name)(x.T.contiguous().to(device), axis=0).t(),
        ):
            error = abs(actual.double().cpu().numpy() - y) / unit - excused * (dtype.itemsize > 2)
            errors.append(
                np.where(scale < (1e-303 if dtype.itemsize > 4 else 1e-35), 0, error).max()
            )
    return float(max(errors))


if __name__ == "__main__":
    devices = ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
    kinds = {
        "float32": [torch.float32],
        "float64": [torch.float64],
        "Halves": [torch.float16, torch.bfloat16],
    }
    columns = [(kind, device) for kind in kinds for device in devices]
    headings = ["Operator", *map(", ".join, columns)]
    print("| " + " | ".join(headings) + " |\n| --- |" + " ---: |" * len(columns))
    for name in OPERATORS:
        cells = [
            max(worst(name, t, n, 400_000, device) for t in kinds[kind] for n in LENGTHS)
            for kind, device in columns
        ]
        print(f"| {name} | " + " | ".join(f"{cell:.2f}" for cell in cells) + " |", flush=True)
