"""Sends NumPy's convolutions to a stand-in for a GPU."""

from actop.layers.convolution import direct


def install(monkeypatch, gpu):
    """From now on, NumPy's convolutions are planned for `gpu`, and the plans are not kept."""

    def steps(planner, *rest):
        planner.backend = gpu
        return direct.GpuSteps(planner, *rest)

    monkeypatch.setattr(direct, "CpuSteps", steps)
    monkeypatch.setattr(direct, "repeat", lambda *_: None)
    monkeypatch.setattr(direct, "remember", lambda table, key, value: value)
