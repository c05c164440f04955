"""Any layer in operations that torch can follow: for autograd, transforms, compilers and exporters.

There are two forms. The *stock* one makes the very calls of a model without actop. In the *fused*
one, torch sees the sums, and then the whole epilogue as one formula.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from actop.arrays.checks import checked_results
from actop.arrays.library import COMPLEX, HALVES
from actop.arrays.op import as_returned, as_tuple
from actop.interop.route import has_proxy, run
from actop.interop.torch import private
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import (
    Setting,
    are_wide_integers,
    has_kernels,
    setting_of,
    without_autocast,
)
from actop.ops.formula.bound import Bound
from actop.ops.gradients import Gradients
from actop.ops.layer import Layer
from actop.ops.sums import Types


def way_of_layer(layer: Layer, inputs: Sequence[Any]) -> Callable[..., Any]:
    if has_proxy(inputs):  # which has no dtype
        return partial(_stock, None)
    setting, epilogue = setting_of(inputs), layer.epilogue
    with private.unseen():
        if setting is Setting.PLAIN:
            checked_results(layer, TORCH, list(map(TORCH.admit, layer.names, inputs)))
        types = layer.types(TORCH, inputs, TORCH.autocast(inputs[0]))
        if types.is_exact:
            _check_exact(layer, inputs, setting)
    if _is_stock(layer, types, setting, inputs[0]):
        dtype = types.cast or types.result
        is_widened = dtype == "float16" and epilogue.scale != 1  # or the sums could overflow first
        is_widened |= dtype in HALVES and types.sums == "float32" and any(map(_is_long, inputs))
        return partial(_stock, types._replace(sums="float32" if is_widened else dtype))
    torchs, has_alpha = layer.sums.in_torch(), epilogue.has_alpha

    def without_sizes(a: Any, b: Any, _: float) -> Any:
        return torchs.stock(cast(a, types), cast(b, types), None)

    is_eager = setting is Setting.PLAIN or has_alpha or layer.sums.is_packed
    sums = kept_wide(
        torchs.eager(inputs[0], inputs[1], types) if is_eager else without_sizes, types
    )
    routine = epilogue.rest.routine.with_types(dtype=types.result)
    is_done = epilogue.rest.is_nothing and types.sums == types.result

    def fused(op: Layer, a: Any, b: Any, *further: Any) -> Any:
        z = sums(a, b, op.parameters[-2] if has_alpha else 1.0)
        y = z if is_done else run(Bound(routine, op.parameters), (z, *_aligned(op, further)))
        return y if op.count == 1 else (y, z)

    return fused


def _is_long(value: Any) -> bool:
    """Whether a tensor has integers that a 16-bit float would round."""
    return isinstance(value, Tensor) and not value.is_floating_point() and value.itemsize > 1


def _is_stock(layer: Layer, types: Types, setting: Setting, a: Tensor) -> bool:
    epilogue = layer.epilogue
    if types.result in COMPLEX:  # which no formula takes
        return True
    if layer.count > 1 or epilogue.routine.types.in_double or layer.sums.is_packed:
        return False  # the stock form cannot give those
    if setting is Setting.PLAIN:
        return epilogue.is_bias_only and layer.sums.adds_bias_on_gpu and a.is_cuda
    # float16 overflows so early that compiled code must round it just where eager code does.
    is_half = (types.cast or types.result) == "float16"
    return epilogue.is_bias_only or not (is_half and setting is Setting.COMPILED)


def _check_exact(layer: Layer, inputs: Sequence[Any], setting: Setting) -> None:
    if are_wide_integers(inputs) and (setting is not Setting.PLAIN or private.is_transformed([])):
        raise TypeError(
            "a layer that is traced or transformed cannot check that its sums of 32- or 64-bit "
            "integers are exact: convert an operand to a float type"
        )
    if setting is Setting.PLAIN and (own := layer.exactness(TORCH, inputs)).needs_values(inputs):
        own.check(*[inputs[place] for place in own.places])


def cast(value: Any, types: Types) -> Any:
    """An operand in the dtype of the sums. Autocast converts floats itself, and keeps weights."""
    if not isinstance(value, Tensor) or value.dtype is DTYPES[types.sums]:
        return value
    is_left = types.cast == types.sums and value.is_floating_point() and private.is_autocasting()
    return value if is_left else value.to(DTYPES[types.sums])


def kept_wide(function: Callable[..., Any], types: Types) -> Callable[..., Any]:
    """Keeps autocast from narrowing a function's operands again, if they have been widened."""

    def wide(*arguments: Any) -> Any:
        with without_autocast(next(filter(TORCH.owns, arguments))):
            return function(*arguments)

    return function if types.cast in (None, types.sums) else wide


def _stock(types: Types | None, op: Layer, a: Any, b: Any, *further: Any) -> Any:
    epilogue, stock = op.epilogue, op.sums.in_torch().stock
    addends = dict(zip(epilogue.addends, further, strict=False))
    operands = a, b, addends.get("bias")
    z = kept_wide(stock, types)(*[cast(v, types) for v in operands]) if types else stock(*operands)
    if epilogue.scale != 1:
        z = z * epilogue.scale
    if "out" in addends:
        z = z + addends["out"] * epilogue.out_scale
    if "residual" in addends:
        z = z + addends["residual"]
    if epilogue.activation:
        z = epilogue.activation.again(z, *further[len(addends) :])
    is_wider = types and types.sums != (types.cast or types.result) and "out" not in addends
    return z.to(DTYPES[types.result]) if types and is_wider else z


def _aligned(layer: Layer, further: Sequence[Any]) -> Sequence[Any]:
    """The epilogue's inputs, with the bias shaped to broadcast against the result."""
    if layer.sums.bias_axis == -1 or not layer.has_bias:
        return further
    bias, *rest = further
    return bias.view(bias.shape[0], *[1] * (-1 - layer.sums.bias_axis)), *rest


def way_of_gradients(op: Gradients, inputs: Sequence[Any]) -> Callable[..., Any]:
    layer, own = op.layer, op.own_inputs(inputs)
    admitted = [
        value if TORCH.owns(value) and not has_kernels(value) else TORCH.admit(name, value)
        for name, value in zip(op.names, inputs, strict=True)
    ]
    results = checked_results(op, TORCH, admitted)
    shape, types = layer.results(TORCH, own)[0].shape, layer.types(TORCH, own, op.cast)
    places = (0, *[place - 1 for place in op.wanted if place > 1])
    routine = layer.epilogue.rest.routine.with_types(dtype=types.result).backward(places)
    torchs, has_alpha = layer.sums.in_torch(), layer.epilogue.has_alpha

    def gradients(op: Gradients, *inputs: Any) -> Any:
        (a, b, *further), alpha = op.own_inputs(inputs), op.parameters[-2] if has_alpha else 1.0
        unread = a.new_empty((), dtype=DTYPES[types.sums]).expand(shape)
        arrays = inputs[0], inputs[-1] if layer.count > 1 else unread, *_aligned(layer, further)
        dz, *found = as_tuple(run(Bound(routine, op.parameters), arrays))
        later = iter(found)
        with without_autocast(dz):  # `types` has the forward's
            each = [
                torchs.gradient(place, dz, a, b, types, alpha) if place < 2 else next(later)
                for place in op.wanted
            ]
        pairs = zip(each, results, strict=True)
        return as_returned([x.reshape(own.shape).to(DTYPES[own.dtype]) for x, own in pairs])

    return gradients
