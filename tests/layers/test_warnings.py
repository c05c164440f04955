"""Like a kernel, a step that NumPy takes neither warns nor obeys `np.errstate`.

Apple's Accelerate raises floating-point flags for ordinary values. Here the values earn them.
"""

import numpy as np
import pytest

import actop
from actop.arrays.execute import forget_plans
from actop.kernels.product import cpu_steps

pytestmark = pytest.mark.filterwarnings("error")

HUGE = np.full((64, 64), 1e30, np.float32)
LARGE = np.full((200, 200), 1.5e18, np.float32)  # only the whole sum overflows
CALLS = {
    "real": lambda: actop.matmul(HUGE, HUGE),
    "complex": lambda: actop.matmul(HUGE + 0j, HUGE + 0j, scale=2j),
    "narrowed": lambda: actop.matmul(HUGE.astype("c16"), HUGE, out=np.empty((64, 64), "c8")),
    "fft": lambda: actop.conv2d(HUGE[None, None], HUGE[None, None, :9, :9], method="fft"),
    "tiles": lambda: actop.matmul(LARGE, LARGE, devices=["cpu", "cpu"], device_memory=50_000),
}


@pytest.mark.parametrize("setting", ["warn", "raise"])
@pytest.mark.parametrize("name", CALLS)
def test_an_overflow_is_silent(name, setting, monkeypatch):
    monkeypatch.setattr(cpu_steps, "wins", lambda *_: False)
    forget_plans()
    with np.errstate(all=setting):
        for _ in range(2):  # planned, and then on the short path
            assert not np.isfinite(CALLS[name]()).any()
        assert set(np.geterr().values()) == {setting}
    forget_plans()
