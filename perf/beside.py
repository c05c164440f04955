"""`gelu(x @ w.T)` in a loop, over the sum of its parts: python -m perf.beside [OPTION ...]

It has a process to itself, since what is imported decides which pools exist. The option "torch"
imports torch first, and "quick" is brief.
"""

import statistics
import sys
from time import perf_counter

SHAPES = [  # (rows, terms, columns)
    *((100, 250, 100), (180, 64, 180), (320, 250, 320)),
    *((1000, 64, 300), (1000, 250, 1030), (3200, 250, 3200)),
]


def seconds(call, duration, warm_up=1):
    """The mean over `duration`, after `warm_up` times as long."""
    for length in (duration * warm_up, duration):
        count, start = 0, perf_counter()
        while perf_counter() < start + length:
            call()
            count += 1
    return (perf_counter() - start) / count


def main(options):
    if "torch" in options:
        import torch

        torch.ones(2**20).exp()  # starts its threads
    import numpy as np
    from scipy.special import ndtr

    import actop
    from actop.bench.sweep import settle

    rounds, duration = (1, 0.001) if "quick" in options else (5, 0.06)
    rng = np.random.default_rng(0)

    def times(x, w, z):
        settle()
        activation = seconds(lambda: actop.gelu(z), duration)
        settle()
        product = seconds(lambda: x @ w.T, duration)
        # Moving to another pool takes up to a tenth of a second, which a program pays once.
        return product, activation, seconds(lambda: actop.gelu(x @ w.T), duration, warm_up=3)

    for rows, terms, columns in SHAPES[:1] if "quick" in options else SHAPES:
        x, w = (rng.standard_normal((n, terms), np.float32) / 4 for n in (rows, columns))
        z = x @ w.T
        laps = [times(x, w, z) for _ in range(rounds)]
        assert np.allclose(actop.gelu(x @ w.T), z * ndtr(z), atol=1e-5)
        ratio = statistics.median(both / (product + own) for product, own, both in laps)
        print(rows * columns, ratio, *map(statistics.median, zip(*laps, strict=True)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
