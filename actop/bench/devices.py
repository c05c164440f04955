"""Getting benchmark data onto a GPU, with whichever array library is installed."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from actop.arrays.cuda_libraries import CUPY
from actop.launch.cuda import compiler
from actop.launch.cuda.devices import gpu
from actop.ops.devices import entries


class GpuArrays(NamedTuple):
    library: str
    send: Callable[[Any], Any]
    fetch: Callable[[Any], Any]
    wait: Callable[[], object]


def gpu_problem() -> str | None:
    """What is missing for actop to use a GPU, if anything."""
    try:
        gpu(0)
    except RuntimeError as error:
        return str(error)
    return None


def entries_problem(devices: Any = "all") -> str | None:
    """What is missing for a layer with these `devices=`, if anything."""
    try:
        entries.find("matmul", devices, None)
    except RuntimeError as error:
        return str(error).removeprefix("matmul: ")
    return None


def gpu_arrays() -> GpuArrays:
    if importlib.util.find_spec("torch"):
        import torch

        from actop.interop.torch.tools import is_for_nvidia

        def send(array: Any) -> Any:
            dtype = getattr(torch, array.dtype.name)
            return torch.from_numpy(array.astype(np.float64)).to("cuda", dtype)

        if is_for_nvidia() and torch.cuda.is_available():
            wait = torch.cuda.synchronize
            return GpuArrays("torch", send, lambda tensor: tensor.double().cpu().numpy(), wait)
    if importlib.util.find_spec("cupy"):
        cupy = CUPY.namespace

        return GpuArrays("CuPy", cupy.asarray, cupy.asnumpy, cupy.cuda.Device().synchronize)
    numba_cuda = compiler.load_numba_cuda()
    return GpuArrays(
        "numba", numba_cuda.to_device, lambda array: array.copy_to_host(), numba_cuda.synchronize
    )
