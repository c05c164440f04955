"""Runs a routine on tensors below autograd: directly, spelled out, or as an operator of torch's."""

import keyword
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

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
from actop.ops.formula.routine import Routine

_routines: dict[str, Routine] = {}
_keys: dict[Routine, str] = {}


def _key(routine: Routine) -> str:
    """A routine's name in graphs. With its digest, no cached graph can mean another program."""
    if routine not in _keys:
        facts = ",".join(map(str, (*routine.types, *(routine.along or ()))))
        key = f"{routine.title}:{routine.program.digest()[:24]}:{facts}"
        while _routines.setdefault(key, routine) is not routine:
            key += "+"
        _keys[routine] = key
    return _keys[routine]


def _routine_of(key: str) -> Routine:
    if key not in _routines:
        raise ValueError(
            f"this graph was traced in another process: trace {key.split(':')[0]} again"
        )
    return _routines[key]


def _describe(bound: Bound, tensors: Sequence[Tensor]) -> list[Result]:
    """The results of a call on tensors that may have no data."""
    if len({tensor.device for tensor in tensors}) > 1:
        devices = ", ".join(f"{n} on {t.device}" for n, t in zip(bound.names, tensors, strict=True))
        raise ValueError(f"{bound.title}: arrays must share a device; got {devices}")
    return bound.results(TORCH, tensors)


def _run(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    bound = Bound(_routine_of(key), tuple(map(float, parameters)))
    return list(as_tuple(execute(TORCH, bound, tuple(inputs))))


def _fake(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    results = _describe(Bound(_routine_of(key), ()), inputs)
    return [empty_result(result, inputs[result.prototype]) for result in results]


_library = torch.library.Library("actop", "FRAGMENT")


@cache
def _defined(name: str) -> Any:
    _library.define(f"{name}(str key, Tensor[] inputs, Tensor[] parameters) -> Tensor[]")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"actop::{name}", _fake, lib=_library)
    return getattr(torch.ops.actop, name).default


def _operator(routine: Routine) -> Any:
    """The operator of torch's that runs a routine. They differ only in the name that they show."""
    name = name_of(routine.title)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "name"
    with jit.indivisible():
        return _defined(name if is_usable else f"formula_{name}")


def compute(op: Op, inputs: tuple[Any, ...]) -> Any:
    """An operation's results, on tensors that a tracer or a dispatch mode may be watching."""
    if isinstance(op, Bound) and op.routine.types.is_spelled:
        return _spelled(op, inputs)
    if not private.is_traced(inputs):
        return execute(TORCH, op, inputs)
    if not isinstance(op, Bound):
        return op.in_torch(inputs)(op, *inputs)
    bound, tensors = with_tensors(op, inputs)
    _describe(bound, tensors)  # for its checks, whose errors torch would wrap
    return _as_operator(bound, tensors)


def _as_operator(bound: Bound, tensors: Sequence[Tensor]) -> Any:
    one = partial(torch.ones, (), dtype=torch.float64, device="cpu")
    parameters = [one() * value for value in bound.parameters]
    return as_returned(_operator(bound.routine)(_key(bound.routine), list(tensors), parameters))


def _spelled(bound: Bound, inputs: Sequence[Any]) -> Any:
    with private.on_behalf_of(_operator(bound.routine)):
        return as_returned(spell(*without_symbols(bound, inputs)))


def without_symbols(bound: Bound, inputs: Sequence[Any]) -> tuple[Bound, list[Any]]:
    """Turns the compiler's symbolic floats, among a call's inputs and parameters, into tensors."""
    dtype, like = promote(bound.routine, inputs), next(filter(TORCH.owns, inputs))
    working, routine = DTYPES[bound.routine.precision(dtype).name], bound.routine
    if any(isinstance(value, torch.SymFloat) for value in inputs):
        routine = routine.with_types(dtype=dtype)
    parameters = tuple(as_tensor(value, like, working) for value in bound.parameters)
    return Bound(routine, parameters), [as_tensor(value, like, working) for value in inputs]
