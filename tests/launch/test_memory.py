"""What a process keeps of each kernel that it has compiled, and of freed results."""

import pytest

from tests.support import script


@pytest.mark.proc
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


@pytest.mark.proc
@pytest.mark.glibc
def test_freed_results_serve_a_repeated_step_and_never_pile_up():
    done = script(
        """
        import mmap, pathlib, numpy as np, actop
        def megabytes():
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            return pages * mmap.PAGESIZE / 2**20
        x = np.ones(2**21, np.float32)
        def step(sizes):
            ys = [actop.leaky_relu(-x[:n], negative_slope=1.0 + i) for i, n in enumerate(sizes)]
            assert all((y == -1 - i).all() for i, y in enumerate(ys))
            return {y.ctypes.data for y in ys}
        sizes = [2**17, 2**18, 2**17, 2**19]
        step(sizes)
        addresses, others = step(sizes), [np.ones(n, np.float32) for n in sizes]
        assert step(sizes) == addresses
        before = megabytes()
        for count in (20, 20, 20, 80, 80):
            step([2**21] * count)
            print(megabytes() - before)
        step([2**20])
        print(megabytes() - before)
        """,
        MALLOC_MMAP_THRESHOLD_="65536",  # so that whatever is freed leaves the process
    )
    once, _, repeated, _, too_large, afterwards = map(float, done.stdout.split())
    assert once < 64 + 8
    assert repeated == pytest.approx(20 * 8, abs=8)
    assert too_large < 512 + 8
    assert afterwards < 8
