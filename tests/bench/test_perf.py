"""Each benchmark runs, and its checks of the results pass. Its figures mean nothing here."""

import math
import re
from importlib.util import find_spec

import pytest

from perf.runner import catalogue
from perf.runner.checkout import Checkout
from perf.runner.records import Results
from tests.support import ROOT, python

# Published figures that have no counterpart in a quick run, which leaves their cases out.
FULL_SIZE_ONLY = {
    "encoder": "ONNX Runtime",
    "training": "CNN",
    "tuning": "sigmoid|tanh|softplus",
    "exported": "layer_norm",
    "compiled": "relu|gelu|mish|softmax",
    "gpu_products": "large",
    "gpu_conv": "padding",
    "conv_through_gpu": "padding",
}
_MEASURES_MEMORY = [pytest.mark.proc, pytest.mark.glibc]
MARKS = {
    "anywhere:cpu": [pytest.mark.fork],
    "attention_memory:cpu": _MEASURES_MEMORY,
    "conv_memory:cpu": _MEASURES_MEMORY,
    "kernel_sum:cpu": _MEASURES_MEMORY,
    "embedding:cpu": [pytest.mark.skipif(not find_spec("fbgemm_gpu"), reason="needs FBGEMM")],
}


@pytest.fixture(scope="module")
def checkout():
    """One process serves all the benchmarks, since its imports take longer than most of them."""
    pytest.importorskip("onnxruntime")
    with Checkout(ROOT) as checkout:
        yield checkout


def kinds(figures):
    """What the manual and comparisons rely on, with the sizes taken out of the names."""
    return {(re.sub(r"\d+", "#", name), f.better, f.derived) for name, f in figures.items()}


@pytest.mark.parametrize(
    "key",
    [
        *(pytest.param(key, marks=MARKS.get(key, ())) for key in catalogue.keys(devices=["cpu"])),
        *(pytest.param(key, marks=pytest.mark.gpu) for key in catalogue.keys(devices=["cuda"])),
    ],
)
def test_a_benchmark(checkout, key):
    entry = checkout.measure(key, quick=True)
    assert entry.error is None
    assert all(math.isfinite(figure.value) for figure in entry.figures.values())
    assert any(figure.actop is not None for figure in entry.figures.values())
    left_out = FULL_SIZE_ONLY.get(key.split(":")[0], "^$")
    for path in (ROOT / "perf/results").glob("*.json"):
        if published := Results.read(path).entries.get(key):
            absent = kinds(published.figures) - kinds(entry.figures)
            assert not [kind for kind in absent if not re.search(left_out, kind[0])], path.name


@pytest.mark.parametrize("key", ["large:cpu", "small_tensor:cpu"])
def test_without_peers_a_figure_keeps_actops_own_time(checkout, key):
    entry = checkout.measure(key, quick=True, peers=False)
    assert entry.error is None
    assert entry.figures
    for figure in entry.figures.values():
        assert (figure.value, figure.peer) == (None, None)
        assert figure.actop > 0


def test_the_accuracy_sweep():
    assert "tanh" in python("-m", "perf.accuracy", "tanh", "--step", 65521, "--samples", 100).stdout


def test_the_sweep_under_pytest_benchmark():
    assert "passed" in python("-m", "pytest", ROOT / "perf", "-q", "--benchmark-disable").stdout
