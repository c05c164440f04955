"""The array libraries, each with the ways there from NumPy and back."""

import ml_dtypes
import numpy as np
import pytest
import torch

from actop.launch.cuda import compiler


def _tensors(device):
    def send(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.tensor(array.astype("f4"), device=device).bfloat16()
        return torch.tensor(array, device=device)

    def fetch(tensor):
        if tensor.dtype == torch.bfloat16:
            return fetch(tensor.float()).astype(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    return send, fetch


def _numba():
    cuda = compiler.load_numba_cuda()

    def send(array):
        copy = cuda.device_array(array.shape, array.dtype)
        if array.size:
            cuda.driver.host_to_device(copy, array.ravel().view("u1"), array.nbytes)
        return copy

    def fetch(array):
        copy = np.empty(array.shape, array.dtype)
        if array.size:
            cuda.driver.device_to_host(copy.reshape(-1).view("u1"), array, copy.nbytes)
        return copy

    return send, fetch


def _cupy():
    cupy = pytest.importorskip("cupy")
    return cupy.asarray, cupy.asnumpy


KINDS = {
    "numpy": lambda: (np.array, np.asarray),
    "cpu": lambda: _tensors("cpu"),
    "cuda": lambda: _tensors("cuda"),
    "cupy": _cupy,
    "numba": _numba,
}


def marked(names):
    """As parameters of a fixture."""
    on_gpu = "cuda", "cupy", "numba"
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in on_gpu)) for name in names]
