"""Operations as nodes of autograd, and formulas under torch.func.

A backward and a tangent are operations too, and are routed like any other. That gives derivatives
of any order, in either mode, each in one fused pass.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from actop.arrays.op import Op, as_returned, as_tuple
from actop.interop.route import run
from actop.interop.torch import ops, private
from actop.interop.torch.call import call, name_of
from actop.interop.torch.library import TORCH, keeping, promote, with_tensors
from actop.interop.torch.tools import at_least_single
from actop.launch.native.short_path import short_path
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound


def _save(ctx: Any, op: Any, inputs: Sequence[Any], output: Any, has_tangents: bool) -> None:
    saves_output = type(op) is Bound and op.routine.saves_output
    # Along an axis, the gradient from the output is not also the tangent.
    ctx.from_output = saves_output and not (op.routine.along and has_tangents)
    ctx.op, ctx.numbers, saved = op, None, (output,) if ctx.from_output else inputs
    if op.keeps:
        ctx.mark_non_differentiable(*(kept := output[-op.keeps :]))
        saved = *saved, *kept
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
    op: Any, saved: tuple[Any, ...], dys: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    wanted = tuple([index for index, need in enumerate(needed) if need])
    dys = dys[: len(dys) - op.keeps]
    given = [dy for dy in dys if dy is not None]
    if not given:
        return [None] * len(needed)
    if len(given) < len(dys):
        used = tuple(place for place, dy in enumerate(dys) if dy is not None)
        op = Bound(op.routine.only(used), op.parameters)
    backward = op.backward(wanted)
    if not any(map(private.is_legacy_batch, given)):
        found = run(backward, (*given, *saved))
    elif isinstance(op, Bound) and not op.routine.along:
        found = tuple(_batched_gradient(op, saved, given, index) for index in wanted)
    else:
        found = _one_at_a_time(backward, (*given, *saved))
    gradients = iter(as_tuple(found))
    return [next(gradients) if need else None for need in needed]


def _batched_gradient(
    bound: Bound, saved: tuple[Any, ...], dys: Sequence[Any], index: int
) -> Tensor:
    """An element-wise gradient for `is_grads_batched`, whose batches only torch can read."""
    expanded = torch.broadcast_tensors(*map(at_least_single, with_tensors(bound, saved)[1]))
    tangent = bound.routine.with_types(dtype=None).tangent((index,))
    slopes = as_tuple(call(Bound(tangent, bound.parameters), (1.0, *expanded)))
    total = reduce(Tensor.add, (slope * dy for dy, slope in zip(dys, slopes, strict=True)))
    return total.sum_to_size(saved[index].shape).to(saved[index].dtype)


def _one_at_a_time(op: Op, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """Runs a backward or a tangent on each entry of such a batch, or once if there is none."""
    batches = [v for v in inputs if isinstance(v, Tensor) and private.is_legacy_batch(v)]
    if not batches:
        return as_tuple(call(op, tuple(inputs)))
    level, size = private.legacy_level(batches[0])
    columns = [private.legacy_entries(value, level, size) for value in inputs]
    results = zip(*(_one_at_a_time(op, row) for row in zip(*columns, strict=True)), strict=True)
    return tuple(private.legacy_batch(torch.stack(each), level) for each in results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        bound, saved, first = ctx.op, _saved(ctx), dys[0]
        if not ctx.from_output:
            return None, *_gradients(bound, saved, dys, ctx.needs_input_grad[1:])
        if first is None:
            return (None,) * len(ctx.needs_input_grad)
        from_output = Bound(bound.routine.from_output, bound.parameters)
        if private.is_legacy_batch(first) and bound.routine.along:
            return None, *_one_at_a_time(from_output, (first, *saved))
        if private.is_legacy_batch(first):
            y = at_least_single(*saved)
            return None, (first * call(from_output, (torch.ones_like(y), y))).to(first.dtype)
        return None, run(from_output, (first, *saved))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        routine = ctx.op.routine
        moving = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
        routine = routine.from_output if ctx.from_output else routine.tangent(moving)
        inputs = *(tangents[index] for index in moving), *_saved(ctx)
        return as_returned(_one_at_a_time(Bound(routine, ctx.op.parameters), inputs))


class _Eager(_Differentiable):
    """The older form of Function, which saves 20 microseconds of argument binding."""

    @staticmethod
    def forward(ctx: Any, op: Op, *inputs: Any) -> Any:
        if (y := short_path.call(op, inputs, None, False, None)) is None:
            y = ops.compute(op, inputs)
        _save(ctx, op, inputs, y, private.has_tangents())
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

        def beside_batch(place: int, x: Tensor) -> Tensor:
            shape = rules.input_shape(routine, place, whole)
            x = x[(slice(None), *[None] * (len(shape) + 1 - x.ndim))]
            return x.expand(-1, *shape) if place < routine.dys else x  # which may be a scalar

        aligned = tuple(beside_batch(place, x) for place, x in enumerate(batched))
        # A tensor without axes does not widen the others, and must not now that it has one.
        dtype = promote(bound.routine, batched, batch_axes=1)
        results = as_tuple(call(keeping(dtype, bound, aligned), aligned))
        pairs = zip(results, bound.routine.like, strict=True)
        shaped = [y if like is None else y.reshape(batched[like].shape) for y, like in pairs]
        return as_returned(shaped), as_returned([0] * len(shaped))


@cache
def node_of(title: str) -> Callable[..., Any]:
    """A function `(op, *inputs)` that records a call. torch names a node after its class."""
    return private.direct_apply(type(f"actop::{name_of(title)}", (_Eager,), {}))


transformable: Callable[..., Any] = _Transformable.apply
