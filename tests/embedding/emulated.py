"""Sends NumPy's lookups to a stand-in for a GPU."""

from actop.arrays.numpy_library import NUMPY
from actop.kernels.embedding import gpu_bags
from actop.layers.embedding import gpu_rows
from tests.emulator import EmulatedGpu, HostMemory


def install(monkeypatch, gpu=None):
    """From now on, a lookup takes NumPy arrays to be on GPU 0, which is emulated by default."""
    monkeypatch.setattr(gpu_bags, "CHUNK_BLOCKS", 7)
    monkeypatch.setattr(gpu_rows, "gpu", int)
    monkeypatch.setattr(gpu_rows, "Memory", HostMemory)
    monkeypatch.setitem(vars(NUMPY), "location", lambda array: (array.ctypes.data, 0))
    monkeypatch.setitem(vars(NUMPY), "device", lambda array: 0)
    monkeypatch.setitem(vars(NUMPY), "backend", lambda arrays: gpu or EmulatedGpu())
