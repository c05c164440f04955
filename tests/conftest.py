import os
import tempfile

# Before actop is imported. Workers and subprocesses inherit it, so each kernel compiles once.
if "ACTOP_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="actop-tests-")
    os.environ["ACTOP_CACHE_DIR"] = _cache.name
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import numpy as np
import pytest
import torch

import actop
from actop.launch.cpu.backend import cpu

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def bound_kernels(monkeypatch):
    """The kernels that the CPU is asked for from now on."""
    kernels, bind = [], cpu.bind
    monkeypatch.setattr(
        cpu, "bind", lambda kernel, *rest: kernels.append(kernel) or bind(kernel, *rest)
    )
    return kernels


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    yield
    actop.set_num_threads(2**20)
