import ctypes
import math
import time

import numba
import numpy as np
import pytest
import torch

import actop
from actop.bench.sweep import parallel
from actop.codegen.builder import I64, Code
from actop.launch import jit, job
from actop.launch.cpu import feedback, threads
from actop.launch.cpu.team import NUMBAS_POOL, OWN_POOL
from actop.launch.cpu.tuning import Overhead
from actop.launch.native.python import Fields
from actop.launch.system.linux import cgroup_quota
from tests.support import assert_same_bits, script


@pytest.mark.guest
def test_bits_do_not_depend_on_the_thread_count(rng, parallel_launches):
    x = rng.normal(size=(301, 1003)).astype(np.float32)
    for view in (x, x.ravel()[1:], x[:, 3:], x[:2, :50]):
        with parallel("never"):
            expected = actop.mish(view)
        with parallel("always"):
            assert not parallel_launches
            assert_same_bits(actop.mish(view), expected)
            assert parallel_launches  # and perhaps one more, by which actop meets a pool's threads
            parallel_launches.clear()


@pytest.mark.parametrize("pool", [OWN_POOL, NUMBAS_POOL])
@pytest.mark.guest
def test_a_pool_runs_any_function_once_for_each_task(pool, parallel_launches):
    """Not only an element-wise kernel: here, task i adds i to word i of an array."""

    def build(module, symbol):
        code = Code.define(module, symbol, I64, arguments=3)
        words, first, last = code.arguments
        with code.range(first, last) as task:
            address = code.word(words, 0)
            code.set_word(address, task, code.word(address, task) + task)
        code.give(0)

    counts = np.zeros(1001, np.int64)
    numba.get_num_threads()  # which starts its pool
    launch = threads.launcher(jit.function("count", build), 0.01, (2).__int__, pool)
    for turn in range(2000):
        if turn % 100 == 0:
            time.sleep(turn * 1e-6)  # so that offers meet workers on their way to sleep
        launch(job.to_bytes([counts.ctypes.data]), len(counts))
    assert np.array_equal(counts, 2000 * np.arange(1001))
    assert parallel_launches


def test_the_choice_of_threads():
    overhead = Overhead(fixed=4e-6, per_thread=0.5e-6)
    assert [overhead.best(work, 16)[0] for work in (1e-6, 18e-6, 1e-3)] == [2, 6, 16]
    assert overhead.best(18e-6, 16)[1] == pytest.approx(10e-6)
    assert overhead.break_even(2) == pytest.approx(10e-6, rel=0.02)


def test_measurements_are_remembered(tmp_path):
    program = """
        import numpy as np, actop
        from actop.launch.cpu import tuning
        trials = []
        tuning.seconds = lambda call: trials.append(call) or 1e-4 / len(trials)
        actop.tanh(np.ones(10**6))
        print(len(trials))
    """
    first, second = (int(script(program, ACTOP_CACHE_DIR=str(tmp_path)).stdout) for _ in range(2))
    assert first > 0
    assert second == 0


@pytest.mark.parametrize("launch", [1e-4, 4e-3])
def test_a_busy_moment_does_not_keep_calls_serial(launch, tmp_path):
    program = f"""
        from actop.launch.cpu import tuning
        times = [{launch}, {launch}, 1e-5]
        tuning.seconds = lambda call: times.pop()
        assert tuning.overhead(2).break_even(2) < 1e-5
        assert not times  # it measured, though the last process had too
    """
    for _ in range(2):
        script(program, ACTOP_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            3,
        ),
        (
            "3:cpuacct,cpu:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "200", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            2,
        ),
        ("3:cpuacct,cpu:/", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        (
            "3:cpuset:/",
            {"cpuset/cpu.cfs_quota_us": "50", "cpuset/cpu.cfs_period_us": "100"},
            math.inf,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quotas(membership, files, expected, tmp_path):
    for name, text in {"membership": f"5:memory:/x\n{membership}\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.proc
def test_a_quota_limits_the_threads():
    script("""
        import actop
        from actop.launch.system import linux
        linux.cgroup_quota = lambda: 1.5
        assert actop.get_num_threads() == 1
    """)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_thread_counts(count, error):
    before = actop.get_num_threads()
    with pytest.raises(error, match="threads must be"):
        actop.set_num_threads(count)
    assert actop.get_num_threads() == before


def native(step, arguments):
    """A step of the feedback as a function of a Contest's address and integers."""

    def build(module, symbol):
        code = Code.define(module, symbol, I64, arguments)
        address, *numbers = code.arguments
        result = step(code, Fields(code, feedback.Contest, address), *numbers)
        code.give(0 if result is None else code.choose(result, 1, 0))

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arguments))(jit.function(step.__name__, build))


def test_feedback_overrules_a_wrong_prediction():
    note = native(feedback.note_time, 2)
    contest = feedback.Contest()
    contest.predict(serial=6e-6, parallel=5e-6)
    for parallel_ns, share_parallel in ((11_000, 0), (4000, 1)):
        choices = []
        for _ in range(40_000):
            choices.append(contest.is_parallel)
            note(ctypes.addressof(contest), parallel_ns if contest.is_parallel else 6000)
        assert np.mean(choices) == pytest.approx(share_parallel, abs=0.1)


def test_one_stalled_block_is_soon_forgotten():
    note, contest, choices = native(feedback.note_time, 2), feedback.Contest(), []
    contest.predict(serial=350e-6, parallel=50e-6)
    for call in range(1000):
        choices.append(contest.is_parallel)
        parallel_ns = 8_000_000 if 300 <= call < 308 else 50_000
        note(ctypes.addressof(contest), parallel_ns if contest.is_parallel else 350_000)
    assert not choices[310]
    assert np.mean(choices[350:]) > 0.98


def test_numbas_pool_rests_after_a_loss_and_longer_if_losses_go_on():
    def is_resting(code, _, now):
        return feedback.is_resting(code, now)

    note, is_resting = native(feedback.note_gain, 3), native(is_resting, 2)
    contest, long_ago, loss = feedback.Contest(), -(10**15), 10**9 // 4
    contest.predict(serial=1e-4, parallel=6e-5)
    for rests in ((1, 2, 4, 8, 8), (1,)):
        note(ctypes.addressof(contest), long_ago, loss)  # threads have gained for a while
        for rest in rests:
            note(ctypes.addressof(contest), long_ago, -loss)
            found = [is_resting(0, long_ago + round(share * rest * loss)) for share in (0.9, 1.1)]
            assert found == [1, 0]


def test_a_stall_on_numbas_pool_sends_no_call_to_one_thread(parallel_launches):
    note, stalled = native(feedback.note_gain, 3), feedback.Contest()
    stalled.predict(serial=1e-5, parallel=6e-6)
    x = torch.randn(2**22)
    expected = actop.mish(x)
    note(ctypes.addressof(stalled), time.perf_counter_ns(), -(10**8))
    parallel_launches.clear()
    assert torch.equal(actop.mish(x), expected)
    assert parallel_launches or torch.get_num_threads() == 1
