"""One case over every float32, or over a float64 sample."""

from functools import cache, partial

import torch

from perf.accuracy.contract import bit_patterns
from perf.accuracy.functions import FUNCTIONS
from perf.accuracy.peers import peer_functions


@cache
def _pinned(count):
    return torch.empty(3, count, pin_memory=True)


def on_host(case, *xs):
    """actop's CPU result for inputs that lie on a GPU, where the reference is quicker."""
    out, *inputs = _pinned(len(xs[0]))
    return case.actual(*map(torch.Tensor.copy_, inputs, xs), out=out).to(xs[0].device)


def sweep_float32(case, devices, step, with_peers):
    """{who: (error, input)}. The first of the devices computes the reference and runs the peers."""
    results = {
        device: case.actual if device == devices[0] else partial(on_host, case)
        for device in devices
    }
    results |= peer_functions(case) if with_peers else {}
    found, chunk = {}, (2**27 if devices[0] == "cuda" else 2**20) * step
    for start in range(0, 2**32, chunk):
        x = bit_patterns(torch.float32, start, min(start + chunk, 2**32), step, devices[0])
        judge = case.judge(xs := case.operands(x))
        for who, function in results.items():
            errors = judge(function(*xs))
            # The peers make no promise for an infinity or a NaN, so those are left out.
            error, place = (errors if who in devices else errors.where(x.isfinite(), 0)).max(0)
            if error > found.get(who, (-1,))[0]:
                found[who] = error.item(), x[place].item()
    return found


def judge_float64(case, x):
    """In a worker. A function comes by its name, since it holds lambdas."""
    torch.set_num_threads(1)
    case = FUNCTIONS.get(case) if isinstance(case, str) else case
    return case.judge(case.operands(x))
