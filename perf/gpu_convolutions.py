"""conv2d on a GPU: of host arrays against PyTorch's round trip, and of CuPy's against cuDNN."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F

import actop
from actop.bench import convolutions
from actop.bench.convolutions import LOG, Case
from perf.compare import table_row
from perf.gpu_products import in_turns
from perf.harness import assert_close, show, show_ratio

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
    for case in run.size(FROM_THE_HOST, LOG[-1:]):
        arrays = _arrays(case)
        calls = {
            "actop": partial(actop.conv2d, *arrays, activation="silu", devices=[0], **case.options),
            "torch": partial(_round_trip, case, *arrays),
        }
        assert_close(*(call() for call in calls.values()), 1e-4)
        title = f"{case.title}, {arrays[0].nbytes / 1e6:.0f} MB"
        show_ratio(title, in_turns(calls, run.size(5, 1)), "torch", least=2)
    rows = [convolutions.measure(case, [0]) for case in run.size(LOG, LOG[-1:])]
    gains = [row.gflops / row.case["logged"] for row in rows if not row.refusal]
    note = f"median {statistics.median(gains):.0f}"
    show("GFLOPS over the log's, in its worst row", min(gains), least=1, note=note)


def _on_device(run, case, memory_format):
    import cupy

    tensors = [torch.from_numpy(array).cuda() for array in _arrays(case)]
    tensors[:2] = (tensor.contiguous(memory_format=memory_format) for tensor in tensors[:2])
    arrays, options = list(map(cupy.asarray, tensors)), {"activation": "silu", **case.options}
    calls = {
        "cuDNN": partial(_in_torch, case, *tensors),
        "direct": partial(actop.conv2d, *arrays, **options),
        "fft": partial(actop.conv2d, *arrays, method="fft", **options),
        "tensors": partial(actop.conv2d, *tensors, **options),
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for call in calls.values():
            assert_close(call(), calls["cuDNN"](), 1e-4)
        dy, backward = actop.conv2d.vjp(*arrays[:2], **case.options)
        gradients = {name: partial(backward, dy, wrt=name) for name in ("x", "weight")}
        times = run.race(calls | gradients, "cuda", rounds=3, duration=0.01)
    figures = [times["cuDNN"] / times[name] for name in list(calls)[1:]]
    figures += [times["direct"] / times[name] for name in gradients]
    return [*figures, case.operations / times["direct"] / 1e12]


def gpu_conv(run):
    """cuDNN's time without TF32, over actop's; then the forward's over each gradient's."""
    headings, ratios = ["CuPy", "CuPy, fft", "tensors", "dx", "dweight", "TFLOPS"], []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        print(table_row(f"{memory_format!s:40}", headings))
        for case in run.size(SMALL_FILTERS + LARGE_FILTERS, LOG[-1:]):
            figures = _on_device(run, case, memory_format)
            print(table_row(f"{case.title:40}", [f"{each:.2f}" for each in figures]), flush=True)
            ratios.append(figures[0])
    show("CuPy, worst cell", min(ratios), least=0.5)
