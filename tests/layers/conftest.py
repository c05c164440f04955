import sys
from importlib import import_module
from typing import Any, NamedTuple

import pytest

from actop.ops.devices import entries
from tests.kinds import KINDS, marked
from tests.layers import simulated_cupy
from tests.needs import HAS_GPU


class Kind(NamedTuple):
    name: str
    send: Any
    fetch: Any


@pytest.fixture(params=marked(KINDS))
def kind(request):
    return Kind(request.param, *KINDS[request.param]())


@pytest.fixture
def simulated(monkeypatch):
    if HAS_GPU:
        pytest.skip("there is a real one")
    monkeypatch.setitem(sys.modules, "cupy", simulated_cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", simulated_cupy.cuda)
    monkeypatch.setattr(entries, "gpu", int)
    staging = import_module("actop.ops.devices.staging")
    monkeypatch.setattr(staging, "CHUNK", 4096)
    yield
    assert not simulated_cupy.allocations
    staging.idle.clear()


def _entries(request):
    if request.param != ["cpu"] * len(request.param) and not HAS_GPU:
        request.getfixturevalue("simulated")
    return request.param


def _on_both(*lists):
    """Marked for a GPU if there is one, so that `-m gpu` runs them."""
    marks = [pytest.mark.gpu] * HAS_GPU
    return [pytest.param(each, marks=marks, id=str(each)) for each in lists]


@pytest.fixture(params=_on_both(["cpu", "cpu"], [0], [0, "cpu", 0]))
def devices(request):
    return _entries(request)


@pytest.fixture(params=_on_both([0, 0]))
def gpus(request):
    return _entries(request)
