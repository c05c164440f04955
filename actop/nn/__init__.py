"""PyTorch modules, and `patch` to put them into an existing model."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "actop.nn needs PyTorch: install actop with its extra [torch]", name="torch"
    )

from actop.nn.activation import Activation
from actop.nn.calibration import calibrate
from actop.nn.embedding import QuantizedEmbeddingBag
from actop.nn.linear import QuantizedLinear, quantize_linears
from actop.nn.patching import patch
from actop.nn.quantizers import AsymmetricQuantizer, SymmetricQuantizer

__all__ = [
    "Activation",
    "AsymmetricQuantizer",
    "QuantizedEmbeddingBag",
    "QuantizedLinear",
    "SymmetricQuantizer",
    "calibrate",
    "patch",
    "quantize_linears",
]
