"""conv2d on a GPU: of host arrays against PyTorch's round trip, and of CuPy's against cuDNN."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F

import actop
from actop.bench import convolutions
from actop.bench.convolutions import LOG, Case
from perf.gpu_products import in_turns
from perf.harness import assert_close

SMALL_FILTERS = [
    Case(0, 64, 64, 56, 56, 64, 3, padding=1),
    Case(0, 64, 128, 28, 28, 128, 3, padding=1),
    Case(0, 64, 256, 14, 14, 256, 3, padding=1),
]
LARGE_FILTERS = [LOG[12], LOG[5], LOG[2], LOG[6]]
FROM_THE_HOST = [
    SMALL_FILTERS[0],
    Case(0, 128, 3, 224, 224, 64, 7, 3, 2),
    *(LOG[i] for i in (3, 2, 6, 11)),
]


def _arrays(case):
    x, weight = case.operands()
    return x, weight / weight[0].size ** 0.5 * 12, weight[:, 0, 0, 0].copy()


def _in_torch(case, *tensors):
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return F.silu(F.conv2d(*tensors, **case.options), inplace=True)


def _round_trip(case, *arrays):
    return _in_torch(case, *(torch.from_numpy(array).cuda() for array in arrays)).cpu()


def conv_through_gpu(run):
    """Host arrays through one GPU into a new result, with a bias and silu; then the log's rows."""
    large = []
    for case in run.size(FROM_THE_HOST, LOG[-1:]):
        arrays = _arrays(case)
        calls = {
            "actop": partial(actop.conv2d, *arrays, activation="silu", devices=[0], **case.options),
            "torch": partial(_round_trip, case, *arrays),
        }
        assert_close(*(call() for call in calls.values()), 1e-4)
        times = in_turns(run, calls, run.size(5, 1), peers=["torch"])
        note = f"{arrays[0].nbytes / 1e6:.0f} MB"
        figure = run.speedup(case.title, times, "torch", least=2, note=note)
        large += [figure] * (case in LOG)
    run.summarise("large filters", large)
    rows = [convolutions.measure(case, [0]) for case in run.size(LOG, LOG[-1:])]
    gains = [row.gflops / row.case["logged"] for row in rows if not row.refusal]
    note = f"median {statistics.median(gains):.0f}"
    run.record("GFLOPS over the log's, in its worst row", min(gains), "higher", 1, note=note)


def _on_device(run, title, case, memory_format):
    """Records every figure of this case, and returns that of actop's kernel on CuPy arrays."""
    import cupy

    tensors = [torch.from_numpy(array).cuda() for array in _arrays(case)]
    tensors[:2] = (tensor.contiguous(memory_format=memory_format) for tensor in tensors[:2])
    arrays, options = list(map(cupy.asarray, tensors)), {"activation": "silu", **case.options}
    calls = {
        "cuDNN": partial(_in_torch, case, *tensors),
        "CuPy": partial(actop.conv2d, *arrays, **options),
        "fft": partial(actop.conv2d, *arrays, method="fft", **options),
        "tensors": partial(actop.conv2d, *tensors, **options),
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for call in calls.values():
            assert_close(call(), calls["cuDNN"](), 1e-4)
        dy, backward = actop.conv2d.vjp(*arrays[:2], **case.options)
        gradients = {f"d{name}": partial(backward, dy, wrt=name) for name in ("x", "weight")}
        ways = ("CuPy", "fft", "tensors")
        times = run.race(calls | gradients, rounds=3, duration=0.01, ours=(*ways, *gradients))
    figures = [run.speedup(f"{title}, {way}", times, "cuDNN", ours=way) for way in ways]
    for name in gradients:
        run.speedup(f"{title}, {name}", times, "CuPy", ours=name)
    run.record(f"{title}, TFLOPS", case.operations / times["CuPy"] / 1e12, "higher", derived=True)
    return figures[0]


def gpu_conv(run):
    """cuDNN's time without TF32, over actop's; then the forward's over each gradient's."""
    figures = [
        _on_device(run, f"{case.title}, {layout}", case, memory_format)
        for layout, memory_format in {
            "NCHW": torch.contiguous_format,
            "NHWC": torch.channels_last,
        }.items()
        for case in run.size(SMALL_FILTERS + LARGE_FILTERS, LOG[-1:])
    ]
    run.summarise("CuPy", figures, worst=0.5)
