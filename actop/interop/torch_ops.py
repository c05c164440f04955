"""Runs a method on tensors below autograd: directly, or as `actop::run` when torch is tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays import rules, torch_private
from actop.arrays.execute import ShortPath, execute
from actop.arrays.kind import Result
from actop.arrays.method import Method
from actop.arrays.torch_kind import PLAIN_TYPES, TORCH

_methods: dict[str, Method] = {}
_keys: dict[Method, str] = {}


def _key(method: Method) -> str:
    """Holds the program's digest, so that no graph cached by torch can mean another program."""
    if method not in _keys:
        key = f"{method.title}:{method.program.digest()[:24]}:{','.join(map(str, method.types))}"
        while _methods.setdefault(key, method) is not method:
            key += "+"
        _keys[method] = key
    return _keys[method]


def method_of(key: str) -> Method:
    if key not in _methods:
        raise ValueError(
            f"this graph was traced in another process: trace {key.split(':')[0]} again"
        )
    return _methods[key]


def _describe(method: Method, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Result]]:
    arrays, dtype = TORCH.admit(method, inputs)
    if len({array.device for array in arrays}) > 1:
        devices = ", ".join(f"{n} on {a.device}" for n, a in zip(method.names, arrays, strict=True))
        raise ValueError(f"{method.title}: arrays must share a device; got {devices}")
    return arrays, rules.results(method, [TORCH.layout(array) for array in arrays], dtype)


@torch.library.custom_op("actop::run", mutates_args=())
def run(key: str, inputs: list[Tensor], parameters: list[float]) -> list[Tensor]:
    with torch.no_grad():  # or the shortcut that it leaves would stand for a recorded call
        results = execute(TORCH, method_of(key), tuple(parameters), tuple(inputs))
    return list(results) if isinstance(results, tuple) else [results]


@run.register_fake
def _(key: str, inputs: list[Tensor], parameters: list[float]) -> list[Tensor]:
    arrays, results = _describe(method_of(key), inputs)
    return [TORCH.plain_allocator(r, arrays[r.prototype])(arrays[r.prototype]) for r in results]


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether something must see the call as an operator, or the tensors have no data."""
    if torch_private.dispatch_modes() or torch_private.is_jit_tracing():
        return True
    for tensor in tensors:
        if tensor.is_meta or (
            type(tensor) not in PLAIN_TYPES and torch_private.has_own_dispatch(tensor)
        ):
            return True
    return False


def repeat(method: Method, parameters: tuple[float, ...], inputs: tuple[Any, ...]) -> Any:
    """The result if the short path knows such a call; else None."""
    return ShortPath.replay((method.shortcuts, parameters), inputs, None, False)


def compute(method: Method, parameters: tuple[float, ...], inputs: tuple[Tensor, ...]) -> Any:
    if (result := repeat(method, parameters, inputs)) is not None:
        return result
    if not is_traced(inputs):
        return execute(TORCH, method, parameters, inputs)
    _describe(method, inputs)  # raises here what the operator would raise from deep inside torch
    results = run(_key(method), list(inputs), list(parameters))
    return tuple(results) if len(results) > 1 else results[0]


def compute_into(
    method: Method,
    parameters: tuple[float, ...],
    inputs: tuple[Tensor, ...],
    out: Any,
    accumulate: bool,
) -> Any:
    outs = rules.outputs_of(method, out, accumulate)
    if not is_traced(inputs):
        return execute(TORCH, method, parameters, inputs, out, accumulate)
    for name, target, result in zip(
        rules.out_names(method), outs, _describe(method, inputs)[1], strict=True
    ):
        if target is not None:
            rules.check_out(method.title, name, TORCH.layout(target), result)
    if accumulate:  # the kernel adds before it rounds to a half, and so must this
        halves = [
            place
            for place, target in enumerate(outs)
            if target is not None and target.itemsize == 2
        ]
        method = method.with_types(unrounded=tuple(halves))
    values = run(_key(method), list(inputs), list(parameters))
    write = Tensor.add_ if accumulate else Tensor.copy_
    results = [
        v if target is None else write(target, v) for target, v in zip(outs, values, strict=True)
    ]
    return tuple(results) if len(results) > 1 else results[0]
