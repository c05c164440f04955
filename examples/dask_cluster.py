"""A formula and its gradients, block by block, on a cluster of worker processes."""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client

import actop


@actop.activation
def bias_mish(x, bias):
    return actop.mish(x + bias)


def main():
    # For a real cluster, give Client the scheduler's address; each worker needs actop installed.
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        x = da.random.default_rng(0).standard_normal((20_000, 500), chunks=(2500, 500))
        bias = np.zeros(500)
        y = bias_mish(x, bias)  # nothing is computed yet
        _, dbias = bias_mish.backward(da.ones_like(y) / len(y), x, bias)
        mean, dbias = dask.compute(y.mean(), dbias)
    print(f"mean of mish over a normal distribution: {mean:.2f}; mean slope: {dbias.mean():.2f}")


if __name__ == "__main__":
    main()
