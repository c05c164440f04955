"""The arrays of a call with `devices=`, as NumPy's views of them."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.library import Array, is_number
from actop.arrays.numpy_library import NUMPY
from actop.arrays.overlap import coincide, overlaps
from actop.layers import integers
from actop.layers.libraries import has_instance, load


class Views:
    def __init__(self, title: str, inputs: Sequence[Any]) -> None:
        self._title, self._tensors = title, []
        if any(CUPY.owns(v) or NUMBA.owns(v) or getattr(v, "is_cuda", False) for v in inputs):
            raise ValueError(f"{title}: devices is for host arrays, and one is already on a GPU")
        if has_instance(inputs, "torch", "Tensor"):
            self._tensors = [load("tensors").TENSORS.admit("each input", v) for v in inputs]
            if load("tensors").TENSORS.is_recorded(inputs):
                raise ValueError(
                    f"{title}: devices is forward only, and a tensor requires grad or is being "
                    "transformed; detach it, or use torch.no_grad()"
                )

    def dtype(self) -> str | None:
        """Tensors promote in torch's way, unless they all hold integers."""
        if not self._tensors or integers.are_all(algebra := load("tensors").TENSORS, self._tensors):
            return None
        return str(algebra.promote(self._tensors))

    def of(self, value: Any) -> Any:
        if not has_instance([value], "torch", "Tensor"):
            return value
        torch = sys.modules["torch"]
        if value.dtype is not torch.bfloat16:
            return value.numpy(force=True)
        bfloat16 = importlib.import_module("ml_dtypes").bfloat16
        return value.resolve_neg().view(torch.int16).numpy().view(bfloat16)

    def of_out(self, out: Any) -> Any:
        if out is None or not self._tensors:
            return out
        if not has_instance([out], "torch", "Tensor") or not out.is_cpu:
            raise TypeError(f"{self._title}: out must be a tensor on the CPU, like the inputs")
        if out.is_conj() or out.is_neg():
            raise ValueError(f"{self._title}: with devices, out must not be a conjugated view")
        load("tensors").TENSORS.check_writable(f"{self._title}: out", out, ())
        return self.of(out)

    def note_writing(self, out: Any) -> None:
        if self._tensors and out is not None:
            sys.modules["torch"].autograd.graph.increment_version(out)

    def returned(self, y: Array) -> Any:
        if not self._tensors:
            return y if y.ndim else y[()]
        torch = sys.modules["torch"]
        if y.dtype.name != "bfloat16":
            return torch.from_numpy(y)
        return torch.from_numpy(y.view(np.int16)).view(torch.bfloat16)


def apart(value: Any, out: Array, *, may_be_it: bool = False) -> Any:
    """A copy, if writing a tile of `out` could change what a later tile reads."""
    if is_number(value) or not np.may_share_memory(value, out):
        return value
    read, written = NUMPY.view(value), NUMPY.view(out)
    is_it = may_be_it and coincide(read, written, out.ndim)
    return value.copy() if overlaps(read, written) and not is_it else value
