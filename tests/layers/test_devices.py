"""Host arrays cut into tiles. Where there is no GPU, its entries run on a simulated one."""

import os
import signal
import sys
import threading
import time
import tracemalloc
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch

import actop
from actop.ops.devices import entries, scheduler
from actop.ops.devices.work import Tile
from tests.layers import simulated_cupy
from tests.layers.reference import FLOATS, SHAPES, assert_product, draw, silu, wide
from tests.needs import HAS_GPU
from tests.support import script

SMALL = 40_000  # bytes; cuts the results and the sums below


@pytest.mark.parametrize("memory", [None, 4096])
def test_every_shape(devices, rng, memory):
    for shapes in SHAPES:
        a, b = draw(rng, np.float32, *shapes)
        y = actop.matmul(a, b, activation="silu", devices=devices, device_memory=memory)
        assert type(y) is type(a @ b)
        assert_product(np.asarray(y), a, b, silu)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_epilogue_meets_each_finished_sum_once(devices, rng, dtype):
    x, w, bias, residual, up = draw(rng, dtype, (2, 45, 300), (70, 300), (70,), (45, 70), (2, 1, 1))
    gate = partial(actop.glu, up=up)
    y = actop.linear(
        x, w, bias, residual=residual, activation=gate, devices=devices, device_memory=SMALL
    )
    assert y.dtype == dtype
    added = wide(bias) + wide(residual)
    assert_product(y, x, w.T, lambda z: wide(up) / (1 + np.exp(-z - added)), roundings=1)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.complex128])
def test_out_is_read_only_for_its_scale(devices, rng, dtype):
    a, b, old = draw(rng, dtype, (90, 200), (200, 50), (90, 50))
    scale = 0.5 if dtype is np.float32 else 0.5j
    matmul = partial(actop.matmul, a, b, scale=scale, devices=devices, device_memory=SMALL)
    assert_product(matmul(out=np.full_like(old, np.nan)), a, b, lambda z: scale * z)
    assert_product(matmul(out=old.copy(), out_scale=-1), a, b, lambda z: scale * z - old)


def test_out_may_overlap_any_input(devices, rng):
    x, w, residual = arrays = draw(rng, np.float32, *[(80, 80)] * 3)
    for place in range(3):
        for turn in (np.asarray, np.transpose, np.flipud):
            own = [array.copy() for array in arrays]
            out = turn(own[place])
            actop.linear(*own[:2], residual=own[2], out=out, devices=devices, device_memory=SMALL)
            assert_product(out, x, w.T, lambda z: z + residual)


def test_random_geometries(devices, rng):
    forms = [
        np.asarray,
        np.asfortranarray,
        lambda m: m.astype(">f8"),
        lambda m: m[::-1].copy()[::-1],
    ]
    for _ in range(12):
        m, k, n = rng.choice([1, 3, 17, 60, 130], 3)
        batches = [tuple(rng.choice([1, extent]) for extent in (2, 3)) for _ in range(2)]
        a, b = draw(rng, float, (*batches[0], m, k), (*batches[1][rng.integers(3) :], k, n))
        own = [rng.choice(forms)(each) for each in (a, b, np.zeros_like(a @ b))]
        memory = int(rng.choice([3 * SMALL, 10**6]))
        actop.matmul(*own[:2], out=own[2], devices=devices, device_memory=memory)
        assert_product(own[2].astype(float), a, b)


def test_memory_maps_are_never_copied_whole(devices, rng, tmp_path):
    values = draw(rng, np.float32, (100, 6000), (100, 6000), (100, 100))
    for place, (value, dtype) in enumerate(zip(values, ("<f4", ">f4", "<f4"), strict=True)):
        np.save(tmp_path / f"{place}.npy", value.astype(dtype))
    modes = enumerate(["r", "r", "r+"])
    x, w, out = (np.load(tmp_path / f"{place}.npy", mmap_mode=mode) for place, mode in modes)
    linear = partial(actop.linear, activation="silu", devices=devices, device_memory=400_000)
    linear(x, w, out=out, devices=["cpu"])  # compiles
    linear(x, w, out=out)
    tracemalloc.start()
    assert linear(x, w, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * (len(devices) + 1) < x.nbytes
    assert_product(np.asarray(out), values[0], values[1].T, silu)


def test_gpus_take_turns_with_the_cores(gpus, rng):
    a, b = draw(rng, np.complex64, (300, 200), (200, 300))
    assert_product(actop.matmul(a, b, devices=gpus, device_memory=10 * SMALL), a, b)
    a, b = a.real.astype(">f4"), b.real.T.copy().T
    assert_product(actop.matmul(a, b, devices=gpus, device_memory=10 * SMALL), a, b)


def test_a_gpu_holds_no_more_than_it_may(gpus, monkeypatch):
    runtime, sizes = import_module("actop.ops.devices.gpu").runtime, []
    malloc, a = runtime.malloc, np.ones((200, 200))
    monkeypatch.setattr(runtime, "malloc", lambda size: sizes.append(size) or malloc(size))
    assert (actop.matmul(a, a, devices=gpus, device_memory=3 * SMALL) == 200).all()
    assert len(sizes) == 2
    assert max(sizes) <= 3 * SMALL


def test_what_fits_is_uploaded_once(gpus, monkeypatch):
    staging, sent = import_module("actop.ops.devices.staging").Staging, []
    upload, a = staging.upload, np.ones((1000, 700), "f4")
    monkeypatch.setattr(staging, "upload", lambda *xs: sent.append(xs[1].nbytes) or upload(*xs))
    assert (actop.linear(a, a, devices=gpus[:1]) == 700).all()
    assert len(sent) > 4
    assert sum(sent) == 2 * a.nbytes


def test_tensors(devices):
    x, w = torch.randn(50, 60), torch.nn.Parameter(torch.randn(40, 60))
    with pytest.raises(ValueError, match="forward only"):
        actop.linear(x, w, devices=devices)
    with torch.no_grad():
        for own in (x, x.long()):
            torch.testing.assert_close(actop.linear(own, w, devices=devices), own.float() @ w.T)
        halves, out = [x.bfloat16(), w.bfloat16()], torch.empty(50, 40)
        assert actop.linear(*halves, devices=devices).dtype == torch.bfloat16
        assert actop.linear(*halves, out=out, devices=devices) is out
    assert out._version == 1
    torch.testing.assert_close(out, halves[0].float() @ halves[1].float().T)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"devices": []}, ValueError, "list of GPU numbers"),
        ({"devices": "cpu"}, ValueError, "list of GPU numbers"),
        ({"devices": ["gpu"]}, ValueError, "list of GPU numbers"),
        ({"devices": [-1]}, ValueError, "list of GPU numbers"),
        ({"devices": 0}, TypeError, "list of GPU numbers"),
        ({"devices": ["cpu", 99]}, RuntimeError, "no GPU 99"),
        ({"devices": ["cpu"], "device_memory": 100}, ValueError, r"device_memory of \d+ bytes"),
        ({"devices": ["cpu"], "device_memory": -1}, ValueError, "whole number"),
        ({"devices": ["cpu"], "device_memory": "1GB"}, TypeError, "whole number"),
        ({"devices": ["cpu"], "residual": np.ones(3)}, ValueError, "does not broadcast"),
    ],
)
def test_nothing_is_written_by_a_bad_call(options, error, text):
    a, out = np.ones((20, 20)), np.zeros((20, 20))
    with pytest.raises(error, match=text):
        actop.linear(a, a, out=out, **options)
    assert not out.any()


@pytest.mark.gpu
def test_arrays_on_a_gpu_are_refused():
    a = torch.ones(3, 3, device="cuda")
    for own in (a, pytest.importorskip("cupy").asarray(a)):
        with pytest.raises(ValueError, match="already on a GPU"):
            actop.matmul(own, own, devices="all")
    assert (actop.matmul(a.cpu(), a.cpu(), devices="all") == 3).all()


def test_a_missing_extra_is_named():
    done = script("""
        import sys, numpy as np, actop
        from actop.ops.devices import entries
        sys.modules["cupy"], entries.gpu = None, int
        try:
            actop.matmul(np.ones((2, 2)), np.ones((2, 2)), devices=[0])
        except RuntimeError as error:
            print(error)
    """)
    assert "[cupy13]" in done.stdout


def _in_use():
    """Threads, and bytes of the GPU."""
    slots = [thread for thread in threading.enumerate() if thread.name == "actop-entry"]
    if not HAS_GPU:
        return slots, len(simulated_cupy.allocations)
    return slots, sum(_in_use.sizes.values())


@pytest.fixture
def counted(monkeypatch):
    """Other processes share a real GPU, so its free memory would say nothing."""
    if HAS_GPU:
        runtime, sizes = import_module("actop.ops.devices.gpu").runtime, {}
        malloc, free, _in_use.sizes = runtime.malloc, runtime.free, sizes

        def noting(size):
            sizes[address := malloc(size)] = size
            return address

        monkeypatch.setattr(runtime, "malloc", noting)
        monkeypatch.setattr(runtime, "free", lambda at: sizes.pop(at) and free(at))


def _fail():
    raise OSError("the device broke")


def _interrupt():
    if sys.platform == "win32":  # where `os.kill` would end the process
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.2)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("fault", "error"), [(_fail, OSError), (_interrupt, KeyboardInterrupt)])
def test_a_fault_stops_everything(devices, counted, monkeypatch, fault, error):
    a, calls = np.ones((400, 400), "f4"), []
    slots = [
        entries.CpuSlot,
        *([import_module("actop.ops.devices.gpu").GpuSlot] if 0 in devices else []),
    ]

    def faulty(add, *args, **keywords):
        calls.append(token := object())
        if calls[4:5] == [token]:
            fault()
        time.sleep(0.002)
        add(*args, **keywords)

    with monkeypatch.context() as patch:
        for slot in slots:
            patch.setattr(slot, "add", lambda *a, add=slot.add, **k: faulty(add, *a, **k))
        with pytest.raises(error):
            actop.matmul(a, a, devices=devices, device_memory=SMALL)
    assert len(calls) < 500  # of thousands
    assert _in_use() == ([], 0)
    assert (actop.matmul(a, a, devices=devices) == 400).all()


def test_a_failed_copy(gpus, counted, monkeypatch):
    a = np.ones((200, 200), "f4")
    with monkeypatch.context() as patch:
        patch.setattr(
            import_module("actop.ops.devices.gpu").runtime, "memcpyAsync", lambda *_: _fail()
        )
        with pytest.raises(OSError, match="broke"):
            actop.matmul(a, a, devices=gpus, device_memory=SMALL)
    assert _in_use() == ([], 0)
    assert (actop.matmul(a, a, devices=gpus) == 200).all()


def test_out_of_memory(gpus, counted, monkeypatch):
    runtime = import_module("actop.ops.devices.gpu").runtime
    malloc, a, out = runtime.malloc, np.ones((200, 200)), np.zeros((200, 200))

    def second_fails(size):
        if not _in_use()[1]:
            return malloc(size)
        if HAS_GPU:
            return malloc(2**42)
        raise runtime.CUDARuntimeError

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "malloc", second_fails)
        with pytest.raises(MemoryError, match="lower device_memory"):
            actop.matmul(a, a, out=out, devices=["cpu", *gpus])
    assert not out.any()
    assert _in_use() == ([], 0)
    assert (actop.matmul(a, a, devices=gpus) == 200).all()


def test_a_slow_entry_does_not_hold_up_the_end():
    has_started, is_overtaken, log = threading.Event(), threading.Event(), []

    class Slow:
        def wait(self):
            pass

        def add(self, tile, term, *, is_first):
            log.append("slow term")
            self.tile = tile
            has_started.set()
            assert is_overtaken.wait(60)

    class Quick(Slow):
        def add(self, tile, term, *, is_first):
            assert has_started.wait(60)

        def finish(self, tile):
            log.append(tile)
            if tile == slow.tile:
                is_overtaken.set()

    slow, tiles = Slow(), (Tile(number, [()] * 5) for number in range(10))
    scheduler.share(tiles, [[slow], [Quick()]])
    assert log[0] == "slow term"
    assert sorted(log[1:]) == list(range(10))


def test_a_hopeless_cpu_stays_out(gpus, monkeypatch):
    monkeypatch.setattr(entries, "get_num_threads", lambda: 16)
    both = entries.find("matmul", [0, "cpu"], None)
    assert entries.worthwhile(both, flops=1e11, moved=2e8, itemsize=4) == both[1:]
    assert entries.worthwhile(both, flops=1e8, moved=1e9, itemsize=4) == both
