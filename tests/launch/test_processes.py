"""actop as a guest: threads, forks and shutdown, alone and beside numba's threading layers."""

import ctypes.util
import os
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np
X = np.linspace(-4, 4, 2**21, dtype=np.float32)

def check(operator=None):
    import actop
    assert abs((operator or actop.tanh)(X) - np.tanh(X)).max() < 1e-6

def in_fork(function):
    pid = os.fork()
    if not pid:
        signal.alarm(100)  # in case it hangs
        try:
            function()
        except BaseException:
            import traceback; traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def goes_parallel():
    '''Whether another thread does a fair part of the work of some calls.'''
    import actop
    period = max(0.02, 12 * actop.launch.system.system.cpu_clock_tick)
    for _ in range(15):
        time.sleep(0.03)
        own, everyone = time.thread_time(), time.process_time()
        while time.thread_time() < own + period:  # on a busy machine, a worker waits for a core
            until = time.perf_counter() + period / 3  # under Wine, asking for CPU time takes a core
            while time.perf_counter() < until:
                actop.gelu(X)
        # In this order, a stall between two readings is never taken for another thread's work.
        everyone, own = time.process_time() - everyone, time.thread_time() - own
        if everyone - own > 0.25 * own:
            return True
    return False
"""


@pytest.fixture
def run(tmp_path):
    usual = {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    usual["PYTHONWARNINGS"] = "ignore::DeprecationWarning"  # Python 3.12 warns of any such fork

    def run(*texts, **environment):
        (tmp_path / "host.py").write_text(PRELUDE + "".join(map(textwrap.dedent, texts)))
        return python(tmp_path / "host.py", timeout=120, **usual | environment)

    return run


def _choosing(layer):
    """The environment in which numba has this threading layer."""
    libraries = Path(sys.prefix, "lib")
    if layer == "tbb" and not (
        list(libraries.glob("libtbb.so.12")) or ctypes.util.find_library("tbb")
    ):
        pytest.skip("tbb is not installed")
    if layer == "omp" and not any(map(ctypes.util.find_library, ("gomp", "vcomp140"))):
        pytest.skip("neither GNU's OpenMP nor Microsoft's is installed")
    search = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(libraries)]))
    return {"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": search}


@pytest.fixture(params=["omp", "workqueue", "tbb"])
def on_layer(request, run):
    """Runs a program that has started numba's threads."""
    return partial(run, "import numba; numba.get_num_threads()\n", **_choosing(request.param))


def test_many_threads_make_their_first_calls_at_once(on_layer):
    done = on_layer("""
        import actop
        from concurrent.futures import ThreadPoolExecutor
        shared, barrier = actop.activation(lambda x: np.tanh(x)), threading.Barrier(8)
        def work(index):
            barrier.wait()
            for _ in range(10):
                check(shared if index % 2 else None)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
            assert goes_parallel() and pool.submit(goes_parallel).result()
    """)
    assert not done.stderr


@pytest.mark.guest
def test_an_idle_process_uses_no_processor(run):
    run("""
        import actop
        assert goes_parallel()
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
    """)


def test_calls_go_on_if_no_thread_can_start(run):
    done = run("""
        import actop
        from actop.launch.cpu import workers
        workers._start_thread = lambda *_: workers._NO_THREAD
        for _ in range(3):
            check()
    """)
    assert done.stderr.count("actop uses 1 of 2 cores") == 1


def test_the_gil_is_released():
    python(
        "-c",
        PRELUDE
        + textwrap.dedent("""
        import actop
        sys.setswitchinterval(100)
        actop.set_num_threads(1)
        actop.gelu(X, out=X)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        go.set()
        for _ in range(200):
            actop.gelu(X, out=X)
        assert ran
    """),
    )


@pytest.mark.fork
def test_fork_spawn_and_exit_after_threads_were_used(on_layer):
    done = on_layer("""
        import atexit, actop
        def child():
            check(); check(actop.activation(lambda x: np.tanh(x) + 0))
            assert goes_parallel()
        if __name__ == "__main__":
            assert goes_parallel()
            in_fork(child)
            in_fork(lambda: in_fork(child))
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start(); process.join()
            assert process.exitcode == 0 and goes_parallel()
            atexit.register(lambda: print("at exit", check()))
    """)
    assert (done.stdout, done.stderr) == ("at exit None\n", "")


def test_a_first_call_at_exit(run):
    done = run("""
        import atexit, actop
        atexit.register(lambda: print("at exit", check()))
    """)
    assert done.stdout == "at exit None\n"


@pytest.mark.guest
def test_exit_while_a_daemon_thread_is_in_a_kernel(run):
    run("""
        import actop
        check()
        def forever():
            while True:
                actop.tanh(X)
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
    """)


@pytest.mark.fork
def test_fork_during_another_threads_compile(run):
    run("""
        import actop
        def compile_many():
            for offset in range(3):
                actop.activation(lambda x: np.sin(x) + offset + os.getpid())(X[:9])
        thread = threading.Thread(target=compile_many)
        thread.start()
        while thread.is_alive():
            in_fork(check)
    """)


@pytest.mark.fork
def test_beside_torch(run):
    run("""
        import torch
        torch.set_num_threads(2)
        torch.ones(2**22).exp()
        def child():
            check()
            assert goes_parallel()
            torch.set_num_threads(1)  # as a DataLoader's worker does
            time.sleep(0.1)
            assert not goes_parallel() and sys.modules["actop"].get_num_threads() == 1
        in_fork(child)  # which is the first to import actop
        import actop, numba
        torch.set_num_threads(3)
        assert goes_parallel()
        in_fork(child)
        in_fork(lambda: actop.tanh(torch.from_numpy(X)))
        assert (torch.get_num_threads(), numba.get_num_threads()) == (3, 2)
    """)


@pytest.mark.parametrize("layer", ["omp", "workqueue", "tbb"])
def test_the_hosts_settings_are_left_alone(run, layer):
    run(
        """
        import actop, numba
        assert goes_parallel()
        assert multiprocessing.get_start_method(allow_none=True) is None
        assert numba.get_num_threads() == 3  # though actop may use only 2
        with np.errstate(all="raise"):
            actop.gelu(X * 1e30)
            assert np.float32(2.0**-126) / np.float32(4) > 0
        @numba.njit(parallel=True)
        def quarter(x):
            for i in numba.prange(x.size):
                x[i] /= 4
            return x
        assert quarter(np.full(64, 2.0**-1022)).view(np.int64).all()  # the workers flush nothing
        numba.set_num_threads(1)
        time.sleep(0.5)  # for its workers to stop spinning
        assert not goes_parallel() and numba.get_num_threads() == 1
        """,
        NUMBA_NUM_THREADS="3",
        **_choosing(layer),
    )


@pytest.mark.guest
def test_limits_set_while_running(run):
    run("""
        import actop, threadpoolctl
        def is_serial():
            return actop.get_num_threads() == 1 and not goes_parallel()
        with threadpoolctl.threadpool_limits(1):
            assert is_serial()
        assert goes_parallel()
        time.sleep(0.5)  # for the workers to stop spinning
        with threadpoolctl.threadpool_limits(1, user_api="openmp"):
            assert is_serial()
        actop.set_num_threads(1)
        assert is_serial()
        actop.set_num_threads(2)
        assert actop.get_num_threads() == 2
        if sys.platform == "linux":
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        elif sys.platform == "win32":
            import win32process
            win32process.SetProcessAffinityMask(win32process.GetCurrentProcess(), 1)
        if sys.platform != "darwin":
            assert not goes_parallel() and is_serial()
    """)


def test_a_worker_threads_limit_is_its_own(run):
    run("""
        import actop, threadpoolctl
        from concurrent.futures import ThreadPoolExecutor
        def state():
            return actop.get_num_threads(), goes_parallel()
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            limit = threadpoolctl.threadpool_limits
            blocks = [pool.submit(limit, 1).result() for pool in (first, second)]
            assert first.submit(state).result() == (1, False)
            assert state() == (2, True)
            for pool, block in zip((first, second), blocks):  # not the reverse order
                pool.submit(block.restore_original_limits).result()
            with threadpoolctl.threadpool_limits(1):  # the main thread's limit holds for all
                block = first.submit(threadpoolctl.threadpool_limits, 2).result()
                assert first.submit(actop.get_num_threads).result() == 1
                first.submit(block.restore_original_limits).result()
            assert [pool.submit(state).result() for pool in (first, second)] == [(2, True)] * 2
        assert state() == (2, True)
    """)


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_limits_from_the_environment(run, variable):
    run(
        "import actop; assert actop.get_num_threads() == 1 and not goes_parallel()",
        **{variable: "1"},
    )


@pytest.mark.proc
def test_the_affinity_is_each_threads_own_and_may_widen(run):
    run("""
        del os.environ["NUMBA_NUM_THREADS"]
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        import actop
        from concurrent.futures import ThreadPoolExecutor
        assert actop.get_num_threads() == 1
        os.sched_setaffinity(0, cores)
        with ThreadPoolExecutor(1) as pinned:
            pinned.submit(os.sched_setaffinity, 0, [min(cores)]).result()
            check()  # so that this thread is the one to read the limits
            before = (gate := actop.launch.cpu.driver.gate).launches
            pinned.submit(check).result()
            assert gate.launches == before
            assert pinned.submit(actop.get_num_threads).result() == 1 and goes_parallel()
    """)


@pytest.mark.proc
def test_where_openmp_binds_its_threads(run):
    run(
        """
        del os.environ["NUMBA_NUM_THREADS"]
        cores = os.sched_getaffinity(0)
        import torch, actop
        assert len(os.sched_getaffinity(0)) == 1
        assert actop.get_num_threads() == 2 and goes_parallel()
        assert cores in map(os.sched_getaffinity, map(int, os.listdir("/proc/self/task")))
        assert len(os.sched_getaffinity(0)) == 1
        """,
        OMP_PROC_BIND="true",
        OMP_PLACES="threads",
    )


def test_beside_a_mock_of_torch(run):
    run("""
        import actop, unittest.mock
        actop.gelu(X)
        sys.modules["torch"] = sys.modules["torch._C"] = unittest.mock.MagicMock()
        assert goes_parallel()
    """)


def test_a_spawned_data_loaders_worker_keeps_to_one_thread(run):
    run("""
        import actop, torch
        def threads(_):
            return actop.get_num_threads()
        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": threads}
            assert list(torch.utils.data.DataLoader([0], **options)) == [1]
    """)


PRANGE = """
    import numba
    @numba.njit(parallel=True)
    def total(x):
        result = 0.0
        for i in numba.prange(x.size):
            result += np.exp(x[i])
        return result
"""


@pytest.mark.fork
def test_a_child_may_use_the_pools_that_only_actop_has_used(run):
    run(
        PRANGE,
        """
        import actop, torch
        T = torch.from_numpy(X)
        assert goes_parallel()
        for _ in range(2):
            actop.tanh(T)
            in_fork(lambda: (T.exp(), total(X)))
        """,
        **_choosing("omp"),
    )


@pytest.mark.fork
@pytest.mark.parametrize(
    ("pool", "start"),
    [("NUMBAS_POOL", PRANGE), ("TORCHS_POOL", "import torch; total = lambda x: torch.tensor(x)")],
    ids=["numba", "torch"],
)
def test_launches_use_a_pool_while_its_threads_are_the_busy_ones(run, pool, start):
    """Only OpenMP's threads are sure to go on spinning."""
    run(
        start,
        f"""
        import actop
        from actop.launch.cpu import driver, team
        A = np.ones((400, 400), np.float32)

        def moves_to(pool, beside):
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline:
                beside()
                actop.tanh(X[:300_000])
                if driver.gate.chosen_pool == pool:
                    check()
                    return True
            return False

        for _ in range(2):
            assert moves_to(team.{pool}, lambda: total(X))
            in_fork(check)
            assert moves_to(team.OWN_POOL, lambda: A @ A)
        """,
        OPENBLAS_NUM_THREADS="2",
        **_choosing("omp"),
    )
