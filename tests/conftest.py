import os
import signal
import tempfile
from unittest import mock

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
from actop.kernels.cpu import Cpu
from actop.launch.cpu.driver import gate
from tests.needs import NEEDS, require

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    for name in filter(item.get_closest_marker, NEEDS):
        require(name)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def kernels(monkeypatch):
    """The kernels that the CPU is asked for from now on."""
    kernels, launcher = [], Cpu.launcher

    def noting(self, kernel, *rest):
        kernels.append(kernel)
        return launcher(self, kernel, *rest)

    monkeypatch.setattr(Cpu, "launcher", noting)
    return kernels


class _Launches:
    def __init__(self):
        self.clear()

    def __len__(self):
        return gate.launches - self._before

    def clear(self):
        self._before = gate.launches


@pytest.fixture
def parallel_launches():
    """Its length grows whenever a launch goes to a pool."""
    if actop.get_num_threads() < 2:
        pytest.skip("needs two cores")
    return _Launches()


@pytest.fixture
def interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    with mock.patch.dict(os.environ):  # where a Dask cluster leaves OMP_NUM_THREADS=1
        yield
    actop.set_num_threads(2**20)
