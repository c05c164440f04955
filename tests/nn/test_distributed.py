from tests.support import python

PROGRAM = """
import copy, sys
import torch, torch.distributed as dist
from torch import nn
import actop

def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    alone = nn.Sequential(
        nn.Linear(6, 6),
        actop.nn.Activation("snake", alpha=nn.Parameter(torch.ones(6))),
        actop.nn.SymmetricQuantizer(scale_shape=(6,)),
        actop.nn.AsymmetricQuantizer(),
    ).double()
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    x = torch.randn(2, 8, 6).double()
    shared(x[rank]).square().mean().backward()
    alone(x).square().mean().backward()
    for a, b in zip(shared.parameters(), alone.parameters()):
        torch.testing.assert_close(a.grad, b.grad)
    print("agreed", flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
"""


def test_two_processes_average_their_gradients(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    assert python(tmp_path / "train.py", tmp_path / "store").stdout.count("agreed") == 2
