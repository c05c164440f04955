"""PyTorch's and JAX's own function for a case, where they have one."""

from functools import partial

import torch
import torch.nn.functional as F

IN_JAX = {
    "hardtanh": "hard_tanh",
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
    "softsign": "soft_sign",
}


def _torch(case):
    function = getattr(F, case.name.replace("log_sigmoid", "logsigmoid"), None)
    if function is None:
        return None
    forward = partial(function, **case.parameters)
    return forward if case.method == "forward" else torch.func.grad(lambda x: forward(x).sum())


def _jax(case):
    import jax

    forward = getattr(jax.nn, IN_JAX.get(case.name, case.name), None)
    if forward is None:
        return None
    if case.name == "gelu":
        forward = partial(forward, approximate=bool(case.parameters))
    compiled = jax.jit(forward if case.method == "forward" else jax.vmap(jax.grad(forward)))
    return lambda x: torch.from_dlpack(compiled(jax.numpy.from_dlpack(x)).block_until_ready())


def peer_functions(case):
    if case.method == "backward_from_output":
        return {}
    functions = {"PyTorch": _torch(case), "JAX": _jax(case)}
    return {name: function for name, function in functions.items() if function}
