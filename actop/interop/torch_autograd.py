"""Tensors under autograd and torch.func.

A method's backward and its tangent are methods too, and go through `call` again. That gives
derivatives of any order, in either mode, each in one fused pass.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from actop.arrays import rules, torch_private
from actop.arrays.execute import leave_shortcut
from actop.arrays.method import Method
from actop.arrays.torch_kind import TORCH, keeping, promote
from actop.interop import torch_ops


class Bound:
    """A method and its parameters, as the one argument of a Function that is not a tensor."""

    __slots__ = ("method", "parameters")

    def __init__(self, method: Method, parameters: tuple[float, ...]) -> None:
        self.method, self.parameters = method, parameters


def call(
    method: Method,
    parameters: tuple[float, ...],
    inputs: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    requires_grad = is_wrapped = False
    for value in inputs:
        if not isinstance(value, Tensor):
            rules.check_inputs(method, TORCH, inputs)
            tensors, dtype = TORCH.admit(method, inputs)
            return call(keeping(dtype, method, tensors), parameters, tensors, out, accumulate)
        requires_grad = requires_grad or value.requires_grad
        is_wrapped = is_wrapped or torch_private.is_func_wrapper(value)
    if out is not None or accumulate is not False:
        outs = rules.outputs_of(method, out, accumulate)
        if any(entry is not None for entry in outs):
            rules.check_outs(method, TORCH, outs)
            _refuse_derivatives(method, (*inputs, *(o for o in outs if o is not None)))
            return torch_ops.compute_into(method, parameters, inputs, out, accumulate)
    if is_wrapped or torch_private.in_func_transform():
        return _apply_transformable(Bound(method, parameters), *inputs)
    if (requires_grad and torch.is_grad_enabled()) or torch_private.forward_ad_level() >= 0:
        record = partial(_record, method)
        leave_shortcut(method, record, inputs)
        return record(parameters, inputs)
    return torch_ops.compute(method, parameters, inputs)


def _record(
    method: Method, parameters: tuple[float, ...], inputs: tuple[Tensor, ...], *_: object
) -> Any:
    return _apply_eagerly(Bound(method, parameters), *inputs)


def _refuse_derivatives(method: Method, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if (
            (tensor.requires_grad and torch.is_grad_enabled())
            or torch_private.is_func_wrapper(tensor)
            or forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise ValueError(
                f"{method.title}: out cannot be used with a tensor that requires grad or is being "
                "transformed; leave out out, or detach the tensor"
            )


def _remember(ctx: Any, bound: Bound, inputs: Sequence[Tensor], output: Any) -> None:
    ctx.bound, saved = bound, (output,) if bound.method.saves_output else inputs
    ctx.save_for_backward(*saved)
    if torch_private.forward_ad_level() >= 0:
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)  # a zero tangent times an infinite slope would be NaN


def _gradients(
    method: Method,
    parameters: tuple[float, ...],
    saved: tuple[Tensor, ...],
    dys: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    wanted = tuple([index for index, need in enumerate(needed) if need])
    backward = method.backward(wanted)
    found = torch_ops.repeat(backward, parameters, (*dys, *saved))
    if found is None:
        given = [0.0 if dy is None else dy for dy in dys]
        if any(isinstance(dy, Tensor) and torch_private.is_legacy_batch(dy) for dy in given):
            found = tuple(_batched_gradient(method, parameters, saved, given, i) for i in wanted)
        else:
            found = call(backward, parameters, (*given, *saved))
    gradients = iter(found if isinstance(found, tuple) else (found,))
    return [next(gradients) if need else None for need in needed]


def _batched_gradient(
    method: Method,
    parameters: tuple[float, ...],
    saved: tuple[Tensor, ...],
    dys: Sequence[Any],
    index: int,
) -> Tensor:
    """For `is_grads_batched=True`, whose batches only torch's own operators can read."""
    expanded = torch.broadcast_tensors(*map(_at_least_single, saved))
    slopes = call(method.with_types(dtype=None).tangent((index,)), parameters, (1.0, *expanded))
    terms = zip(dys, slopes if isinstance(slopes, tuple) else (slopes,), strict=True)
    total = reduce(Tensor.add, (slope * dy for dy, slope in terms))
    return total.sum_to_size(saved[index].shape).to(saved[index].dtype)


def _at_least_single(tensor: Tensor) -> Tensor:
    """So that a slope is not rounded to a half before it meets dy."""
    return tensor.float() if tensor.itemsize == 2 else tensor


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        method, parameters, saved = ctx.bound.method, ctx.bound.parameters, ctx.saved_tensors
        first = dys[0]
        if first is None and len(dys) == 1:
            return (None,) * len(ctx.needs_input_grad)
        if not method.saves_output:
            return None, *_gradients(method, parameters, saved, dys, ctx.needs_input_grad[1:])
        if (dx := torch_ops.repeat(method.from_output, parameters, (first, *saved))) is not None:
            return None, dx
        if first is not None and torch_private.is_legacy_batch(first):
            y = _at_least_single(*saved)
            slope = call(method.from_output, parameters, (torch.ones_like(y), y))
            return None, (first * slope).to(first.dtype)
        return None, call(method.from_output, parameters, (first, *saved))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        method, parameters, saved = ctx.bound.method, ctx.bound.parameters, ctx.saved_tensors
        if method.saves_output:
            return call(method.from_output, parameters, (*tangents, *saved))
        moving = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
        return call(method.tangent(moving), parameters, (*(tangents[i] for i in moving), *saved))


class _Eager(_Differentiable):
    """The older form of Function, which saves 20 microseconds of argument binding."""

    @staticmethod
    def forward(ctx: Any, bound: Bound, *inputs: Tensor) -> Any:
        y = torch_ops.compute(bound.method, bound.parameters, inputs)
        _remember(ctx, bound, inputs, y)
        return y


_apply_eagerly = torch_private.direct_apply(_Eager)


class _Transformable(_Differentiable):
    @staticmethod
    def forward(bound: Bound, *inputs: Tensor) -> Any:
        return torch_ops.compute(bound.method, bound.parameters, inputs)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, arguments[0], arguments[1:], output)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], bound: Bound, *inputs: Tensor
    ) -> tuple[Any, Any]:
        """Every input gets the batch as its first axis, so that no gradient is summed over it."""
        method, size = bound.method, info.batch_size
        batched = [
            x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(inputs, axes[1:], strict=True)
        ]
        rank = max(x.ndim for x in batched)
        aligned = tuple(x[(slice(None), *[None] * (rank - x.ndim))] for x in batched)
        # A tensor without axes does not widen the others, and must not now that it has one.
        dtype = promote(method, batched, batch_axes=1)
        results = call(keeping(dtype, method, aligned), bound.parameters, aligned)
        shaped = tuple(
            y if like is None else y.reshape(batched[like].shape)
            for y, like in zip(
                results if len(method.like) > 1 else (results,), method.like, strict=True
            )
        )
        return (shaped, (0,) * len(shaped)) if len(shaped) > 1 else (shaped[0], 0)


_apply_transformable: Callable[..., Any] = _Transformable.apply


def _setup_traced(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.key, tensors, ctx.parameters = inputs
    ctx.save_for_backward(*tensors)


def _backward_traced(ctx: Any, dys: list[Tensor]) -> tuple[Any, ...]:
    """For a graph that holds `actop::run` itself, as an exported one does."""
    method, saved = torch_ops.method_of(ctx.key), ctx.saved_tensors
    gradients = _gradients(method, tuple(ctx.parameters), saved, dys, ctx.needs_input_grad[1])
    return None, gradients, None if ctx.parameters else []


torch_ops.run.register_autograd(_backward_traced, setup_context=_setup_traced)
