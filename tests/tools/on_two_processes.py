"""DTensors on two real processes: a script, given a file for them to meet at."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close

import actop
from tests.support import ALONG, OPERATORS
from tests.tools.everything import built_in
from tests.tools.subjects import guarded, rounded_weights, straight_through

MODULES = [nn.Hardswish(True), nn.ReLU6(True), nn.Hardsigmoid(), nn.LogSigmoid(), nn.GLU()]


def _patched(module):
    actop.nn.patch(model := nn.Sequential(module))
    return lambda x, w: model(x * w)


def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x, w = torch.randn(5, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    kept = [
        lambda x, w: actop.gelu(x) * w,
        lambda x, w: straight_through(x * w),
        guarded,
        actop.snake,
    ]
    others = [rounded_weights, actop.layer_norm]
    others += [lambda x, w: actop.linear(x, w[None], w[:1], activation=guarded)]
    for placement in (Shard(0), Shard(1), Replicate()):
        for function in kept + others:
            leaves = [
                distribute_tensor(t.detach(), mesh, [p]).requires_grad_()
                for t, p in [(x, placement), (w, Replicate())]
            ]
            y, whole = function(*leaves), function(x, w)
            assert function in others or y.placements == (placement,), y.placements
            found = y, *torch.autograd.grad(y.full_tensor().square().sum(), leaves)
            expected = whole, *torch.autograd.grad(whole.square().sum(), (x, w))
            assert_close([t.full_tensor() for t in found], expected, rtol=1e-4, atol=1e-4)
    for function in [*map(built_in, (*OPERATORS, *ALONG)), *map(_patched, MODULES)]:
        leaves = [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_()
            for t, p in [(x, Shard(0)), (w, Replicate())]
        ]
        y = function(*leaves).full_tensor()
        with BaseTorchFunctionMode():  # so that torch's own operators are the reference
            whole = function(x, w)
        found = torch.autograd.grad(y.square().sum(), leaves[0])[0].full_tensor()
        expected = torch.autograd.grad(whole.square().sum(), x)[0]
        assert_close((y, found), (whole, expected), rtol=1e-4, atol=1e-4)
    halves = DTensor.from_local(x.detach() / 2, mesh, [Partial()])
    assert_close(guarded(halves).full_tensor(), guarded(x))

    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.SiLU(True), torch.nn.Linear(8, 6))
    expected = model(x)
    actop.nn.patch(model)
    parallelize_module(
        model, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    )
    assert_close(model(x), expected)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
