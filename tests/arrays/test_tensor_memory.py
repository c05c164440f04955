"""Tensors without the memory that their shape promises. A miss here is a crash."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import actop
from tests.support import script


@pytest.mark.parametrize("size", [0, 100])
@pytest.mark.parametrize("offset", [0, 64])
def test_a_freed_or_shrunken_storage(size, offset, device):
    def views(dtype=torch.float32):
        whole, freed = (torch.ones(200, dtype=dtype, device=device)[offset:] for _ in range(2))
        freed.untyped_storage().resize_(size)
        return whole, freed

    whole, freed = views()
    for call in (
        lambda x: actop.tanh(x),
        lambda x: actop.tanh(whole, out=x),
        lambda x: actop.prelu(x, 0.5),
        lambda x: actop.glu.backward(whole, whole, whole, out=(None, x)),
        lambda x: actop.tanh.backward(x, whole),
    ):
        call(whole.clone())  # leaves a shortcut
        with pytest.raises(ValueError, match="storage has been freed or resized"):
            call(freed)
    with pytest.raises(ValueError, match="storage has been freed"):
        actop.tanh(views(torch.int64)[1])


def test_an_input_freed_between_forward_and_backward(device):
    x = torch.ones(64, device=device, requires_grad=True)
    actop.gelu(x).sum().backward()
    y = actop.gelu(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        y.sum().backward()
    x.untyped_storage().resize_(x.nbytes)  # as FSDP does before it is needed
    assert actop.relu(x.data.fill_(2)).sum() == 128


def test_an_out_without_memory():
    x = torch.ones(4)
    with FakeTensorMode():
        fake = torch.empty(4)
    actop.tanh(x, out=x.clone())
    for out in (fake, torch._efficientzerotensor(4), torch._to_functional_tensor(x.clone())):
        with pytest.raises(TypeError, match="memory of its own"):
            actop.tanh(x, out=out)
    with pytest.raises(ValueError, match="meta"):
        actop.tanh(x, out=x.to("meta"))


def test_a_distributed_tensor_as_out(tmp_path):
    script(f"""
        import pytest, torch, torch.distributed as dist, actop
        from torch.distributed.tensor import DTensor, init_device_mesh
        store = dist.FileStore({str(tmp_path / "store")!r}, 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        out = DTensor.from_local(torch.zeros(4), init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match="this DTensor lacks"):
            actop.tanh(torch.ones(4), out=out)
        dist.destroy_process_group()
    """)


def test_an_inference_tensor_is_written_only_in_inference_mode(device):
    x = torch.ones(4, device=device)
    with torch.inference_mode():
        out = torch.zeros_like(x)
        for _ in range(2):
            assert not actop.relu(-x, out=out).any()
    for error in (RuntimeError, ValueError):  # torch's, and that of any bad call
        with pytest.raises(error, match="inference tensor"):
            actop.relu(x, out=out)
    assert not out.any()
    assert not actop.relu(out).any()


@pytest.mark.parametrize(
    "context",
    [
        "torch.inference_mode()",
        "FakeTensorMode(allow_non_fake_inputs=True)",
        "torch.device('meta')",
    ],
)
def test_the_first_tensor_may_arrive_under_any_mode(context):
    script(f"""
        import torch, actop
        from torch._subclasses import FakeTensorMode
        with {context}:
            actop.relu(torch.ones(3))
        assert [actop.relu(torch.ones(3)).sum() for _ in range(2)] == [3, 3]
    """)
