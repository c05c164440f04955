"""A call in the operators that an ONNX export keeps the meaning of."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actop.arrays.op import as_returned
from actop.functor.expression import Value, input_at, number, parameter_at, substitute
from actop.functor.functor import Variant
from actop.functor.precision import SINGLE, for_dtype
from actop.interop.spelling import needed
from actop.interop.torch import names, private
from actop.interop.torch.library import DTYPES, promote
from actop.interop.torch.onnx_forms import in_onnx
from actop.interop.torch.spelling import Speller, grid_routine, is_named, spell
from actop.ops.formula.bound import Bound

# The built-ins that stay ONNX's own operators.
_EXACT = ("relu", "relu6", "tanh", "softmax")
# These do too, since spelling them out takes ONNX Runtime up to 20 times as long. But its kernels
# are right only to an absolute error, so not where a formula could magnify that, nor in float64.
ROUGH = (
    *("sigmoid", "silu", "gelu", "gelu_new", "quick_gelu", "mish", "elu", "selu", "leaky_relu"),
    *("hardsigmoid", "hardswish", "glu", "geglu", "swiglu", "log_softmax"),
)
_LINEAR = ("add", "subtract", "multiply", "negative")
_BITS = 8
# onnxscript drops `x + c` and `x - c` if |c| <= 1e-8, and `x * c` and `x / c` if |c - 1| <= 1e-5.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
_NEAR = 1e-4


def has_name(variant: Variant | None, *, may_be_rough: bool) -> bool:
    """Whether torch's own operator for this built-in is exported well."""
    allowed = _EXACT + ROUGH if may_be_rough else _EXACT
    return bool(variant and names.has_name(variant) and variant.functor.name in allowed)


def call(bound: Bound, inputs: Sequence[Any]) -> Any:
    variant = bound.routine.variant
    quantized = _quantized(bound, inputs) if variant and variant.functor.grid else None
    return as_returned(_spell(bound, inputs)) if quantized is None else quantized


def _spell(bound: Bound, inputs: Sequence[Any]) -> list[Tensor]:
    routine, dtype = bound.routine, promote(bound.routine, inputs)
    numbers = {
        leaf(place): number(float(value))
        for leaf, values in ((input_at, inputs), (parameter_at, bound.parameters))
        for place, value in enumerate(values)
        if not isinstance(value, Tensor)
    }
    outputs = substitute(for_dtype(routine.program.outputs, dtype, on_tensors=True), numbers)
    precision, around = routine.precision(dtype), (v for y in outputs for v in needed(y, is_named))
    is_linear = all(not v.args or v.op in _LINEAR or is_named(v) for v in around)

    def is_whole(value: Value) -> bool:
        may_be_rough = is_linear and precision is SINGLE
        return is_named(value) and has_name(value.payload, may_be_rough=may_be_rough)

    try:
        outputs = in_onnx(outputs, precision, is_whole)
    except NotImplementedError:
        raise NotImplementedError(
            f"{routine.title} cannot be exported to ONNX, which cannot express one of its functions"
        ) from None
    results = spell(bound, inputs, outputs, by_name=True, speller=_Speller)
    has_axes = any(getattr(value, "ndim", 0) for value in inputs)
    return results if has_axes else [y.reshape(()) for y in results]


class _Speller(Speller):
    """Gives an axis to each operand that onnxscript might drop, since it drops only scalars.

    That includes any tensor without axes, which may be a constant by the time that it looks.
    """

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return torch.tensor([value], dtype=self.dtype, device=self.like.device)

    def call(self, value: Value, args: list[Any]) -> Tensor:
        return super().call(value, [self._operand(value.op, each) for each in args])

    def _operand(self, op: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.unsqueeze(0) if op in _NEUTRAL and not value.ndim else value
        is_near = op in _NEUTRAL and abs(value - _NEUTRAL[op]) < _NEAR
        # The exporter may take a Python number through float32.
        is_rounded = self.dtype is torch.float64 and value != SINGLE.round(value)
        return self.tensor(value) if is_near or is_rounded else value


def _quantized(bound: Bound, inputs: Sequence[Any]) -> Tensor | None:
    """A fake quantizer as QuantizeLinear and DequantizeLinear, or None if those cannot hold it.

    They work on bytes, so fewer bits take a clip as well.
    """
    assert bound.routine.variant
    (x, *ranges), dtype = inputs, promote(bound.routine, inputs)
    if dtype == "float64" or not isinstance(x, Tensor) or private.is_jit_tracing():
        return None
    ranges = [
        v if isinstance(v, Tensor) else x.new_full((), v, dtype=torch.float32) for v in ranges
    ]
    grid_of, first, last = grid_routine(bound.routine.variant)
    if last - first >= 2**_BITS:
        return None
    step, zero = _spell(grid_of, [each.detach().float() for each in ranges])
    axes = [x.ndim - step.ndim + axis for axis, extent in enumerate(step.shape) if extent != 1]
    if len(axes) > 1 or step.ndim > x.ndim or (axes and x.shape[axes[0]] != step.numel()):
        return None
    shape, kind = step.numel() if axes else (), torch.int8 if first < 0 else torch.uint8
    grid = step.reshape(shape), zero.reshape(shape).to(kind)
    node = partial(torch.onnx.ops.symbolic, shape=x.shape)
    options: dict[str, Any] = {"axis": axes[0]} if axes else {}
    levels = node("QuantizeLinear", (x.float(), *grid), options, dtype=kind)
    # Where a DequantizeLinear feeds a product, ONNX Runtime rounds the bias to the product of the
    # operands' steps, which few bits make coarse. A clip after it keeps the two apart.
    clips_last = not axes and last - first < 2 ** (_BITS - 1)
    if last - first < 2**_BITS - 1 and not clips_last:
        levels = node(
            "Clip", (levels, *(levels.new_full((), end) for end in (first, last))), dtype=kind
        )
    y = node("DequantizeLinear", (levels, *grid), options, dtype=torch.float32)
    if clips_last:
        ends = (((end - zero) * step).reshape(()) for end in (first, last))
        y = node("Clip", (y, *ends), dtype=torch.float32)
    return y.to(DTYPES[dtype])
