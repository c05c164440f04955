"""`cross_entropy`, against PyTorch's in float64."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.bench.sweep import parallel
from perf.accuracy.rows import ROW_BOUND
from tests.activations.test_along import assert_near
from tests.emulator import EmulatedGpu, NumpyOn
from tests.support import DTYPES

assert_close = torch.testing.assert_close
cross_entropy = actop.cross_entropy


def batch(shape, axis=-1, dtype=torch.float32, device="cpu"):
    logits = (3 * torch.randn(shape, device=device)).to(dtype)
    labels = torch.randint_like(logits.select(axis, 0), shape[axis], dtype=torch.int64).contiguous()
    labels.view(-1)[2::5] = -100
    return logits, labels


def check(logits, labels, axis=-1, **options):
    exact = logits.double().requires_grad_()
    loss = F.cross_entropy(exact.movedim(axis, min(1, exact.ndim - 1)), labels.long(), **options)
    dy, options = torch.rand_like(loss).to(logits.dtype), options | {"axis": axis}
    value, gradient = cross_entropy.value_and_grad(logits, labels, wrt="logits", **options)
    for each in (value, cross_entropy(logits, labels, **options)):
        assert_near(each, loss.detach(), logits.dtype, terms=0)
    weighted = cross_entropy.backward(dy, logits, labels, wrt="logits", **options)
    for found, weights in ((gradient, torch.ones_like(loss)), (weighted, dy.double())):
        (expected,) = torch.autograd.grad(loss, exact, weights, retain_graph=True)
        assert_near(found, expected, logits.dtype, terms=0)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((37, 10), -1), ((9, 1001), 1), ((70, 50257), -1), ((3, 70001), -1), ((5, 1), 1)),
        *(((7,), 0), ((3, 5, 4, 9), 1), ((600, 900), 0)),
    ],
    ids=str,
)
def test_every_kind_of_row(shape, axis, device):
    check(*batch(shape, axis, device=device), axis, label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_reduction(dtype, reduction, device):
    logits, labels = batch((6, 300), dtype=dtype, device=device)
    check(logits, labels.where(labels >= 0, 7), reduction=reduction, ignore_index=7)


def test_data_in_any_form(rng):
    logits, labels = rng.normal(size=(30, 7)), rng.integers(7, size=30)
    expected = F.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()
    for same in (
        labels.astype(">i4"),
        labels.astype(np.uint8),
        labels.repeat(2)[::2],
        list(labels),
    ):
        assert cross_entropy(np.asfortranarray(logits), same) == pytest.approx(expected, 1e-14)
    assert cross_entropy(logits.astype(np.float32), labels).dtype == np.float32
    assert cross_entropy([0, 0], 1) == cross_entropy(torch.zeros(2).double(), 1) == math.log(2)


def test_the_labels_have_no_gradient():
    logits, labels = batch((4, 3))
    dlogits, none = cross_entropy.backward(1.0, logits, labels)
    assert none is None
    assert_close(cross_entropy.vjp(logits, labels)[1](1.0), (dlogits, None))
    assert_close(cross_entropy.value_and_grad(logits, labels)[1], (dlogits, None))


def test_an_ignored_row_is_zero_whatever_its_logits(device):
    logits = torch.tensor([[0, 0.0], [math.nan, 1], [-math.inf] * 2, [math.inf, 0]], device=device)
    labels = torch.tensor([1, -100, -100, -100], device=device)
    loss, gradient = cross_entropy.value_and_grad(logits, labels, wrt=0, label_smoothing=0.5)
    assert loss.item() == pytest.approx(math.log(2))
    assert gradient.tolist() == [[0.25, -0.25], *[[0, 0]] * 3]
    doubled = actop.activation(lambda z, y: 2 * cross_entropy(z, y, reduction="none"))
    losses, gradient = doubled.value_and_grad(logits, labels, wrt="z")
    assert (losses[1:].tolist(), gradient.tolist()) == ([0] * 3, [[1, -1], *[[0, 0]] * 3])


@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_of_no_rows_is_nan_as_in_torch(rows, device):
    logits, labels = torch.ones(rows, 3, device=device), torch.full((rows,), -100, device=device)
    loss, gradient = cross_entropy.value_and_grad(logits, labels, wrt="logits")
    assert loss.isnan()
    assert torch.equal(gradient, 0 * logits)
    assert cross_entropy(logits, labels, reduction="sum") == 0


def test_extreme_logits(device):
    logits = [[0, -math.inf, 0], [0, -math.inf, 0], [3e38, 0, 1e38], [-40, 0, -40]]
    logits, labels = (torch.tensor(each, device=device) for each in (logits, [0, 1, 2, 1]))
    loss, gradient = cross_entropy.value_and_grad(logits, labels, wrt=0, reduction="none")
    tiny = math.exp(-40)
    assert loss.tolist() == pytest.approx([math.log(2), math.inf, 2e38, 2 * tiny], 1e-6, 0)
    expected = [[-0.5, 0, 0.5], [0.5, -1, 0.5], [1, 0, -1], [tiny, -2 * tiny, tiny]]
    np.testing.assert_allclose(gradient.cpu(), expected, rtol=1e-6)


@pytest.mark.parametrize("classes", [10, 1000])
def test_within_the_bound(classes, device):
    logits, labels = batch((3000, classes), device=device)
    labels = labels.where(labels >= 0, logits.argmax(1))[:, None]
    logits[::2].scatter_add_(1, labels[::2], torch.full_like(logits[::2, :1], 20))
    gaps = logits.double() - logits.amax(1, True)
    others, own = gaps.exp().scatter(1, labels, 0), gaps.gather(1, labels)
    rest, lead = others.sum(1, True), -others.amax(1, True).log()
    exact_loss = torch.log1p(rest / own.exp())
    exact_gradient = others.scatter(1, labels, -rest) / (rest + own.exp())
    loss, gradient = cross_entropy.value_and_grad(logits, labels[:, 0], wrt=0, reduction="none")
    for found, exact, allowance in (
        (loss[:, None], exact_loss, lead),
        (gradient, exact_gradient, (-gaps).scatter(1, labels, lead)),
    ):
        ulp = 2 ** (exact.abs().log2().floor() - 23)
        assert ((found - exact).abs() / ulp - allowance).max() <= ROW_BOUND


def test_a_mean_of_halves_does_not_overflow(device):
    logits = torch.tensor([[0, 100.0]] * 5000, device=device).half()
    assert cross_entropy(logits, torch.zeros(5000, device=device).long()) == 100


@pytest.mark.parametrize("shape", [(2000, 10), (40, 5000), (2, 100_000)], ids=str)
def test_the_gradient_overwrites_the_logits_and_stores_nothing(shape):
    logits, labels = (each.numpy() for each in batch(shape))
    loss, gradient = cross_entropy.value_and_grad(logits, labels, wrt="logits")
    for call in (
        lambda z: cross_entropy.backward(1.0, z, labels, out=(z, None))[0],
        lambda z: cross_entropy.value_and_grad(z, labels, wrt="logits", out=z)[1],
    ):
        call(logits.copy())
        own = logits.copy()
        tracemalloc.start()
        assert call(own) is own
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < logits.nbytes / 5
        np.testing.assert_allclose(own, gradient, rtol=1e-6)
    assert cross_entropy.value_and_grad(logits, labels, wrt=0, out=(None, logits))[0] == loss


def test_autograd_saves_only_the_inputs():
    (logits, labels), saved = batch((4, 3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        cross_entropy(logits.requires_grad_(), labels).backward()
    assert [each.data_ptr() for each in saved] == [logits.data_ptr(), labels.data_ptr()]


def test_bits_do_not_depend_on_the_threads():
    (logits, labels), results = batch((30_000, 10)), []
    for when in ("never", "always"):
        with parallel(when):
            results.append(cross_entropy.value_and_grad(logits, labels, wrt="logits"))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_transform(reduction):
    logits, labels = batch((4, 3), dtype=torch.float64)
    options = {"reduction": reduction, "label_smoothing": 0.2}

    def loss(z, labels=labels, function=cross_entropy):
        return function(z, labels, **options).sin().sum()

    logits.requires_grad_()
    assert torch.autograd.gradcheck(loss, logits, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, logits)
    stacks = torch.stack([logits.detach(), -logits.detach()]), torch.stack([labels, labels.flip(0)])
    expected = torch.vmap(torch.func.grad(loss), (0, 0, None))(*stacks, F.cross_entropy)
    assert_close(torch.vmap(torch.func.grad(loss))(*stacks), expected)


def test_in_a_formula(device):
    def weighted(z, labels, w):
        return w * F.cross_entropy(z / 2, labels, reduction="none", label_smoothing=0.1)

    logits, labels = batch((6, 4, 3), 1, torch.float64, device)
    leaves = logits.requires_grad_(), torch.rand_like(logits[:, 0], requires_grad=True)
    own, expected = (
        f(leaves[0], labels, leaves[1]) for f in (actop.activation(weighted), weighted)
    )
    assert_close(own, expected)
    assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in (own, expected)))


@pytest.mark.parametrize("wrong", [3, -1, 2**32 + 1])
def test_a_label_out_of_range(wrong, device):
    logits, labels = torch.ones(3, 3, device=device), torch.tensor([0, wrong, -100], device=device)
    if device == "cpu":
        with pytest.raises(IndexError, match=f"labels has the index {wrong}, but a row has 3"):
            cross_entropy.value_and_grad(logits, labels, wrt="logits", out=logits)
        assert (logits == 1).all()
    else:
        loss, gradient = cross_entropy.value_and_grad(logits, labels, wrt=0, reduction="none")
        assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(40, 10), (3, 2000), (64, 33001)], ids=str)
def test_on_an_emulated_gpu(shape):
    logits, labels = (each.numpy() for each in batch(shape))
    found = NumpyOn(EmulatedGpu()).call(cross_entropy, "value_and_grad", [logits, labels])
    for pair in zip(found, cross_entropy.value_and_grad(logits, labels, wrt=0), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)


X, Y = np.ones((3, 4)), np.zeros(3, int)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cross_entropy(X, Y * 1.0), TypeError, "labels must hold integers, not float64"),
        (lambda: cross_entropy(X, X), TypeError, "labels must hold integers"),
        (lambda: cross_entropy(X, Y > 0), TypeError, "labels must hold integers"),
        (lambda: cross_entropy(X[0], 1.0), TypeError, "labels must hold integers"),
        (lambda: cross_entropy(X, Y[:1]), ValueError, r"labels has shape \(1,\), which is not one"),
        (lambda: cross_entropy(X, Y[:, None]), ValueError, "one index for each row"),
        (lambda: cross_entropy(X, Y, axis=2), ValueError, "axis 2 is out of range"),
        (lambda: cross_entropy(X, Y, axis=(0, 1)), TypeError, "must be an integer"),
        (lambda: cross_entropy(X, Y, reduction="all"), ValueError, "'mean', 'sum' or 'none'"),
        (lambda: cross_entropy(X, Y, label_smoothing=2), ValueError, "label_smoothing <= 1"),
        (lambda: cross_entropy.backward(Y, X, Y), ValueError, r"output's shape \(\)"),
        (lambda: cross_entropy.backward(1.0, X, Y, out=(X, X)), TypeError, "no gradient"),
        (lambda: actop.activation(lambda x, y: F.cross_entropy(x, y))(X, Y), TypeError, "'none'"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(2, 3), (2, 4, 3)])
def test_an_ignored_row_has_no_gradient_in_a_traced_graph(shape):
    logits, labels = torch.randn(shape), torch.zeros(shape[:-1], dtype=torch.int64)
    logits[1], labels[1] = torch.nan, -100
    inputs = logits.requires_grad_(), labels
    traced = torch.jit.trace(lambda *each: actop.cross_entropy(*each), inputs)
    found, expected = (
        torch.autograd.grad(f(*inputs), logits) for f in (traced, actop.cross_entropy)
    )
    torch.testing.assert_close(found, expected)
