import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import actop.nn
from actop.nn import AsymmetricQuantizer, SymmetricQuantizer
from actop.nn.histogram import Histogram

QUANTIZERS = [SymmetricQuantizer, AsymmetricQuantizer]


def _outside(module, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(module(x).sum(), x)[0] == 0


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("percentile", [100, 99.0])
def test_batches_are_one_sample_and_a_second_call_replaces_the_first(kind, percentile, device):
    x = torch.randn(900, 3, 2, device=device) * torch.tensor([[1e-3], [1], [1e4]], device=device)
    whole, parts = (kind(8, (3, 1)).to(device) for _ in range(2))
    whole.calibrate(x, percentile)
    parts.calibrate(x * 9).calibrate(iter([x[:1], x[:0], *x[1:].split(200)]), percentile=percentile)
    assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_percentile_is_never_too_narrow_and_under_a_percent_too_wide(kind, dtype):
    x = torch.stack([torch.randn(20_000), torch.randn(20_000).exp(), -torch.rand(20_000) * 1e-9], 1)
    x = x.to(dtype)
    module = kind(16, (3,)).to(torch.promote_types(dtype, torch.float32)).calibrate(x, 99.9)
    assert (_outside(module, x).sum(0) <= 20).all()
    ordered, grid = x.double().sort(0).values, module.grid()
    low, high = ordered[:21].clamp(max=0), ordered[-21:].clamp(min=0)
    least = (high - low if kind is AsymmetricQuantizer else 2 * high.maximum(-low)).amin(0)
    assert (grid.step * (grid.high - grid.low) <= least * 1.008).all()


def test_one_outlier_no_longer_sends_the_rest_to_zero():
    x = torch.cat([torch.randn(10_000), torch.tensor([1e3])])
    assert (SymmetricQuantizer(4).calibrate(x)(x) == 0).float().mean() > 0.99
    assert (SymmetricQuantizer(4).calibrate(x, 99.9)(x) == 0).float().mean() < 0.25


def test_the_histogram_stops_growing():
    seen, sizes = Histogram(99), []
    for _ in range(40):
        seen.add(torch.rand(2, 20_000) + 1)
        sizes.append(len(seen._keys))
    assert sizes[0] == pytest.approx(sizes[-1], abs=2)
    assert sizes[-1] <= 2 * 129


@pytest.mark.parametrize(
    ("module", "low", "high"),
    [
        (SymmetricQuantizer(4, (3, 1)), -8, 7),
        (SymmetricQuantizer(8, narrow_range=True), -127, 127),
        (SymmetricQuantizer(2, signed=False), 0, 3),
        (AsymmetricQuantizer(5, (3, 1)), 0, 31),
    ],
)
def test_the_grid_is_the_results(module, low, high):
    grid = module.calibrate(torch.randn(3, 50) + 0.7).grid()
    assert (grid.low, grid.high, grid.zero_point.dtype) == (low, high, torch.int32)
    assert grid.step.shape == grid.zero_point.shape == module.scale_shape
    assert not grid.step.requires_grad
    q = module(torch.linspace(-9, 9, 9000).expand(3, -1)) / grid.step + grid.zero_point
    assert_close(q, q.round(), atol=1e-4, rtol=0)
    assert all(row.round().unique().tolist() == list(range(low, high + 1)) for row in q)


def _model():
    model = nn.Sequential(
        AsymmetricQuantizer(2), nn.Linear(4, 4), nn.Dropout(), SymmetricQuantizer(3)
    )
    register_parametrization(model[1], "weight", SymmetricQuantizer(2, (4, 1)))
    model[2].unused = SymmetricQuantizer()
    model[1].eval()
    return model


def test_a_whole_model():
    model, x = _model(), torch.randn(100, 4)
    modes, layer = [module.training for module in model.modules()], model[1]
    loader = DataLoader(TensorDataset(x, torch.zeros(100)), 30)
    for batches in (loader, x, x.split(7), [{"input": x}]):
        assert actop.nn.calibrate(model, batches, 95) == ["0", "1.parametrizations.weight.0", "3"]
        weight = layer.parametrizations.weight.original
        assert_close(model[0].state_dict(), AsymmetricQuantizer(2).calibrate(x, 95).state_dict())
        expected = SymmetricQuantizer(3).calibrate(x @ weight.T + layer.bias, 95)
        assert_close(model[3].scale, expected.scale, rtol=0.008, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert model[2].unused.scale == 1
    assert model[0](x).unique().numel() <= 4


@pytest.mark.parametrize(
    ("batches", "percentile", "error", "text"),
    [
        ([torch.ones(2, 4), torch.full((2, 4), torch.nan)], 100, ValueError, "'0'.*NaN"),
        ([torch.ones(2, 4), torch.ones(2, 5)], 100, RuntimeError, "shapes"),
        ([torch.full((2, 4), 3e38) * torch.tensor([1, -1, 0, 0])], 100, ValueError, "too wide"),
        ([], 100, ValueError, "at least one batch"),
        ([torch.ones(2, 4)], 0, ValueError, "percentile must be above 0"),
        ([torch.ones(2, 4)], torch.nan, ValueError, "percentile must be above 0"),
        ([torch.ones(2, 4)], "99", TypeError, "percentile must be a number"),
    ],
)
def test_after_an_error_nothing_has_changed(batches, percentile, error, text):
    model, x = _model(), torch.randn(9, 4)
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    with pytest.raises(error, match=text):
        actop.nn.calibrate(model, batches, percentile)
    assert_close(model.state_dict(), before)
    assert [module.training for module in model.modules()] == modes
    assert model[0](x).unique().numel() <= 4


def test_bad_samples():
    for sample, error in [([], ValueError), ([1.0], TypeError), (None, TypeError)]:
        with pytest.raises(error, match="sample must"):
            SymmetricQuantizer().calibrate(sample)
