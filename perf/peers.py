"""Each library's best idioms for an operator, on its own array type.

A peer takes (name, method, NumPy arrays) and returns calls to choose from, and a function that
turns a result into a NumPy array. Each imports its library only when used, in its own process.
"""

import math
import os
from functools import partial

import numpy as np

ROOT_HALF, PDF_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def threads():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def actop_calls(name, method, arrays):
    import actop

    operator = actop.get(name)
    return [
        partial(operator if method == "forward" else getattr(operator, method), *arrays)
    ], np.asarray


def _chain(first, *steps):
    """Applies (ufunc, other operands...) steps in place, so that there is one allocation."""
    for ufunc, *others in steps:
        ufunc(*others, first, out=first)
    return first


def _numpy_sigmoid(x):
    return _chain(np.negative(x), (np.exp,), (np.add, 1), (np.reciprocal,))


def _numpy_silu_backward(dy, x):
    gate = _numpy_sigmoid(x)
    return _chain(1 - gate, (np.multiply, x), (np.add, 1), (np.multiply, gate), (np.multiply, dy))


def _numpy_mish_backward(dy, x):
    gate = _chain(np.exp(x), (np.log1p,), (np.tanh,))
    return dy * (gate + x * (1 - gate * gate) * _numpy_sigmoid(x))


def numpy_calls(name, method, arrays):
    from scipy import special

    forward = {
        "relu": [lambda x: np.maximum(x, 0)],
        "sigmoid": [special.expit, _numpy_sigmoid],
        "tanh": [np.tanh],
        "softplus": [lambda x: _chain(np.exp(x), (np.log1p,)), lambda x: np.logaddexp(x, 0)],
        "gelu": [lambda x: _chain(special.ndtr(x), (np.multiply, x))],
        "silu": [lambda x: _chain(np.negative(x), (np.exp,), (np.add, 1), (np.divide, x))],
        "mish": [lambda x: _chain(np.exp(x), (np.log1p,), (np.tanh,), (np.multiply, x))],
        "elu": [lambda x: _chain(np.minimum(x, 0), (np.expm1,), (np.maximum, x))],
        "log_sigmoid": [
            special.log_expit,
            lambda x: _chain(-x, (np.exp,), (np.log1p,), (np.negative,)),
        ],
    }
    backward = {
        "relu": [lambda dy, y: dy * (y > 0)],
        "sigmoid": [lambda dy, y: _chain(1 - y, (np.multiply, y), (np.multiply, dy))],
        "tanh": [lambda dy, y: _chain(y * y, (np.subtract, 1), (np.multiply, dy))],
        "softplus": [lambda dy, y: _chain(-y, (np.expm1,), (np.negative,), (np.multiply, dy))],
        "gelu": [lambda dy, x: dy * (special.ndtr(x) + x * np.exp(x * x * -0.5) * PDF_PEAK)],
        "silu": [_numpy_silu_backward],
        "mish": [_numpy_mish_backward],
        "elu": [lambda dy, x: _chain(np.minimum(x, 0), (np.exp,), (np.multiply, dy))],
        "log_sigmoid": [lambda dy, x: _chain(np.exp(x), (np.add, 1), (np.divide, dy))],
    }
    idioms = (forward if method == "forward" else backward)[name]
    return [partial(idiom, *arrays) for idiom in idioms], np.asarray


def torch_functions(name, method, x):
    """Where there is a choice, the first is one kernel."""
    import torch
    import torch.nn.functional as F

    aten = torch.ops.aten
    if method == "forward":
        return [getattr(torch, name, None) or getattr(F, name.replace("_", ""))]
    if name == "log_sigmoid":
        buffer = aten.log_sigmoid_forward(x)[1]
        return [lambda dy, x: aten.log_sigmoid_backward.default(dy, x, buffer)]
    return {
        "relu": [lambda dy, y: aten.threshold_backward.default(dy, y, 0)],
        "softplus": [lambda dy, y: y.neg().expm1_().mul_(dy).neg_()],
        "elu": [lambda dy, x: aten.elu_backward.default(dy, 1, 1, 1, False, x)],
    }.get(name) or [getattr(aten, f"{name}_backward").default]


def torch_calls(name, method, arrays):
    import torch

    tensors = [torch.from_numpy(array).clone() for array in arrays]
    return [partial(f, *tensors) for f in torch_functions(name, method, tensors[-1])], np.asarray


def jax_on_cpu():
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # halves the cost of a small call
    return jax


def jitted(function, arrays):
    """A call of a compiled function, on JAX's own arrays."""
    jax = jax_on_cpu()
    compiled, inputs = jax.jit(function), [jax.numpy.asarray(array) for array in arrays]
    if not isinstance(compiled(*inputs), tuple):
        return lambda: compiled(*inputs).block_until_ready()

    def call():
        (results := compiled(*inputs))[-1].block_until_ready()  # they are ready together
        return results

    return call


def jax_calls(name, method, arrays):
    jax = jax_on_cpu()
    jnp = jax.numpy
    forward = partial(jax.nn.gelu, approximate=False) if name == "gelu" else getattr(jax.nn, name)
    function = {
        "forward": forward,
        "backward": lambda dy, x: jax.vjp(forward, x)[1](dy)[0],
        "backward_from_output": {
            "relu": lambda dy, y: jnp.where(y > 0, dy, 0),
            "sigmoid": lambda dy, y: dy * y * (1 - y),
            "tanh": lambda dy, y: dy * (1 - y * y),
            "softplus": lambda dy, y: -dy * jnp.expm1(-y),
        }.get(name),
    }[method]
    return [jitted(function, arrays)], np.asarray


ONNX_FORWARD = {
    **{name: f"r = {name.capitalize()}(x)" for name in ("relu", "sigmoid", "tanh", "softplus")},
    **{name: f"r = {name.capitalize()}(x)" for name in ("gelu", "mish", "elu")},
    "silu": "s = Sigmoid(x) r = Mul(x, s)",
    "log_sigmoid": "s = Sigmoid(x) r = Log(s)",
}
ONNX_FROM_OUTPUT = {
    "relu": "s = Sign(x) r = Mul(dy, s)",
    "sigmoid": "a = Sub(one, x) s = Mul(a, x) r = Mul(dy, s)",
    "tanh": "a = Mul(x, x) s = Sub(one, a) r = Mul(dy, s)",
    "softplus": "a = Neg(x) e = Exp(a) s = Sub(one, e) r = Mul(dy, s)",
}


def onnx_calls(name, method, arrays):
    if method == "backward":  # it is an inference engine, with no gradient operators
        return [], None
    body = (ONNX_FORWARD if method == "forward" else ONNX_FROM_OUTPUT)[name]
    feed = dict(zip(["dy", "x"][-len(arrays) :], arrays, strict=True))
    return onnx_idioms(body, feed, arrays[0].shape)


def onnx_idioms(body, feed, shape, opset=20):
    """For a graph from the arrays in `feed` to a result `r` of this shape."""
    import onnx.parser
    import onnxruntime

    element = "float" if feed["x"].itemsize == 4 else "double"
    inputs = ", ".join(f"{element}{list(array.shape)} {name}" for name, array in feed.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g ({inputs}) '
        f"=> ({element}{list(shape)} r) <{element} one = {{1.0}}> {{ {body} }}"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads(), 4
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:  # several, in float64
        return [], None
    binding = session.io_binding()
    for key, array in feed.items():
        binding.bind_ortvalue_input(key, onnxruntime.OrtValue.ortvalue_from_numpy(array))

    def bound():
        binding.bind_output("r")  # a new result each time, as for the others
        session.run_with_iobinding(binding)

    def read(results):
        return (results or binding.copy_outputs_to_cpu())[0]

    return [partial(session.run, ["r"], feed), bound], read


PEERS = {
    "actop": actop_calls,
    "NumPy": numpy_calls,
    "PyTorch": torch_calls,
    "JAX": jax_calls,
    "ONNX Runtime": onnx_calls,
}


def idioms(peer, cell, arrays):
    return PEERS[peer](cell.operator, cell.method, arrays)


def paired_idioms(peer, cell, arrays):
    """The forward and then the backward, which give the gradient."""
    dy, x = arrays
    if peer == "actop":
        import actop

        vjp = actop.get(cell.operator).vjp
        return [lambda: vjp(x)[1](dy)], np.asarray
    forwards, _ = PEERS[peer](cell.operator, "forward", [x])
    backwards, read = idioms(peer, cell, arrays)
    return [lambda f=f, b=b: (f(), b())[1] for f in forwards for b in backwards], read
