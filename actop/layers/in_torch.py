"""A layer as a stock model would spell it, for a tool or for tensors that actop has no kernels for.

torch.compile and fx trace this code, so it asks nothing of a size, and little of a dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.activations.catalogue import get
from actop.interop.torch import private
from actop.interop.torch.library import common_float
from actop.layers.convolution.options import Options
from actop.operator import Operator


def traceable(activation: Any) -> bool:
    """torch.compile cannot trace a formula, which only an operator has made a graph of."""
    own = activation.func if isinstance(activation, partial) and not activation.args else activation
    return activation is None or isinstance(activation, str) or isinstance(own, Operator)


def layer(
    sums: Callable[[Any, Any, Any], Any],
    activation: Any,
    names: tuple[str, ...],
    arrays: tuple[Any, ...],
    out: Any,
    scale: complex = 1.0,
    out_scale: complex = 0.0,
) -> Any:
    """`sums` takes the operands and any bias. `names` are those of the other arrays."""
    addends = dict(zip(names, arrays[2:], strict=True))
    operands = [*arrays[:2], addends.get("bias")]
    if needs_values(arrays):
        raise TypeError(
            "a layer that is traced or transformed cannot check that its sums of 32- or 64-bit "
            "integers are exact: convert an operand to a float type"
        )
    z = sums(*_promoted(operands, _are_integers([*operands, addends.get("residual")])))
    if scale != 1:
        z = z * scale
    if "out" in addends:
        z = z + out * out_scale
    if "residual" in addends:
        z = z + addends["residual"]
    if activation is not None:
        z = (get(activation) if isinstance(activation, str) else activation)(z)
    return z if out is None else out.copy_(z)


def needs_values(arrays: Sequence[Any]) -> bool:
    """Whether these are integers so wide that only their values tell if a sum of them is exact."""
    return _are_integers(arrays) and any(
        isinstance(each, Tensor) and each.dtype.itemsize > 2 for each in arrays[:2]
    )


def _are_integers(arrays: Sequence[Any]) -> bool:
    dtypes = [each.dtype for each in arrays if isinstance(each, Tensor)]
    return bool(dtypes) and not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)


def _promoted(operands: list[Any], is_exact: bool) -> list[Any]:
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if is_exact:
        dtype = torch.float64
    elif not tensors or private.is_autocasting():
        return operands
    elif any(tensor.dtype.is_complex for tensor in tensors):
        dtype = torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    else:
        dtype = common_float([each.dtype for each in tensors if each.dtype.is_floating_point])
    return [v.to(dtype) if isinstance(v, Tensor) and v.dtype != dtype else v for v in operands]


def product(title: str, a: Any, b: Any, bias: Any) -> Any:
    return F.linear(a, b, bias) if title == "linear" else torch.matmul(a, b)


def convolution(options: Options, x: Any, weight: Any, bias: Any) -> Any:
    stride, padding, dilation, groups, _ = options
    if padding == "same" and stride != (1, 1):  # which torch refuses
        pads = []
        for axis in (-1, -2):
            spare = dilation[axis] * (weight.shape[axis] - 1) - (x.shape[axis] - 1) % stride[axis]
            total = (spare + abs(spare)) // 2
            pads += [total // 2, total - total // 2]
        x, padding = F.pad(x, pads), (0, 0)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
