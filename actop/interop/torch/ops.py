"""Runs a routine on tensors below autograd: directly, or as `actop::run` when torch is tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays import rules
from actop.arrays.execute import execute
from actop.arrays.library import Result
from actop.arrays.routine import Bound, Routine, as_returned, as_tuple
from actop.interop.torch import private
from actop.interop.torch.library import TORCH, empty_result, with_tensors

_routines: dict[str, Routine] = {}
_keys: dict[Routine, str] = {}


def _key(routine: Routine) -> str:
    """Holds the program's digest, so that no graph cached by torch can mean another program."""
    if routine not in _keys:
        facts = ",".join(map(str, (*routine.types, *(routine.along or ()))))
        key = f"{routine.title}:{routine.program.digest()[:24]}:{facts}"
        while _routines.setdefault(key, routine) is not routine:
            key += "+"
        _keys[routine] = key
    return _keys[routine]


def bound_of(key: str, parameters: Sequence[float]) -> Bound:
    if key not in _routines:
        raise ValueError(
            f"this graph was traced in another process: trace {key.split(':')[0]} again"
        )
    return Bound(_routines[key], tuple(parameters))


def _describe(routine: Routine, tensors: Sequence[Tensor]) -> list[Result]:
    """The results of a call on tensors that may have no data."""
    if len({tensor.device for tensor in tensors}) > 1:
        devices = ", ".join(
            f"{n} on {t.device}" for n, t in zip(routine.names, tensors, strict=True)
        )
        raise ValueError(f"{routine.title}: arrays must share a device; got {devices}")
    return rules.results(routine, list(map(TORCH.layout, tensors)), *TORCH.dtypes(routine, tensors))


@torch.library.custom_op("actop::run", mutates_args=())
def run(key: str, inputs: list[Tensor], parameters: list[float]) -> list[Tensor]:
    return list(as_tuple(execute(TORCH, bound_of(key, parameters), tuple(inputs))))


@run.register_fake
def _(key: str, inputs: list[Tensor], parameters: list[float]) -> list[Tensor]:
    results = _describe(bound_of(key, parameters).routine, inputs)
    return [empty_result(result, inputs[result.prototype]) for result in results]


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
    if not private.is_traced(inputs):
        for target in filter(TORCH.owns, outs):
            _check_has_memory(bound.routine, target)
        return execute(TORCH, bound, inputs, out, accumulate)
    bound, tensors = with_tensors(bound, inputs)
    routine = bound.routine
    rules.staged(routine, TORCH, outs)  # for its checks
    layouts = [None if target is None else TORCH.layout(target) for target in outs]
    rules.check_outs(routine, layouts, results := _describe(routine, tensors))
    # The kernel rounds only once, to the type of `out` and after any addition, and so must this.
    unrounded = [
        place
        for place, (target, result) in enumerate(zip(layouts, results, strict=True))
        if target and (target.dtype != result.dtype or (accumulate and target.itemsize == 2))
    ]
    routine = routine.with_types(unrounded=tuple(unrounded)) if unrounded else routine
    values = run(_key(routine), list(tensors), list(bound.parameters))
    write = Tensor.add_ if accumulate else Tensor.copy_
    pairs = zip(outs, values, strict=True)
    return as_returned(
        [value if target is None else write(target, value) for target, value in pairs]
    )
