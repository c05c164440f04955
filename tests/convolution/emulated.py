"""Sends NumPy's convolutions to a stand-in for a GPU."""

from actop.arrays import execute
from actop.ops.convolution import sums


def install(monkeypatch, gpu):
    """From now on, NumPy's convolutions are planned for `gpu`, and the plans are not kept."""

    def steps(planner, *rest):
        planner.backend = gpu
        return sums.GpuSteps(planner, *rest)

    monkeypatch.setattr(sums, "CpuSteps", steps)
    monkeypatch.setattr(execute, "remember", lambda *_: None)
    execute.forget_plans()
