import pytest

from actop.arrays import execute
from actop.arrays.numpy_library import NUMPY
from tests.emulator import EmulatedGpu
from tests.kinds import KINDS, marked
from tests.layers.conftest import Kind


@pytest.fixture
def emulated(monkeypatch):
    """From now on NumPy's arrays take the GPU's way, and the plans are not kept."""
    gpu = EmulatedGpu()
    monkeypatch.setattr(NUMPY, "backend", lambda arrays: gpu)
    monkeypatch.setattr(execute, "remember", lambda *_: None)
    execute.forget_plans()
    return Kind("emulated", *KINDS["numpy"]())


@pytest.fixture(params=marked(["numpy", "cuda", "cupy", "numba"]))
def kind(request):
    return Kind(request.param, *KINDS[request.param]())


@pytest.fixture(params=marked(["numpy", "emulated", "cuda", "cupy"]))
def backend(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    return Kind(request.param, *KINDS[request.param]())
