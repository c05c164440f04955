"""Runs a routine on tensors below autograd: directly, spelled out, or as an operator of torch's."""

import keyword
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from actop.arrays.execute import execute
from actop.arrays.library import Result
from actop.arrays.op import Op, as_returned, as_tuple
from actop.interop.torch import private
from actop.interop.torch.call import name_of
from actop.interop.torch.compiled import as_tensor
from actop.interop.torch.library import DTYPES, TORCH, empty_result, promote, with_tensors
from actop.interop.torch.spelling import spell
from actop.launch import jit
from actop.ops.formula.bound import Bound


class Registered(Protocol):
    """An operation that a compiled graph can name."""

    @property
    def graph_name(self) -> str: ...

    def with_parameters(self, parameters: tuple[float, ...]) -> Op: ...


_ops: dict[str, Registered] = {}
_keys: dict[int, str] = {}  # by the id of the plans that an entry of `_ops` keeps alive


def _key(op: Any) -> str:
    """An operation's name in graphs. With its digest, no cached graph can mean another program."""
    if id(op.plans) not in _keys:
        key, bare = op.graph_name, op.with_parameters(())  # those of `op` may be symbolic
        while _ops.setdefault(key, bare) is not bare:
            key += "+"
        _keys[id(op.plans)] = key
    return _keys[id(op.plans)]


def _op_of(key: str, parameters: tuple[float, ...]) -> Op:
    if key not in _ops:
        raise ValueError(
            f"this graph was traced in another process: trace {key.split(':')[0]} again"
        )
    return _ops[key].with_parameters(parameters)


def _describe(op: Op, tensors: Sequence[Tensor]) -> list[Result]:
    """The results of a call on tensors that may have no data."""
    if len({tensor.device for tensor in tensors}) > 1:
        devices = ", ".join(f"{n} on {t.device}" for n, t in zip(op.names, tensors, strict=True))
        raise ValueError(f"{op.title}: arrays must share a device; got {devices}")
    return op.results(TORCH, tensors)


def _run(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    return list(as_tuple(execute(TORCH, _op_of(key, tuple(map(float, parameters))), tuple(inputs))))


def _fake(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    results = _describe(_op_of(key, ()), inputs)
    return [empty_result(result, inputs[result.prototype]) for result in results]


_library = torch.library.Library("actop", "FRAGMENT")


@cache
def _defined(name: str) -> Any:
    _library.define(f"{name}(str key, Tensor[] inputs, Tensor[] parameters) -> Tensor[]")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"actop::{name}", _fake, lib=_library)
    return getattr(torch.ops.actop, name).default


def _operator(title: str) -> Any:
    """The operator of torch's that runs an operation. They differ only in the name they show."""
    name = name_of(title)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "name"
    with jit.indivisible():
        return _defined(name if is_usable else f"formula_{name}")


def compute(op: Op, inputs: tuple[Any, ...]) -> Any:
    """An operation's results, on tensors that a tracer or a dispatch mode may be watching."""
    if isinstance(op, Bound) and op.routine.types.is_spelled:
        return _spelled(op, inputs)
    if not private.is_traced(inputs):
        return execute(TORCH, op, inputs)
    if isinstance(op, Bound):
        bound, tensors = with_tensors(op, inputs)
        return as_operator(bound, *tensors)
    return as_operator(op, *inputs) if op.keeps else op.in_torch(inputs)(op, *inputs)


def as_operator(op: Op, *inputs: Any) -> Any:
    """Runs a `Registered` operation as one operator of torch's, below autograd."""
    device = next(filter(TORCH.owns, inputs)).device
    tensors = [x if TORCH.owns(x) else _holding(x, device) for x in inputs]
    _describe(op, tensors)  # for its checks, whose errors torch would wrap
    parameters = [_holding(value, "cpu") for value in op.parameters]
    return as_returned(_operator(op.title)(_key(op), tensors, parameters))


def _holding(number: Any, device: Any) -> Tensor:
    dtype = torch.bool if isinstance(number, bool) else torch.float64
    tensor: Tensor = torch.ones((), dtype=dtype, device=device) * number
    return tensor


def _spelled(bound: Bound, inputs: Sequence[Any]) -> Any:
    with private.on_behalf_of(_operator(bound.title)):
        return as_returned(spell(*without_symbols(bound, inputs)))


def without_symbols(bound: Bound, inputs: Sequence[Any]) -> tuple[Bound, list[Any]]:
    """Turns the compiler's symbolic floats, among a call's inputs and parameters, into tensors."""
    dtype, like = promote(bound.routine, inputs), next(filter(TORCH.owns, inputs))
    working, routine = DTYPES[bound.routine.precision(dtype).name], bound.routine
    if any(isinstance(value, torch.SymFloat) for value in inputs):
        routine = routine.with_types(dtype=dtype)
    parameters = tuple(as_tensor(value, like, working) for value in bound.parameters)
    return Bound(routine, parameters), [as_tensor(value, like, working) for value in inputs]
