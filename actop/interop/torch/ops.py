"""Runs a routine on tensors below autograd: directly, spelled out, or as an operator of torch's."""

import keyword
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from actop.arrays import rules
from actop.arrays.execute import execute
from actop.arrays.library import Result
from actop.arrays.routine import Bound, Routine, as_returned, as_tuple
from actop.interop.torch import private
from actop.interop.torch.compiled import as_tensor
from actop.interop.torch.library import DTYPES, TORCH, empty_result, promote, with_tensors
from actop.interop.torch.spelling import spell
from actop.launch import jit

_routines: dict[str, Routine] = {}
_keys: dict[Routine, str] = {}


@cache
def name_of(title: str) -> str:
    """In profiles, after "actop::"."""
    return re.sub(r"\W+", "_", title.replace("<lambda>", "formula"), flags=re.ASCII).strip("_")


def _key(routine: Routine) -> str:
    """Holds the program's digest, so that no graph cached by torch can mean another program."""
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


def _describe(routine: Routine, tensors: Sequence[Tensor]) -> list[Result]:
    """The results of a call on tensors that may have no data."""
    if len({tensor.device for tensor in tensors}) > 1:
        devices = ", ".join(
            f"{n} on {t.device}" for n, t in zip(routine.names, tensors, strict=True)
        )
        raise ValueError(f"{routine.title}: arrays must share a device; got {devices}")
    return rules.results(routine, list(map(TORCH.layout, tensors)), *TORCH.dtypes(routine, tensors))


def _run(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    bound = Bound(_routine_of(key), tuple(map(float, parameters)))
    return list(as_tuple(execute(TORCH, bound, tuple(inputs))))


def _fake(key: str, inputs: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    results = _describe(_routine_of(key), inputs)
    return [empty_result(result, inputs[result.prototype]) for result in results]


_library = torch.library.Library("actop", "FRAGMENT")


@cache
def _defined(name: str) -> Any:
    _library.define(f"{name}(str key, Tensor[] inputs, Tensor[] parameters) -> Tensor[]")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"actop::{name}", _fake, lib=_library)
    return getattr(torch.ops.actop, name).default


def _operator(routine: Routine) -> Any:
    """All do the same. Each has a routine's name, so that graphs and profiles show that."""
    name = name_of(routine.title)
    is_usable = name[:1].isalpha() and not keyword.iskeyword(name) and name != "name"
    with jit.indivisible():
        return _defined(name if is_usable else f"formula_{name}")


def _check_has_memory(routine: Routine, out: Any) -> None:
    if out.is_meta:
        raise ValueError(
            f"{routine.title}: a meta tensor cannot be mixed with tensors that hold data"
        )
    if out.layout is torch.strided and not private.has_own_memory(out):
        raise TypeError(
            f"{routine.title}: out needs memory of its own, which this {type(out).__name__} lacks"
        )


def compute(
    bound: Bound, inputs: tuple[Any, ...], out: Any = None, accumulate: bool = False
) -> Any:
    outs = rules.outputs_of(bound.routine, out, accumulate)
    if bound.routine.types.is_spelled:
        return written(bound, inputs, outs, accumulate, _spelled)
    if private.is_traced(inputs):
        bound, tensors = with_tensors(bound, inputs)
        rules.staged(bound.routine, TORCH, outs)  # for its checks
        layouts = [None if target is None else TORCH.layout(target) for target in outs]
        rules.check_outs(bound.routine, layouts, _describe(bound.routine, tensors))
        return written(bound, tensors, outs, accumulate, _as_operator)
    for target in filter(TORCH.owns, outs):
        _check_has_memory(bound.routine, target)
    with private.in_profile(name_of(bound.routine.title)):
        return execute(TORCH, bound, inputs, out, accumulate)


def _as_operator(bound: Bound, tensors: Sequence[Tensor]) -> Any:
    one = partial(torch.ones, (), dtype=torch.float64, device="cpu")
    parameters = [one() * value for value in bound.parameters]
    return as_returned(_operator(bound.routine)(_key(bound.routine), list(tensors), parameters))


def _spelled(bound: Bound, inputs: Sequence[Any]) -> Any:
    with private.on_behalf_of(_operator(bound.routine)):
        return as_returned(spell(*without_symbols(bound, inputs)))


def without_symbols(bound: Bound, inputs: Sequence[Any]) -> tuple[Bound, list[Any]]:
    """The same call, with the compiler's symbolic floats as tensors."""
    dtype, like = promote(bound.routine, inputs), next(filter(TORCH.owns, inputs))
    working, routine = DTYPES[bound.routine.precision(dtype).name], bound.routine
    if any(isinstance(value, torch.SymFloat) for value in inputs):
        routine = routine.with_types(dtype=dtype)
    parameters = tuple(as_tensor(value, like, working) for value in bound.parameters)
    return Bound(routine, parameters), [as_tensor(value, like, working) for value in inputs]


def written(
    bound: Bound, inputs: Sequence[Any], outs: Sequence[Any], accumulate: bool, run: Any
) -> Any:
    """What `run(bound, inputs)` gives, put into those of `outs` that are given."""
    if all(target is None for target in outs):
        return run(bound, inputs)
    for name, target in zip(rules.out_names(bound.routine), outs, strict=True):
        if target is not None and not (TORCH.owns(target) and target.is_floating_point()):
            kind = target.dtype if TORCH.owns(target) else type(target).__name__
            raise TypeError(f"{bound.routine.title}: {name} must be a float tensor, not {kind}")
    # A kernel rounds only once, to the type of `out` and after any addition, and so must this.
    given = [place for place, target in enumerate(outs) if target is not None]
    dtypes = {promote(bound.routine, inputs), *TORCH.dtypes(bound.routine, inputs)[1]}
    unrounded = tuple(
        place
        for place in given
        if {outs[place].dtype} != {DTYPES[each] for each in dtypes}
        or (accumulate and outs[place].itemsize == 2)
    )
    values = as_tuple(run(bound.with_types(unrounded=unrounded) if unrounded else bound, inputs))
    for place in given:
        if outs[place].shape != values[place].shape:
            shapes = f"{tuple(values[place].shape)}, not {tuple(outs[place].shape)}"
            raise ValueError(f"{bound.routine.title}: out must have shape {shapes}")
    write = Tensor.add_ if accumulate else Tensor.copy_
    return as_returned(
        [y if target is None else write(target, y) for target, y in zip(outs, values, strict=True)]
    )
