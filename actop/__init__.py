"""Fast activations and the layers that end in them, on the CPU and the GPU."""

import importlib
from typing import Any

from actop.activations.along import layer_norm, log_softmax, logsumexp, rms_norm, softmax
from actop.activations.catalogue import get, names
from actop.activations.core import relu, sigmoid, softplus, tanh
from actop.activations.gated import geglu, glu, reglu, swiglu
from actop.activations.losses import cross_entropy
from actop.activations.piecewise import (
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    prelu,
    relu6,
    softshrink,
    squared_relu,
    threshold,
)
from actop.activations.quantizers import fake_quantize_asymmetric, fake_quantize_symmetric
from actop.activations.smooth import (
    celu,
    elu,
    gelu,
    log_sigmoid,
    mish,
    quick_gelu,
    selu,
    silu,
    snake,
    softsign,
    tanhshrink,
)
from actop.launch.cpu import threadpool_control
from actop.launch.cpu.limits import get_num_threads, set_num_threads
from actop.layers.attention import attention
from actop.layers.convolution import conv2d
from actop.layers.embedding.tables import EmbeddingTables
from actop.layers.pooling import avg_pool2d, max_pool2d
from actop.layers.products import linear, matmul
from actop.layers.quantized.weight import QuantizedWeight
from actop.operator import Operator, activation

__version__ = "0.2.0"

softrelu = softplus

__all__ = [
    "EmbeddingTables",
    "Operator",
    "QuantizedWeight",
    "activation",
    "attention",
    "avg_pool2d",
    "celu",
    "conv2d",
    "cross_entropy",
    "elu",
    "fake_quantize_asymmetric",
    "fake_quantize_symmetric",
    "geglu",
    "gelu",
    "get",
    "get_num_threads",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max_pool2d",
    "mish",
    "names",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rms_norm",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "snake",
    "softmax",
    "softplus",
    "softrelu",
    "softshrink",
    "softsign",
    "squared_relu",
    "swiglu",
    "tanh",
    "tanhshrink",
    "threshold",
]

threadpool_control.register()


def __getattr__(name: str) -> Any:
    """`actop.nn` needs torch, so it is imported on first use. mypy finds it through the stub."""
    if name == "nn":
        return importlib.import_module("actop.nn")
    raise AttributeError(f"module 'actop' has no attribute {name!r}")
