"""One case over every float32, or over a float64 sample."""

from functools import cache

import torch

from perf.accuracy.contract import Judge, bit_patterns
from perf.accuracy.peers import peer_functions


@cache
def _pinned(count):
    return torch.empty(2, count, pin_memory=True)


def on_host(case, x):
    """actop's CPU result for inputs that lie on a GPU, where the reference is quicker."""
    inputs, out = _pinned(len(x))
    return case.actual(inputs.copy_(x), out=out).to(x.device)


def sweep_float32(case, devices, step, with_peers):
    """{who: (error, input)}. The first of the devices computes the reference and runs the peers."""
    results = {
        device: case.actual if device == devices[0] else lambda x: on_host(case, x)
        for device in devices
    }
    results |= peer_functions(case) if with_peers else {}
    found, chunk = {}, (2**27 if devices[0] == "cuda" else 2**20) * step
    for start in range(0, 2**32, chunk):
        x = bit_patterns(torch.float32, start, min(start + chunk, 2**32), step, devices[0])
        judge = Judge(case.exact, [x], allows_wobble=case.bound(x.dtype).allows_wobble)
        for who, function in results.items():
            errors = judge(function(x))
            # The peers make no promise for an infinity or a NaN, so those are left out.
            error, place = (errors if who in devices else errors.where(x.isfinite(), 0)).max(0)
            if error > found.get(who, (-1,))[0]:
                found[who] = error.item(), x[place].item()
    return found


def judge_float64(case, x):
    torch.set_num_threads(1)
    return Judge(case.exact, [x], allows_wobble=case.bound(x.dtype).allows_wobble)
