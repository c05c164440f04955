"""Each library's best idioms for a `rows.RowCell`, in the form that `peers` has."""

from functools import partial

import numpy as np

from perf.peers import jax_on_cpu, jitted, onnx_idioms

EPS = {"layer_norm": 1e-5, "rms_norm": 1e-6}


def _read(results):
    return [np.array(each) for each in results] if isinstance(results, tuple) else np.array(results)


def actop_calls(cell, arrays):
    import actop

    operator, keywords = actop.get(cell.operator), {} if cell.axis else {"axis": 0}
    if cell.method == "forward":
        return [partial(operator, *arrays, **keywords)], _read
    *xs, dy = arrays

    def training():
        y = operator(*xs, **keywords)
        if "softmax" in cell.operator:
            return y, operator.backward_from_output(dy, y, **keywords)
        gradients = operator.backward(dy, *xs, **keywords)
        return (y, *gradients) if len(xs) > 1 else (y, gradients)

    return [training], _read


def in_torch(cell, tensors):
    """Through autograd, and where there is one, straight to the backward kernel."""
    import torch
    import torch.nn.functional as F

    name, aten, length = cell.operator, torch.ops.aten, cell.shape[1:]

    def function(x, *factors):
        if name in EPS:
            return getattr(F, name)(x, length, *factors, eps=EPS[name])
        return getattr(torch, name)(x, cell.axis)

    if cell.method == "forward":
        return [partial(function, *tensors)]
    *xs, dy = tensors
    leaves = [x.detach().requires_grad_() for x in xs]

    def through_autograd():
        y = function(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    def softmax():
        y = function(*xs)
        return y, getattr(aten, f"_{name}_backward_data").default(dy, y, cell.axis, y.dtype)

    def layer_norm():
        y, *kept = torch.native_layer_norm(xs[0], length, *xs[1:], EPS[name])
        backward = aten.native_layer_norm_backward.default
        return y, *backward(dy, xs[0], length, *kept, *xs[1:], [True] * 3)

    direct = {"softmax": softmax, "log_softmax": softmax, "layer_norm": layer_norm}
    return [through_autograd, *([direct[name]] if name in direct else [])]


def torch_calls(cell, arrays):
    import torch

    calls = in_torch(cell, [torch.from_numpy(array).clone() for array in arrays])
    return calls, lambda results: results


def scipy_calls(cell, arrays):
    from scipy import special

    if cell.operator in EPS or cell.method == "training":
        return [], None
    return [partial(getattr(special, cell.operator), *arrays, axis=cell.axis)], _read


def jax_calls(cell, arrays):
    jax = jax_on_cpu()

    def forward(x, *factors):
        if cell.operator == "layer_norm":
            return jax.nn.standardize(x, epsilon=EPS["layer_norm"]) * factors[0] + factors[1]
        if cell.operator == "rms_norm":
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPS["rms_norm"]) * factors[0]
        return getattr(jax.nn, cell.operator)(x, axis=cell.axis)

    def training(*arrays):
        y, pull_back = jax.vjp(forward, *arrays[:-1])
        return y, *pull_back(arrays[-1])

    return [jitted(forward if cell.method == "forward" else training, arrays)], _read


def onnx_calls(cell, arrays):
    if cell.method == "training":
        return [], None
    body = {
        "softmax": f"r = Softmax<axis = {cell.axis}>(x)",
        "log_softmax": f"r = LogSoftmax<axis = {cell.axis}>(x)",
        "logsumexp": f"a = Constant<value_ints = [{cell.axis}]>() "
        "r = ReduceLogSumExp<keepdims = 0>(x, a)",
        "layer_norm": "r = LayerNormalization(x, w, b)",
        "rms_norm": "r = RMSNormalization<epsilon = 0.000001>(x, w)",
    }[cell.operator]
    shape = [cell.shape[1 - cell.axis]] if cell.operator == "logsumexp" else cell.shape
    return onnx_idioms(body, dict(zip("xwb", arrays, strict=False)), shape, opset=23)


ROW_PEERS = {
    "actop": actop_calls,
    "SciPy": scipy_calls,
    "PyTorch": torch_calls,
    "JAX": jax_calls,
    "ONNX Runtime": onnx_calls,
}
