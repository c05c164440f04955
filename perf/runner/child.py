"""The process in which benchmarks run: it reads requests, and answers in lines of JSON.

The peers' workers import this module again, so its imports of torch and actop are inside `main`.
"""

import gc
import importlib.metadata
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from perf.runner import catalogue


def _machine():
    from actop.bench.machine import describe

    machine = describe()
    machine.pop("cache", None)  # a user's path has no place in a committed file
    machine["threads"] = machine["threads"].split(",")[0]
    machine["GPU"] = machine["GPU"].split(",")[0].split(":")[0]
    for peer in ("jax", "onnxruntime", "fbgemm-gpu-cpu"):
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[peer] = importlib.metadata.version(peer)
    return machine


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    send = partial(print, file=answers, flush=True)

    import torch

    import actop
    from actop.bench.sweep import settle
    from perf.harness import Run

    def report(name, figure):
        send(json.dumps({"name": name, "figure": asdict(figure)}))

    has_gpu = torch.cuda.is_available() and not torch.version.hip
    send(json.dumps({"package": actop.__path__[0], "machine": _machine(), "has_gpu": has_gpu}))
    for line in sys.stdin:
        name, options = json.loads(line)
        try:
            torch.manual_seed(0)
            catalogue.load(name)(Run(report=report, **options))
        except Exception as error:
            traceback.print_exc()
            send(json.dumps({"error": f"{type(error).__name__}: {error}".splitlines()[0]}))
            return
        # The next turn may be another process's, which needs the memory and the cores.
        gc.collect()
        torch.cuda.empty_cache()
        settle()
        send(json.dumps({"error": None}))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):  # the parent reports these, or is gone
        main()
