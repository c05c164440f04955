"""A formula in a form that torch can follow, which depends on who is watching."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from actop.arrays.library import Library
from actop.interop.torch import autograd, compiled, nested, ops, portable, private, tools
from actop.interop.torch.call import call
from actop.interop.torch.library import DTYPES, TORCH, with_tensors
from actop.interop.torch.tools import Setting
from actop.ops.formula.bound import Bound
from actop.ops.formula.composed import Kit, compose, is_direct
from actop.ops.formula.shaped import Shaped


def way_of(bound: Bound, inputs: Sequence[Any]) -> Callable[..., Any]:
    setting, tensors = tools.setting_of(inputs), list(filter(TORCH.owns, inputs))
    if setting is Setting.RECORDED:
        return lambda bound, *inputs: portable.call(bound, inputs)
    if setting is Setting.FOREIGN or any(map(tools.is_unusual, tensors)):
        return _foreign
    if setting is Setting.COMPILED:
        return _compiled
    return _differentiably if private.is_watched(tensors) else autograd.node_of(bound.title)


def _compiled(bound: Bound, *inputs: Any) -> Any:
    return _differentiably(bound.with_types(is_spelled=compiled.is_fused(bound, inputs)), *inputs)


def shaped_way_of(op: Shaped, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Under a tool, torch makes the views, and each part is a formula like any other."""
    setting, tensors = tools.setting_of(inputs), list(filter(TORCH.owns, inputs))
    if setting is Setting.RECORDED and portable.is_recorded_by_name(op, inputs):
        return lambda op, *inputs: portable.by_name(op, inputs)
    if setting is Setting.FOREIGN or any(map(tools.is_unusual, tensors)):
        return _foreign
    if is_direct(op, shapes := list(map(private.plain_shape, inputs))):
        part = op.part(shapes, 0).with_types(**_demands(op, inputs))
        way, routine = way_of(part, inputs), part.routine
        return lambda op, *inputs: way(Bound(routine, op.parameters), *inputs)
    is_eager = setting is Setting.PLAIN and not private.is_watched(tensors)
    return autograd.node_of(op.title) if is_eager and op.variant and op.count == 1 else _composed


def _demands(op: Shaped, inputs: Sequence[Any]) -> dict[str, Any]:
    """What a call that is one part asks of that part's types. This checks the inputs' dtypes."""
    op.promoted(TORCH, inputs)
    return {"dtype": op.types.dtype, "unrounded": op.types.unrounded}


class _Tensors(Kit):
    """The `Kit` for the tensors of one call."""

    library: Library = TORCH

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._first = next(filter(TORCH.owns, inputs))
        # On a device without float64, all that goes between parts has been computed in float32.
        self._is_narrow = any(map(tools.lacks_float64, filter(TORCH.owns, inputs)))
        self._dtypes = DTYPES | {"float64": torch.float32} if self._is_narrow else DTYPES

    def run(self, bound: Bound, inputs: tuple[Any, ...]) -> Any:
        if not any(map(TORCH.owns, inputs)):
            inputs = self.array(inputs[0], self._first), *inputs[1:]
        if self._is_narrow and all(y.op == "input" for y in bound.routine.program.outputs):
            bound = bound.with_types(in_double=False)  # it only copies, as into a Hessian
        return call(bound, inputs)

    def array(self, number: Any, like: Tensor) -> Tensor:
        return like.new_ones((), dtype=self._dtypes["float64"]) * number

    def zeros(self, like: Tensor, shape: Sequence[Any], dtype: str) -> Tensor:
        return like.new_zeros(shape, dtype=self._dtypes[dtype])

    def squeezed(self, array: Tensor, axes: tuple[int, ...]) -> Tensor:
        return reduce(Tensor.squeeze, reversed(axes), array)  # ONNX's older exporter takes one axis

    def converted(self, array: Tensor, dtype: str) -> Tensor:
        return array if array.dtype is self._dtypes[dtype] else array.to(self._dtypes[dtype])


def _composed(op: Shaped, *inputs: Any) -> Any:
    return compose(_Tensors(inputs), op, inputs, list(map(private.plain_shape, inputs)))


def _foreign(bound: Bound | Shaped, *inputs: Any) -> Any:
    """Runs a formula on tensors that actop's kernels cannot read."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(t.is_nested for t in tensors) and (y := nested.call(call, bound, inputs)) is not None:
        return y
    if any(map(tools.is_unusual, tensors)):
        with suppress(RuntimeError):  # torch does not take it either
            if portable.has_name(bound, inputs):
                return portable.by_name(bound, inputs)
        TORCH.check_dtypes(bound.names, list(map(TORCH.admit, bound.names, inputs)))  # says why not
    if portable.has_name(bound, inputs):
        return portable.by_name(bound, inputs)
    if isinstance(bound, Shaped):
        return _composed(bound, *inputs)
    return _differentiably(bound.with_types(is_spelled=True), *inputs)


def _differentiably(bound: Bound, *inputs: Any) -> Any:
    TORCH.check_dtypes(bound.names, inputs)
    if private.is_transformed(list(filter(TORCH.owns, inputs))):
        bound, tensors = with_tensors(bound, inputs)
        return autograd.transformable(bound, *tensors)
    if private.has_tangents() or TORCH.wants_gradient(inputs):
        return autograd.node_of(bound.title)(bound, *inputs)
    return ops.compute(bound, inputs)
