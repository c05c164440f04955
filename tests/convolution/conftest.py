import numpy as np
import pytest

from tests.convolution import emulated
from tests.emulator import EmulatedGpu
from tests.kinds import KINDS, marked
from tests.layers.conftest import Kind, devices, kind, simulated  # noqa: F401


@pytest.fixture(params=marked(["numpy", "cupy", "emulated"]))
def backend(request, monkeypatch):
    """One library for each kernel. A copy keeps the order of its memory."""
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")

        def send(array):
            order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
            return cupy.asarray(array.transpose(order).copy()).transpose(
                *np.argsort(order).tolist()
            )

        return Kind("cupy", send, KINDS["cupy"]()[1])
    if request.param == "emulated":
        emulated.install(monkeypatch, EmulatedGpu())
    return Kind(request.param, np.asarray, np.asarray)
