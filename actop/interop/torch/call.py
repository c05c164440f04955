"""Any operation on tensors: by its plan, or in a form that torch can follow."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from actop.arrays import checks
from actop.arrays.execute import execute
from actop.arrays.op import Op, as_returned, as_tuple
from actop.interop.torch import private
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import Setting, is_unusual, setting_of


def call(op: Op, inputs: tuple[Any, ...], out: Any = None, accumulate: bool = False) -> Any:
    setting, outs = setting_of(inputs), checks.outputs_of(op, out, accumulate)
    checks.check_inputs(op, TORCH, inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    given = [entry for entry in outs if entry is not None]
    if given and any(map(has_derivative, (*tensors, *filter(TORCH.owns, given)))):
        raise ValueError(
            f"{op.title}: out cannot be used with a tensor that requires grad or is being "
            "transformed; leave out out, or detach the tensor"
        )
    is_odd = any(is_unusual(tensor, unless_complex=op.takes_complex) for tensor in tensors)
    is_plain = setting is Setting.PLAIN and not is_odd
    with private.in_profile(name_of(op.title)) if is_plain else nullcontext():
        if is_plain and not private.is_watched(tensors):
            for target in filter(TORCH.owns, given):
                _check_has_memory(op, target)
            return execute(TORCH, op, inputs, out, accumulate)
        if is_plain and given:
            checks.check_writable(op, TORCH, outs)
            checks.checked_results(op, TORCH, list(map(TORCH.admit, op.names, inputs)), outs)
        return _written(op, inputs, outs, accumulate) if given else op.in_torch(inputs)(op, *inputs)


@cache
def name_of(title: str) -> str:
    """An operation's name in profiles, after "actop::"."""
    return re.sub(r"\W+", "_", title.replace("<lambda>", "formula"), flags=re.ASCII).strip("_")


def has_derivative(tensor: Tensor) -> bool:
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or private.is_func_wrapper(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _check_has_memory(op: Op, out: Any) -> None:
    if out.is_meta:
        raise ValueError(f"{op.title}: a meta tensor cannot be mixed with tensors that hold data")
    if out.layout is torch.strided and not private.has_own_memory(out):
        raise TypeError(
            f"{op.title}: out needs memory of its own, which this {type(out).__name__} lacks"
        )


def _written(op: Op, inputs: Sequence[Any], outs: Sequence[Any], accumulate: bool) -> Any:
    """Makes the results in torch's operations, and copies them into `out`."""
    given = checks.given(op, outs)
    for _, name, target in given:
        if not TORCH.owns(target):
            raise TypeError(f"{op.title}: {name} must be a tensor, not {type(target).__name__}")
    # A kernel rounds only once, to the type of `out` and after any addition, and so must this.
    floats = [each.dtype for each in inputs if TORCH.owns(each) and each.is_floating_point()]
    dtypes = {DTYPES[TORCH.promote(inputs)], *floats}
    unrounded = tuple(
        place
        for place, _, target in given
        if {target.dtype} != dtypes or (accumulate and target.itemsize == 2)
    )
    op = op.unrounded(unrounded) if unrounded else op
    values = as_tuple(op.in_torch(inputs)(op, *inputs))
    for place, name, target in given:
        value = values[place]
        checks.check_out(
            f"{op.title}: {name}", TORCH, target, tuple(value.shape), TORCH.dtype(value)
        )
    write = Tensor.add_ if accumulate else Tensor.copy_
    return as_returned(
        [y if target is None else write(target, y) for target, y in zip(outs, values, strict=True)]
    )
