"""Layers on tensors. torch makes the product, so autograd and its transforms see both halves."""

import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from actop.arrays.library import Array, unsupported
from actop.arrays.numpy_library import as_number
from actop.codegen.storage import ITEMSIZE
from actop.interop.torch import autograd, private  # noqa: F401  (it opens the short path)
from actop.interop.torch.library import TORCH
from actop.interop.torch.private import in_profile as in_profile
from actop.interop.torch.tools import wants_torchs_own as wants_torchs_own
from actop.launch.layout import Layout
from actop.layers.algebra import Algebra

_DTYPES = {name: getattr(torch, name) for name in ITEMSIZE if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Tensors(Algebra):
    library, module, plain_types = TORCH, torch, private.PLAIN_TYPES
    describe = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")
    records = staticmethod(torch.is_grad_enabled)
    has_mode = staticmethod(private.is_autocasting)
    is_watched = staticmethod(private.has_observer)

    def admit(self, name: str, value: Any) -> Array:
        if not isinstance(value, Tensor):
            if isinstance(value, numbers.Real | np.bool_):
                return float(as_number(name, value))
            raise TypeError(
                f"{name} must be a tensor like the other inputs, not {type(value).__name__}"
            )
        if value.dtype not in _NAMES:
            raise unsupported(name, value.dtype)
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not sparse, nested or mkldnn")
        return value

    def dtype(self, array: Array) -> str:
        return _NAMES[array.dtype]

    def promote(self, values: Sequence[Array]) -> str:
        """A tensor without axes never widens the rest. Under autocast, a layer is a product."""
        dtypes = [value.dtype for value in values if isinstance(value, Tensor) and value.ndim]
        dtype = dtypes[0] if len(set(dtypes)) == 1 else reduce(torch.promote_types, dtypes)
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.get_default_dtype()
        if dtype is not torch.float64 and not dtype.is_complex:
            dtype = private.autocast_dtype(values[0]) or dtype
        return _NAMES[dtype]

    def device(self, array: Array) -> int:
        return array.get_device()

    def extremes(self, array: Array) -> tuple[Any, Any]:
        if array.is_meta:  # which has no values
            return 0, 0
        # torch cannot compare unsigned integers of more than a byte.
        is_comparable = array.dtype.is_signed or array.itemsize == 1
        return super().extremes(array if is_comparable else array.double())

    def multiplied_in(self, dtype: str, like: Array) -> str:
        return dtype if private.autocast_dtype(like) else super().multiplied_in(dtype, like)

    def convert(self, array: Array, dtype: str) -> Array:
        return array if array.dtype is _DTYPES[dtype] else array.to(_DTYPES[dtype])

    def multiply(self, a: Array, b: Array, out: Array | None = None, scale: Any = 1.0) -> Array:
        if scale == 1:
            return torch.matmul(a, b).contiguous() if out is None else torch.matmul(a, b, out=out)
        if b.ndim == 2:
            z = torch.addmm(a.new_empty(()), a.flatten(0, -2), b, beta=0, alpha=scale)
            z = z.view(*a.shape[:-1], b.shape[1])
        else:
            batch = a.shape[:-2]
            if batch != b.shape[:-2]:
                batch = torch.broadcast_shapes(batch, b.shape[:-2])
                a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
            z = torch.baddbmm(
                a.new_empty(()), a.flatten(0, -3), b.flatten(0, -3), beta=0, alpha=scale
            )
            z = z.view(*batch, *z.shape[1:])
        return z if out is None else out.copy_(z)

    def adds_bias(self, like: Array) -> bool:
        return like.is_cuda

    def with_bias(self, x: Array, weight: Array, bias: Array) -> Array:
        return F.linear(x, weight, bias).contiguous()

    def repeater(self, title: str, a: Array, b: Array) -> Callable[[Array, Array, Any], Any]:
        if title == "linear":
            return lambda x, weight, _: F.linear(x, weight).contiguous()
        return lambda a, b, scale: self.multiply(a, b, None, scale)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return like.new_empty(shape, dtype=_DTYPES[dtype])

    def layout(self, array: Array) -> Layout:
        strides = tuple([stride * array.itemsize for stride in array.stride()])
        return Layout(self.dtype(array), tuple(array.shape), strides)

    def check_writable(self, name: str, out: Array, inputs: Sequence[Array]) -> None:
        self.admit(name, out)
        if wants_gradient((out, *inputs)):
            raise ValueError(
                f"{name} cannot be used with a tensor that requires grad; "
                "leave out out, or detach the tensor"
            )
        if not out.is_complex():
            TORCH.stage(name, out)

    def is_free(self, out: Array, inputs: Sequence[Array]) -> bool:
        if not out.is_contiguous() or self.is_recorded((out, *inputs)):
            return False
        own = out.untyped_storage()
        start, end = own.data_ptr(), own.data_ptr() + own.nbytes()
        others = [each.untyped_storage() for each in inputs if isinstance(each, Tensor)]
        return not any(start < s.data_ptr() + s.nbytes() and s.data_ptr() < end for s in others)

    def is_plain(self, values: Sequence[Array]) -> bool:
        if self.is_recorded(values) or self.has_mode():
            return False
        tensors = [value for value in values if isinstance(value, Tensor)]
        return all(type(t) in self.plain_types and TORCH.admit("a tensor", t) is t for t in tensors)

    def is_recorded(self, values: Sequence[Array]) -> bool:
        tensors = [value for value in values if isinstance(value, Tensor)]
        return wants_gradient(tensors) or private.is_watched(tensors)


def wants_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


TENSORS = _Tensors()
