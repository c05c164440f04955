# Written by docs/stubs.py.
from typing import Any, TypeAlias

from actop import nn as nn
from actop.activations.catalogue import get as get
from actop.activations.catalogue import names as names
from actop.launch.cpu.limits import get_num_threads as get_num_threads
from actop.launch.cpu.limits import set_num_threads as set_num_threads
from actop.layers.attention import attention as attention
from actop.layers.convolution import conv2d as conv2d
from actop.layers.embedding.tables import EmbeddingTables as EmbeddingTables
from actop.layers.pooling import avg_pool2d as avg_pool2d
from actop.layers.pooling import max_pool2d as max_pool2d
from actop.layers.products import linear as linear
from actop.layers.products import matmul as matmul
from actop.layers.quantized.weight import QuantizedWeight as QuantizedWeight
from actop.operator import Operator as Operator
from actop.operator import activation as activation

__version__: str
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
_Wrt: TypeAlias = str | int | tuple[str | int, ...] | None
_Axes: TypeAlias = int | tuple[int, ...] | None

class _celu(Operator):
    def __call__(
        self, x: Any, *, alpha: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x if x > 0, else alpha * (exp(x / alpha) - 1)."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        alpha: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        alpha: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, alpha: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any: ...

celu: _celu

class _cross_entropy(Operator):
    def __call__(
        self,
        logits: Any,
        labels: Any,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        axis: int = -1,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """logsumexp(logits) - logits[label], for each row whose label is not ignored."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        logits: Any,
        labels: Any,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        axis: int = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        logits: Any,
        labels: Any,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        axis: int = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

cross_entropy: _cross_entropy

class _elu(Operator):
    def __call__(
        self, x: Any, *, alpha: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x if x > 0, else alpha * (exp(x) - 1). The slope at 0 is alpha."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        alpha: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        alpha: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, alpha: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any: ...

elu: _elu

class _fake_quantize_asymmetric(Operator):
    def __call__(
        self,
        x: Any,
        input_low: Any,
        input_range: Any,
        *,
        bits: int = 8,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """x rounded to the nearest of 2^bits levels, which include 0 and cover the input range."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        input_low: Any,
        input_range: Any,
        *,
        bits: int = 8,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        input_low: Any,
        input_range: Any,
        *,
        bits: int = 8,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

fake_quantize_asymmetric: _fake_quantize_asymmetric

class _fake_quantize_symmetric(Operator):
    def __call__(
        self,
        x: Any,
        scale: Any,
        *,
        bits: int = 8,
        signed: bool = True,
        narrow_range: bool = False,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """x rounded to the nearest of 2^bits levels, which include 0 and end at |scale|."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        scale: Any,
        *,
        bits: int = 8,
        signed: bool = True,
        narrow_range: bool = False,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        scale: Any,
        *,
        bits: int = 8,
        signed: bool = True,
        narrow_range: bool = False,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

fake_quantize_symmetric: _fake_quantize_symmetric

class _geglu(Operator):
    def __call__(
        self,
        gate: Any,
        up: Any,
        *,
        approximate: str = "none",
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """gelu(gate) * up."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        gate: Any,
        up: Any,
        *,
        approximate: str = "none",
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        gate: Any,
        up: Any,
        *,
        approximate: str = "none",
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

geglu: _geglu

class _gelu(Operator):
    def __call__(
        self, x: Any, *, approximate: str = "none", out: Any = None, accumulate: bool = False
    ) -> Any:
        """x * Φ(x), with Φ the normal distribution, or with "tanh" its usual approximation."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        approximate: str = "none",
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        approximate: str = "none",
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

gelu: _gelu

class _glu(Operator):
    def __call__(self, gate: Any, up: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """sigmoid(gate) * up."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        gate: Any,
        up: Any,
        *,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self, gate: Any, up: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

glu: _glu

class _hardshrink(Operator):
    def __call__(
        self, x: Any, *, lambd: float = 0.5, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x if |x| > lambd, else 0. The slope at ±lambd is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        lambd: float = 0.5,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        lambd: float = 0.5,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

hardshrink: _hardshrink

class _hardsigmoid(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """relu6(x + 3) / 6. The slope at -3 and 3 is 0."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

hardsigmoid: _hardsigmoid

class _hardswish(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x * hardsigmoid(x). The slope is 0 at -3 and 1 at 3."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

hardswish: _hardswish

class _hardtanh(Operator):
    def __call__(
        self,
        x: Any,
        *,
        min_val: float = -1.0,
        max_val: float = 1.0,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """x clipped to [min_val, max_val]. The slope at either end is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        min_val: float = -1.0,
        max_val: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        min_val: float = -1.0,
        max_val: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self,
        dy: Any,
        y: Any,
        *,
        min_val: float = -1.0,
        max_val: float = 1.0,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...

hardtanh: _hardtanh

class _layer_norm(Operator):
    def __call__(
        self,
        x: Any,
        weight: Any = 1.0,
        bias: Any = 0.0,
        *,
        eps: float = 1e-05,
        axis: _Axes = -1,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any = 1.0,
        bias: Any = 0.0,
        *,
        eps: float = 1e-05,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        weight: Any = 1.0,
        bias: Any = 0.0,
        *,
        eps: float = 1e-05,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

layer_norm: _layer_norm

class _leaky_relu(Operator):
    def __call__(
        self, x: Any, *, negative_slope: float = 0.01, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x if x > 0, else negative_slope * x. The slope at 0 is negative_slope."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        negative_slope: float = 0.01,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        negative_slope: float = 0.01,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self,
        dy: Any,
        y: Any,
        *,
        negative_slope: float = 0.01,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...

leaky_relu: _leaky_relu

class _log_sigmoid(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """log(sigmoid(x)), which is -softplus(-x)."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

log_sigmoid: _log_sigmoid

class _log_softmax(Operator):
    def __call__(
        self, x: Any, *, axis: _Axes = -1, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x - logsumexp(x)."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, axis: _Axes = -1, out: Any = None, accumulate: bool = False
    ) -> Any: ...

log_softmax: _log_softmax

class _logsumexp(Operator):
    def __call__(
        self,
        x: Any,
        *,
        axis: _Axes = -1,
        keepdims: bool = False,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """log(sum(exp(x))), with one value for each row."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        axis: _Axes = -1,
        keepdims: bool = False,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        axis: _Axes = -1,
        keepdims: bool = False,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

logsumexp: _logsumexp

class _mish(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x * tanh(softplus(x))."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

mish: _mish

class _prelu(Operator):
    def __call__(self, x: Any, weight: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x if x > 0, else weight * x, broadcast as in NumPy. The slope at 0 is the weight."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any,
        *,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, weight: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

prelu: _prelu

class _quick_gelu(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x * sigmoid(1.702 * x)."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

quick_gelu: _quick_gelu

class _reglu(Operator):
    def __call__(self, gate: Any, up: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """relu(gate) * up. Both slopes are 0 where gate is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        gate: Any,
        up: Any,
        *,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self, gate: Any, up: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

reglu: _reglu

class _relu(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """max(x, 0). The slope at 0 is 0."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

relu: _relu

class _relu6(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """min(max(x, 0), 6). The slope at 0 and 6 is 0."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

relu6: _relu6

class _rms_norm(Operator):
    def __call__(
        self,
        x: Any,
        weight: Any = 1.0,
        *,
        eps: float = 1e-06,
        axis: _Axes = -1,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any:
        """x / sqrt(mean(x²) + eps) * weight."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        weight: Any = 1.0,
        *,
        eps: float = 1e-06,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        weight: Any = 1.0,
        *,
        eps: float = 1e-06,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

rms_norm: _rms_norm

class _selu(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """1.0507 * elu(x, alpha=1.6733), which normalises itself. The slope at 0 is the left one."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

selu: _selu

class _sigmoid(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """1 / (1 + exp(-x))."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

sigmoid: _sigmoid

class _silu(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x * sigmoid(x), also known as swish."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

silu: _silu

class _snake(Operator):
    def __call__(self, x: Any, alpha: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x + sin²(alpha * x) / alpha, and x where alpha is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        alpha: Any,
        *,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, alpha: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

snake: _snake

class _softmax(Operator):
    def __call__(
        self, x: Any, *, axis: _Axes = -1, out: Any = None, accumulate: bool = False
    ) -> Any:
        """exp(x) / sum(exp(x))."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        axis: _Axes = -1,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, axis: _Axes = -1, out: Any = None, accumulate: bool = False
    ) -> Any: ...

softmax: _softmax

class _softplus(Operator):
    def __call__(
        self, x: Any, *, beta: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any:
        """log(1 + exp(beta * x)) / beta: a relu with its corner rounded off."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        beta: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        beta: float = 1.0,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, beta: float = 1.0, out: Any = None, accumulate: bool = False
    ) -> Any: ...

softplus: _softplus
softrelu: _softplus

class _softshrink(Operator):
    def __call__(
        self, x: Any, *, lambd: float = 0.5, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x moved towards 0 by lambd, and 0 if |x| <= lambd. The slope at ±lambd is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        lambd: float = 0.5,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        lambd: float = 0.5,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

softshrink: _softshrink

class _softsign(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x / (1 + |x|)."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

softsign: _softsign

class _squared_relu(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """max(x, 0)²."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

squared_relu: _squared_relu

class _swiglu(Operator):
    def __call__(self, gate: Any, up: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """silu(gate) * up."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        gate: Any,
        up: Any,
        *,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self, gate: Any, up: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

swiglu: _swiglu

class _tanh(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """The hyperbolic tangent."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad
    def backward_from_output(
        self, dy: Any, y: Any, *, out: Any = None, accumulate: bool = False
    ) -> Any: ...

tanh: _tanh

class _tanhshrink(Operator):
    def __call__(self, x: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        """x - tanh(x)."""
    forward = vjp = __call__
    def backward(
        self, dy: Any, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    def value_and_grad(
        self, x: Any, *, wrt: _Wrt = None, out: Any = None, accumulate: bool = False
    ) -> Any: ...
    hessian = jacobian = value_and_grad

tanhshrink: _tanhshrink

class _threshold(Operator):
    def __call__(
        self, x: Any, *, threshold: float, value: float, out: Any = None, accumulate: bool = False
    ) -> Any:
        """x if x > threshold, else value. The slope at the threshold is 0."""
    forward = vjp = __call__
    def backward(
        self,
        dy: Any,
        x: Any,
        *,
        threshold: float,
        value: float,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    def value_and_grad(
        self,
        x: Any,
        *,
        threshold: float,
        value: float,
        wrt: _Wrt = None,
        out: Any = None,
        accumulate: bool = False,
    ) -> Any: ...
    hessian = jacobian = value_and_grad

threshold: _threshold
