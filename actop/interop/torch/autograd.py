"""Tensors under autograd and torch.func.

A routine's backward and its tangent are routines too, and go through `call` again. That gives
derivatives of any order, in either mode, each in one fused pass.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from actop.arrays import rules
from actop.arrays.routine import Bound, as_returned, as_tuple
from actop.functor.signature import SYMBOLIC_FLOATS
from actop.interop.torch import compiled, nested, ops, portable, private, tools
from actop.interop.torch.library import (
    TORCH,
    check_dtypes,
    keeping,
    open_short_path,
    promote,
    with_tensors,
)
from actop.interop.torch.tools import Setting
from actop.launch.native.short_path import short_path


def call(bound: Bound, inputs: tuple[Any, ...], out: Any = None, accumulate: bool = False) -> Any:
    routine, setting = bound.routine, tools.setting_of(inputs)
    rules.check_inputs(routine, TORCH, inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    outs = rules.outputs_of(routine, out, accumulate)
    given = [entry for entry in outs if entry is not None]
    if given and any(map(_has_derivative, (*tensors, *filter(TORCH.owns, given)))):
        raise ValueError(
            f"{routine.title}: out cannot be used with a tensor that requires grad or is being "
            "transformed; leave out out, or detach the tensor"
        )
    if setting is Setting.RECORDED:
        return ops.written(bound, inputs, outs, accumulate, portable.call)
    if setting is Setting.FOREIGN or any(map(tools.is_unusual, tensors)):
        return ops.written(bound, inputs, outs, accumulate, _foreign)
    if setting is Setting.COMPILED:
        is_fused = compiled.is_fused(bound, inputs)
        bound = _spelled(bound, inputs) if is_fused else bound.with_types(is_spelled=False)
    if given:
        return ops.compute(bound, inputs, out, accumulate)
    return _differentiably(bound, inputs, tensors)


def _spelled(bound: Bound, inputs: Sequence[Any]) -> Bound:
    check_dtypes(bound.routine, inputs)
    return bound.with_types(is_spelled=True)


def _foreign(bound: Bound, inputs: tuple[Any, ...]) -> Any:
    """On tensors that actop's kernels cannot read."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(t.is_nested for t in tensors) and (y := nested.call(call, bound, inputs)) is not None:
        return y
    if any(map(tools.is_unusual, tensors)):
        with suppress(RuntimeError):  # torch does not take it either
            if portable.has_name(bound, inputs):
                return portable.by_name(bound, inputs)
        list(map(TORCH.admit, bound.routine.names, inputs))  # which says why not
    if portable.has_name(bound, inputs):
        return portable.by_name(bound, inputs)
    return _differentiably(_spelled(bound, inputs), inputs, tensors)


def _differentiably(bound: Bound, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    if private.is_transformed(tensors):
        bound, inputs = with_tensors(bound, inputs)
        return _apply_transformable(bound, *inputs)
    if private.has_tangents() or (
        torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    ):
        return _nodes[bound.routine.title](bound, *inputs)
    return ops.compute(bound, inputs)


def repeat_or_call(bound: Bound, inputs: tuple[Any, ...]) -> Any:
    results = short_path.call(bound, inputs, None, False, None)
    return call(bound, inputs) if results is None else results


def _has_derivative(tensor: Tensor) -> bool:
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or private.is_func_wrapper(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _save(ctx: Any, bound: Bound, inputs: Sequence[Any], output: Any, has_tangents: bool) -> None:
    routine = bound.routine
    # Along an axis, the gradient from the output is not also the tangent.
    ctx.from_output = routine.saves_output and not (routine.along and has_tangents)
    ctx.bound, ctx.numbers, saved = bound, None, (output,) if ctx.from_output else inputs
    if len(saved) > 1 and not all(map(TORCH.owns, saved)):
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in saved]
        saved = [value if isinstance(value, Tensor) else None for value in saved]
    ctx.save_for_backward(*saved)
    if has_tangents:
        ctx.save_for_forward(*saved)
    if has_tangents or type(output) is tuple:
        ctx.set_materialize_grads(False)  # a zero times an infinite slope would be NaN


def _saved(ctx: Any) -> tuple[Any, ...]:
    if ctx.numbers is None:
        return ctx.saved_tensors
    return tuple(n if t is None else t for n, t in zip(ctx.numbers, ctx.saved_tensors, strict=True))


def _gradients(
    bound: Bound, saved: tuple[Any, ...], dys: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    wanted = tuple([index for index, need in enumerate(needed) if need])
    given = [dy for dy in dys if dy is not None]
    if not given:
        return [None] * len(needed)
    if len(given) < len(dys):
        used = tuple(place for place, dy in enumerate(dys) if dy is not None)
        bound = Bound(bound.routine.only(used), bound.parameters)
    backward = Bound(bound.routine.backward(wanted), bound.parameters)
    if not any(map(private.is_legacy_batch, given)):
        found = repeat_or_call(backward, (*given, *saved))
    elif bound.routine.along:
        found = _one_at_a_time(backward, (*given, *saved))
    else:
        found = tuple(_batched_gradient(bound, saved, given, index) for index in wanted)
    gradients = iter(as_tuple(found))
    return [next(gradients) if need else None for need in needed]


def _batched_gradient(
    bound: Bound, saved: tuple[Any, ...], dys: Sequence[Any], index: int
) -> Tensor:
    """For `is_grads_batched=True`, whose batches only torch's own operators can read."""
    expanded = torch.broadcast_tensors(*map(_at_least_single, with_tensors(bound, saved)[1]))
    tangent = bound.routine.with_types(dtype=None).tangent((index,))
    slopes = as_tuple(call(Bound(tangent, bound.parameters), (1.0, *expanded)))
    total = reduce(Tensor.add, (slope * dy for dy, slope in zip(dys, slopes, strict=True)))
    return total.sum_to_size(saved[index].shape).to(saved[index].dtype)


def _one_at_a_time(backward: Bound, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """The same along an axis, where a gradient is no product with a slope."""
    batches = [v for v in inputs if isinstance(v, Tensor) and private.is_legacy_batch(v)]
    if not batches:
        return as_tuple(call(backward, tuple(inputs)))
    level, size = private.legacy_level(batches[0])
    columns = [private.legacy_entries(value, level, size) for value in inputs]
    results = zip(
        *(_one_at_a_time(backward, row) for row in zip(*columns, strict=True)), strict=True
    )
    return tuple(private.legacy_batch(torch.stack(each), level) for each in results)


def _at_least_single(tensor: Tensor) -> Tensor:
    """So that a slope is not rounded to a half before it meets dy."""
    return tensor.float() if tensor.itemsize == 2 else tensor


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        bound, saved, first = ctx.bound, _saved(ctx), dys[0]
        if not ctx.from_output:
            return None, *_gradients(bound, saved, dys, ctx.needs_input_grad[1:])
        if first is None:
            return (None,) * len(ctx.needs_input_grad)
        from_output = Bound(bound.routine.from_output, bound.parameters)
        if private.is_legacy_batch(first) and bound.routine.along:
            return None, *_one_at_a_time(from_output, (first, *saved))
        if private.is_legacy_batch(first):
            y = _at_least_single(*saved)
            return None, (first * call(from_output, (torch.ones_like(y), y))).to(first.dtype)
        return None, repeat_or_call(from_output, (first, *saved))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        routine = ctx.bound.routine
        moving = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
        routine = routine.from_output if ctx.from_output else routine.tangent(moving)
        inputs = *(tangents[index] for index in moving), *_saved(ctx)
        return call(Bound(routine, ctx.bound.parameters), inputs)


class _Eager(_Differentiable):
    """The older form of Function, which saves 20 microseconds of argument binding."""

    @staticmethod
    def forward(ctx: Any, bound: Bound, *inputs: Any) -> Any:
        y = short_path.call(bound, inputs, None, False, None)
        if y is None:
            rules.check_inputs(bound.routine, TORCH, inputs)
            y = ops.compute(bound, inputs)
        _save(ctx, bound, inputs, y, private.has_tangents())
        return y


class _Transformable(_Differentiable):
    @staticmethod
    def forward(bound: Bound, *inputs: Tensor) -> Any:
        return ops.compute(bound, inputs)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        # Within a compiled `hessian`, nothing says that there are tangents.
        _save(ctx, arguments[0], arguments[1:], output, has_tangents=True)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], bound: Bound, *inputs: Tensor
    ) -> tuple[Any, Any]:
        """Every input gets the batch as its first axis, so that no gradient is summed over it."""
        batched = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(inputs, axes[1:], strict=True)
        ]
        routine = bound.routine
        whole = rules.domain(routine, [tuple(x.shape[1:]) for x in batched])
        if (axis := rules.axis_of(routine, len(whole))) is not None:
            bound = bound.with_types(axis=axis + 1)

        def beside_batch(place: int, x: Tensor) -> Tensor:
            shape = rules.shape_of(routine, rules.extents(routine)[0][place], whole)
            x = x[(slice(None), *[None] * (len(shape) + 1 - x.ndim))]
            return x.expand(-1, *shape) if place < routine.dys else x  # which may be a scalar

        aligned = tuple(beside_batch(place, x) for place, x in enumerate(batched))
        # A tensor without axes does not widen the others, and must not now that it has one.
        dtype = promote(bound.routine, batched, batch_axes=1)
        results = as_tuple(call(keeping(dtype, bound, aligned), aligned))
        pairs = zip(results, bound.routine.like, strict=True)
        shaped = [y if like is None else y.reshape(batched[like].shape) for y, like in pairs]
        return as_returned(shaped), as_returned([0] * len(shaped))


class _Nodes(dict[str, Callable[..., Any]]):
    """`_Eager.apply` by a routine's title. torch names a node, in profiles too, after its class."""

    def __missing__(self, title: str) -> Callable[..., Any]:
        kind = type(f"actop::{ops.name_of(title)}", (_Eager,), {})
        return self.setdefault(title, private.direct_apply(kind))


_nodes = _Nodes()
_apply_transformable: Callable[..., Any] = _Transformable.apply


def _record(bound: Bound, inputs: tuple[Any, ...]) -> Any:
    """The short path comes straight here with tensors that want a gradient, a layer's too."""
    is_whole = isinstance(bound, Bound) and len(inputs) == len(bound.routine.names)
    return _nodes[bound.routine.title](bound, *inputs) if is_whole else None


SYMBOLIC_FLOATS.add(torch.SymFloat)
open_short_path(_record)
