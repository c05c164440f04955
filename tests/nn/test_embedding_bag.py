import copy
import io

import pytest
import torch
from torch import nn

import actop
from actop.nn import QuantizedEmbeddingBag


def pair(device, bits=4, width=10, **options):
    """A quantized bag, and torch's own on the values that it holds."""
    bag = nn.EmbeddingBag(30, width, device=device, **options)
    module = QuantizedEmbeddingBag.from_float(bag, bits=bits)
    values = actop.EmbeddingTables.quantize([bag.weight], bits).dequantize(0)
    bag.weight.data.copy_(torch.from_numpy(values))
    return module, bag.requires_grad_(False)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_it_stands_in_for_torchs(device, mode, padding_idx, include_last_offset):
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": include_last_offset}
    module, bag = pair(device, 8 if include_last_offset else 4, **options)
    with torch.device(device):
        indices = torch.randint(25, 30, (6000,))
        indices[:2] = 28
        offsets = torch.tensor([0, 2, 2, 9, 200, 6000][: 5 + include_last_offset])
        calls = [
            (indices, offsets),
            (indices.int().view(60, 100).T, None),
            (indices[:0], offsets * 0),
        ]
        if mode == "sum":
            calls += [(x, given, torch.rand(x.shape)) for x, given in calls]
    for arguments in calls:
        y = module(*arguments)
        floats = [a.double() if a is not None and a.is_floating_point() else a for a in arguments]
        torch.testing.assert_close(y, bag.double()(*floats).float(), rtol=1e-4, atol=1e-4)


def test_a_jagged_input():
    module, bag = pair("cpu", mode="sum", include_last_offset=True)
    jagged = torch.nested.nested_tensor_from_jagged(
        torch.randint(30, (9,)), torch.tensor([0, 4, 9])
    )
    torch.testing.assert_close(module(jagged), bag(jagged))


def test_values_between_a_jagged_inputs_rows_are_in_no_bag():
    module, bag = pair("cpu", mode="sum")
    edges = torch.tensor([1, 4, 8]), torch.tensor([1, 2])
    x, weights = (
        torch.nested.nested_tensor_from_jagged(values, *edges)
        for values in (torch.arange(9), torch.rand(9))
    )
    rows = [bag(a[None], None, b[None]) for a, b in zip(x.unbind(), weights.unbind(), strict=True)]
    torch.testing.assert_close(module(x, None, weights), torch.cat(rows))


def test_an_index_in_no_bag_is_refused(device):
    indices = torch.arange(5, device=device)
    for has_last, offsets in [(True, [0, 2]), (False, [1, 2]), (False, [])]:
        module, _ = pair(device, include_last_offset=has_last)
        with pytest.raises(ValueError, match="in no bag"):
            module(indices, indices.new_tensor(offsets))


def test_its_memory_may_move_or_be_freed():
    (module, _), x = pair("cpu"), torch.randint(30, (4, 3))
    y = module(x)
    assert torch.equal(module.share_memory()(x), y)
    module.codes = module.codes.clone()
    assert torch.equal(module(x), y)
    for size in (0, module.codes.nbytes - 1):
        module.codes.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="freed or resized"):
            module(x)


def test_it_moves_and_changes_type_as_a_module(device):
    module, _ = pair("cpu")
    x = torch.randint(30, (4, 3))
    y = module(x)
    assert torch.allclose(module.to(device)(x.to(device)).cpu(), y, atol=1e-6)
    assert torch.equal(module.cpu().half()(x), y.half())
    assert torch.equal(module.float()(x), y)
    assert pair("cpu", dtype=torch.bfloat16)[0](x).dtype == torch.bfloat16


def test_its_state_is_plain_tensors(device):
    (module, _), x = pair(device), torch.randint(30, (4, 3), device=device)
    y, file = module(x), io.BytesIO()
    torch.save(module.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for assign in (False, True):
        other = QuantizedEmbeddingBag(30, 10, device=device)
        assert not other(x).any()
        other.load_state_dict(state, assign=assign)
        assert torch.equal(other(x), y)
    twin = copy.deepcopy(module)
    module.scale_bias.zero_()
    assert torch.equal(twin(x), y)
    assert not module(x).any()


def test_a_state_of_another_form_changes_nothing():
    (module, _), (other, _) = pair("cpu", 4, 32), pair("cpu", 8, 16)
    before = module.codes.clone()
    with pytest.raises(RuntimeError, match=r"bits and width are \[8, 16\], not \[4, 32\]"):
        module.load_state_dict(other.state_dict())
    assert torch.equal(module.codes, before)


def test_in_a_compiled_model():
    module, _ = pair("cpu")
    model, x = nn.Sequential(module, nn.Linear(10, 3)), torch.randint(30, (4, 3))
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


def test_what_it_refuses():
    for options, text in [({"mode": "max"}, "not 'max'"), ({"max_norm": 1.0}, "max_norm")]:
        with pytest.raises(ValueError, match=text):
            QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(3, 2, **options))
    with pytest.raises(TypeError, match="not Embedding"):
        QuantizedEmbeddingBag.from_float(nn.Embedding(3, 2))
    (module, _), x = pair("cpu"), torch.tensor([[1, 30]])
    with pytest.raises(IndexError, match=r"indices\[1\] is 30"):
        module(x)
    for arguments, text in [((x, x[0]), "no offsets"), ((x[0],), "come with offsets")]:
        with pytest.raises(ValueError, match=text):
            module(*arguments)
    module.check = False
    assert torch.equal(module(x), module(x[:, :1]) / 2)
    module.codes = module.codes[:10]
    with pytest.raises(ValueError, match="codes must hold"):
        module(x)
    with pytest.raises(ValueError, match="codes must hold"):
        QuantizedEmbeddingBag(30, 10, device="meta")(x)
