"""Where each benchmark is, and the devices that it runs on.

Nothing is imported until it runs, so a module that fails to import stops only its own benchmarks.
"""

import ast
import importlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_MODULES = {
    ("cpu",): {
        "compare": "sweep sweep64 modern large",
        "steady": "tuning values bandwidth sizes busy startup memory",
        "fused": "formulas small_tensor",
        "calls": "beside_blas anywhere ordinary",
        "vocabulary": "functions literature",
        "rows": "rows first_axis",
        "likelihoods": "likelihoods kernel_sum",
        "losses": "cross_entropy",
        "products": "linear",
        "weights": "one_row quantized_linear perplexity",
        "attending": "attention_layer attention_decoding attention_scores attention_memory",
        "embedding": "embedding embedding_memory",
        "convolutions": "conv conv_gradients conv_memory",
        "pooling": "pooling",
        "programs": "encoder first_sentence training",
        "whole_models": "generation resnet transformer_step",
        "exported": "exported",
    },
    ("cpu", "cuda"): {
        "steady": "shapes",
        "kernels": "kernels",
        "repeats": "repeats",
        "fused": "gated snake autograd",
        "quantize": "quantize",
        "vocabulary": "lstm",
        "rows": "attention batch_norm",
        "products": "tile_memory",
        "embedding": "uneven_bags",
        "models": "compiled llama",
    },
    ("cuda",): {
        "gpu": "gpu_calls gpu_bandwidth gpu_views",
        "calls": "gpu_arrays",
        "rows": "gpu_rows",
        "losses": "gpu_cross_entropy",
        "attending": "gpu_attention",
        "weights": "gpu_quantized",
        "gpu_products": "through_gpu gpu_products",
        "embedding": "gpu_embedding",
        "gpu_convolutions": "conv_through_gpu gpu_conv",
        "models": "patched",
    },
}
BENCHMARKS = {
    name: (module, devices)
    for devices, modules in _MODULES.items()
    for module, names in modules.items()
    for name in names.split()
}


def keys(names=(), devices=("cpu", "cuda")):
    """A key such as "sweep:cpu" for each of these benchmarks, or all, on each device it can use."""
    return [
        f"{name}:{device}"
        for name in dict.fromkeys(names or BENCHMARKS)
        for device in BENCHMARKS[name][1]
        if device in devices
    ]


def load(name):
    return getattr(importlib.import_module(f"perf.{BENCHMARKS[name][0]}"), name)


def summary(name):
    """The benchmark's docstring, read from its source."""
    tree = ast.parse((ROOT / f"perf/{BENCHMARKS[name][0]}.py").read_bytes())
    return next(ast.get_docstring(node) for node in tree.body if getattr(node, "name", "") == name)
