"""What a process keeps for each kernel that it has compiled."""

import sys

import pytest

from tests.support import script


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kernel_keeps_little_memory(tmp_path):
    done = script(
        """
        import gc, mmap, pathlib, numpy as np, actop
        def resident_after(factors):
            for factor in factors:
                actop.activation(lambda x: np.tanh(x * factor) + x)(np.ones(100, np.float32))
            gc.collect()
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        before, after = resident_after(range(2, 12)), resident_after(range(12, 52))
        print((after - before) // 40)
        """,
        ACTOP_CACHE_DIR=str(tmp_path),
    )
    assert int(done.stdout) < 150_000
