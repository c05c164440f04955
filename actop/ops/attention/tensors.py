"""Chooses attention's way on tensors.

Autograd records actop's own kernels. Where a tool is watching, the call is torch's own operator if
it has no score. Otherwise it is an operator of actop's, or the plain form.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from actop.arrays.checks import checked_results
from actop.arrays.op import as_returned
from actop.interop.route import has_proxy
from actop.interop.torch import fx, ops, private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import TORCH
from actop.interop.torch.tools import Setting, is_unusual, setting_of
from actop.ops.attention import forms
from actop.ops.attention.heads import Heads
from actop.ops.attention.op import Attention, AttentionGradients
from actop.ops.attention.vendors import vendors_way


def way_of_attention(op: Attention, inputs: Sequence[Any]) -> Callable[..., Any]:
    if has_proxy(inputs):
        return lambda op, *inputs: fx.opaque(op.again, inputs, {}, inputs)
    setting, tensors = setting_of(inputs), list(filter(TORCH.owns, inputs))
    with private.unseen():
        if any(each.is_nested or is_unusual(each) for each in tensors):
            TORCH.check_dtypes(op.names, list(map(TORCH.admit, op.names, inputs)))  # says why not
        if setting is Setting.PLAIN:
            checked_results(op, TORCH, list(map(TORCH.admit, op.names, inputs)))
        heads = Heads.of(op.title, op.names, forms.shapes_of(inputs))
        dtype, cast = op.dtype(TORCH, inputs), TORCH.autocast(inputs[0])
    is_followed = private.is_transformed(tensors) or private.has_tangents()
    is_eager = setting is Setting.PLAIN and not private.is_watched(tensors)
    if is_eager and not op.keeps and (vendors := vendors_way(op, inputs)):
        return vendors
    is_stock = op.score.is_identity and not op.options.in_double
    if is_followed or (setting in (Setting.RECORDED, Setting.FOREIGN) and not is_stock):
        return partial(_with_nothing_kept, partial(forms.plain, heads, dtype))
    if is_stock and (setting is Setting.FOREIGN or not (is_eager or op.keeps)):
        return partial(_with_nothing_kept, partial(forms.stock, heads, dtype))
    if not (TORCH.wants_gradient(inputs) or is_eager):
        return ops.as_operator
    node, options = node_of(op.title), op.options._replace(for_vjp=True, cast=cast)
    keeping = op.changed(**options._asdict())

    def recorded(op: Attention, *inputs: Any) -> Any:
        own = keeping if op.values is keeping.values else keeping.with_parameters(op.values)
        y, kept = node(own, *inputs)
        return (y, kept) if op.keeps else y

    return recorded


def _with_nothing_kept(way: Callable[..., Tensor], op: Attention, *inputs: Any) -> Any:
    """Gradients that follow the plain form need nothing of their forward."""
    y = way(op, *inputs)
    return (y, y.new_empty(0)) if op.keeps else y


def way_of_gradients(op: AttentionGradients, inputs: Sequence[Any]) -> Callable[..., Any]:
    tensors = list(filter(TORCH.owns, inputs))
    is_followed = private.is_transformed(tensors) or private.has_tangents()
    has_kernels = setting_of(inputs) in (Setting.PLAIN, Setting.COMPILED)
    if has_kernels and not (is_followed or TORCH.wants_gradient(inputs)):
        return ops.as_operator
    with private.unseen():
        op.results(TORCH, inputs)
    return lambda op, dy, *rest: as_returned(
        forms.plain_gradients(op.forward, op.wanted, dy, rest[:-1])
    )
