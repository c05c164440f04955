"""The benchmarks run, and their checks of the results pass. Their figures mean nothing here."""

import pytest

from tests.support import ROOT, python

pytest.importorskip("onnxruntime")


def test_the_benchmarks():
    done = python("-m", "perf", "--quick", "--device", "cpu", timeout=1200)
    assert "== linear" in done.stdout


def test_the_accuracy_sweep():
    assert "tanh" in python("-m", "perf.accuracy", "tanh", "--step", 65521, "--samples", 100).stdout


def test_the_sweep_under_pytest_benchmark():
    assert "passed" in python("-m", "pytest", ROOT / "perf", "-q", "--benchmark-disable").stdout
