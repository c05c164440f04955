"""The shape sweep for pytest-benchmark: pytest perf --benchmark-group-by=group"""

from functools import partial

import numpy as np
import pytest

import actop
from actop.bench import sweep
from actop.bench.baselines import baselines
from actop.bench.devices import gpu_arrays, gpu_problem

CALLS_PER_WAIT = 100


@pytest.fixture(
    params=[
        sweep.Cell(name, method, shape, "float32")
        for name in sweep.OPERATORS
        for method in baselines(name)
        for shape in sweep.SHAPES
    ],
    ids=str,
)
def cell(request, benchmark):
    benchmark.group = str(request.param)
    return request.param


def test_numpy(benchmark, cell):
    arrays = cell.arrays()
    cell.checker(arrays)("NumPy", benchmark(baselines(cell.operator)[cell.method], *arrays))


@pytest.mark.parametrize("threads", sweep.THREADINGS)
def test_cpu(benchmark, cell, threads):
    arrays = cell.arrays()
    call = partial(getattr(actop.get(cell.operator), cell.method), *arrays, out=arrays[0] * np.nan)
    with sweep.parallel(sweep.THREADINGS[threads]):
        call()
        cell.checker(arrays)("actop", benchmark(call))


@pytest.mark.gpu
def test_gpu_100_calls(benchmark, cell):
    if problem := gpu_problem():
        pytest.skip(problem)
    gpu, arrays = gpu_arrays(), cell.arrays()
    inputs, out = [gpu.send(array) for array in arrays], gpu.send(arrays[0] * np.nan)
    method = getattr(actop.get(cell.operator), cell.method)

    def calls():
        for _ in range(CALLS_PER_WAIT):
            method(*inputs, out=out)
        gpu.wait()

    calls()
    benchmark(calls)
    cell.checker(arrays)("actop", gpu.fetch(out))
