"""Formulas that index or unpack an input, or gather by one."""

import pickle
import tracemalloc

import numba
import numpy as np
import pytest
import torch

import actop
from actop.launch.kernel import Access
from perf.harness import peak_gpu_bytes
from tests.emulator import EmulatedGpu, NumpyOn
from tests.support import assert_as_undecorated, script

assert_close = torch.testing.assert_close


@actop.activation
def decay(t, p):
    height, rate, floor = p
    return height * np.exp(-rate * t) + floor


def kernel_sum(x, y, b):
    d2 = sum((x[:, None, d] - y[:, d]) ** 2 for d in range(3))
    return (b / (1 + d2)).sum(axis=-1)


def nested(x, p):
    (a, b), (c, _) = p
    return a * x * x + b * x + c + len(p)


CASES = {
    "elements": (lambda t, p: p[0] * t**2 + p[-1] * p[2], (5,), (4,)),
    "one element twice": (lambda t, p: p[0] * p[-2] * p[1:][0] * t, (5,), (2,)),
    "overlapping slices": (lambda x: (x[1:] - x[:-1]) ** 2 * x[0], (6, 2)),
    "steps": (lambda x: x[..., ::2] * x[..., 1::2], (3, 8)),
    "whole and in part": (lambda x: x * x[:, :1] * x[None, 1], (3, 4)),
    "nested unpacking": (nested, (4,), (2, 2)),
    "iteration": (lambda x, p: sum(q * x**k for k, q in enumerate(reversed(p))), (4,), (3, 4)),
    "pairs": (kernel_sum, (4, 3), (5, 3), (5,)),
    "pairs of one array": (lambda x: ((x[:, None] - x[None, :]) ** 4).sum(), (5,)),
    "a penalty": (lambda t, p: ((t - p[0] * p[1]) ** 2).sum() + (p * p).sum(), (5,), (3,)),
    "an empty slice": (lambda x: x[9:].sum() + x[0] ** 2, (4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_as_the_undecorated_function(name, device):
    formula, *shapes = CASES[name]
    assert_as_undecorated(formula, *(torch.randn(s, device=device).double() for s in shapes))


def test_a_formula_is_traced_once_for_each_length(rng):
    runs = []

    def formula(x, p):
        runs.append(len(p))
        return np.polyval(p, x)

    operator, x = actop.activation(formula), rng.normal(size=7)
    for p in [rng.normal(size=n) for n in (3, 1, 3, 64, 1, 3)]:
        np.testing.assert_allclose(operator(x, p), np.polyval(p, x))
        np.testing.assert_allclose(operator(p=list(p), x=x), np.polyval(p, x))
    assert runs == [3]  # the later ones ran on the frozen copy, which has a list of its own
    np.testing.assert_allclose(operator.backward(1.0, x, p, wrt="p"), np.vander(x, 3).sum(0))


def test_the_first_call_freezes_it_for_other_lengths():
    factor = [2.0]
    operator = actop.activation(lambda p: sum(p) * factor[0])
    assert operator([1, 1]) == 4
    factor[0] = 5.0
    assert operator([1, 1, 1]) == 6


def test_every_output_has_the_shape_of_all_that_is_read():
    operator = actop.activation(lambda t, p, *, uses=True: (t, p[0]) if uses or p[0] is None else t)
    assert [y.tolist() for y in operator(np.zeros(3), [7, 8])] == [[0, 0, 0], [7, 7, 7]]
    assert operator(np.zeros(3), [7, 8], uses=False).shape == (3,)


def test_inside_another_formula(rng):
    t, p = rng.normal(size=5), rng.normal(size=(2, 3))
    both = actop.activation(lambda t, p: decay(t, p[0]) * decay.grad("t")(t, p[1]))
    slope = -p[1, 0] * p[1, 1] * np.exp(-p[1, 1] * t)
    np.testing.assert_allclose(both(t, p), (p[0, 0] * np.exp(-p[0, 1] * t) + p[0, 2]) * slope)


def test_any_layout_and_out(rng):
    x, operator = rng.normal(size=(6, 5)), actop.activation(lambda x: x[:0:-1, 1:] * x[1:, :-1])
    expected, dx = x[:0:-1, 1:] * x[1:, :-1], operator.backward(1.0, x)
    for same in (np.asfortranarray(x), x.astype(">f8"), x[::-1].copy()[::-1]):
        assert np.array_equal(operator(same), expected)
        assert np.array_equal(operator.backward(1.0, same), dx)
    own, other = x.copy(), x.copy()
    assert np.array_equal(operator(own, out=own[1:, 1:]), expected)
    assert np.array_equal(operator.backward(1.0, other, out=other), dx)
    np.testing.assert_allclose(operator.backward(1.0, x, out=x.copy(), accumulate=True), x + dx)
    t, p = np.ones(4), np.array([1.0, 0, 5, 9])
    first = actop.activation(lambda t, p: p[0] * t)
    assert first.backward(1.0, t, p, wrt="p", out=p.copy()).tolist() == [4, 0, 0, 0]
    assert first.backward(1.0, t, p, wrt="p", out=p, accumulate=True).tolist() == [5, 0, 5, 9]


def test_an_element_promotes_as_in_its_library():
    t, p = np.ones(3, np.float32), np.ones(3)
    assert decay(t, p).dtype == (p[0] * t).dtype
    t, p = torch.from_numpy(t), torch.from_numpy(p)
    assert decay(t, p).dtype == torch.vmap(decay, (0, None))(t[None], p).dtype == (p[0] * t).dtype
    assert decay.backward(1.0, t, p, wrt="p").dtype == p.dtype


def test_a_pickle_serves_other_lengths(tmp_path):
    operator = actop.activation(lambda x, p: np.polyval(p, x[1:]))
    operator([1, 2], [1, 0])
    (path := tmp_path / "operator").write_bytes(pickle.dumps(operator))
    text = script(f"""
        import pathlib, pickle
        operator = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
        print(operator([0, 3], [1, 0]), operator([0, 3], [1, 0, 0]))
    """).stdout
    assert text.split() == ["[3.]", "[9.]"]


def test_pairs_take_no_memory_of_their_own(rng, kernels):
    operator, (x, y) = actop.activation(kernel_sum), rng.normal(size=(2, 3000, 3))
    calls = lambda: (operator(x, y, y[:, 0]), operator.backward(1.0, x, y, y[:, 0]))  # noqa: E731
    calls()
    tracemalloc.start()
    calls()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2
    heavy = [kernel for kernel in kernels if len(kernel.program.nodes()) > 10]
    assert heavy
    assert not any(
        k.operands[i].access is Access.STRIDED for k in heavy for i in k.varying_inputs()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [2000, 30_000])
def test_nor_on_a_gpu(columns):
    x, y = torch.randn(10**9 // columns, 3, device="cuda"), torch.randn(columns, 3, device="cuda")
    gradients = []
    peak = peak_gpu_bytes(
        lambda: gradients.extend(actop.activation(kernel_sum).backward(1.0, x, y, y[:, 0]))
    )
    assert peak < 50 * 2**20
    expected = (1 / (1 + torch.cdist(x.double(), y[:9].double()) ** 2)).sum(0)
    assert_close(gradients[2][:9].double(), expected, rtol=1e-4, atol=0)


def test_a_small_strided_input_is_copied_once(rng, kernels):
    x, points = rng.normal(size=(200, 1)), rng.normal(size=(300, 3))
    assert np.array_equal(actop.activation(lambda x, y: x - y)(x, points[:, 1]), x - points[:, 1])
    assert kernels[-1].operands[1].access is Access.CONTIGUOUS


@actop.activation
def picked(z, index, *, axis=-1):
    return np.take_along_axis(z * z, index, axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((37, 10), 1), ((9, 400), 1), ((40, 21), 0), ((2, 70001), 1), ((3, 5, 7), 1), ((600, 900), 0)],
    ids=str,
)
def test_a_gather(shape, axis, device):
    z = torch.randn(shape, device=device, requires_grad=True)
    index = torch.randint_like(z.narrow(axis, 0, 1), -shape[axis], shape[axis], dtype=torch.int32)
    expected = (z * z).gather(axis, index.long() % shape[axis])
    assert torch.equal(picked(z, index, axis=axis), expected)
    dz, none = picked.backward(1.0, z.detach(), index, axis=axis)
    assert none is None
    assert torch.equal(dz, *torch.autograd.grad(expected.sum(), z))


def test_torchs_idiom_for_a_gather(device):
    def nll(z, labels):
        return -torch.log_softmax(z, 1).gather(1, labels.unsqueeze(1)).squeeze(1)

    z, labels = torch.randn(4, 3, device=device).double(), torch.tensor([0, 2, 1, 1], device=device)
    assert_as_undecorated(nll, z, labels)


def test_an_index_stays_exact_and_does_not_promote():
    z = np.zeros((1, 5000), np.float16)
    z[0, 4097] = 3
    assert picked(z, np.array([[4097]])).tolist() == [[9]]
    assert picked(z, np.array([[4097]])).dtype == np.float16
    z = np.zeros(2**24 + 2, np.float16)
    z[-1] = 3
    assert [picked(z, np.array([2**24 + k])).item() for k in (0, 1)] == [0, 9]


def test_what_a_gather_passes_over_does_not_reach_it():
    z, index = np.array([[np.nan, 2, np.inf]]), np.array([[1]], np.uint8)
    assert picked(z, index).tolist() == [[4]]
    assert picked.backward(1.0, z, index, wrt="z").tolist() == [[0, 4, 0]]


@pytest.mark.parametrize("wrong", [3, -4, 2**32, 2**63 - 1])
def test_an_index_out_of_range_is_refused_before_any_write(wrong):
    z, index = np.ones((2, 3), np.float32), np.array([[0], [0]])
    picked.backward(1.0, z, index, wrt="z", out=(out := np.ones_like(z)))
    index[1], out[:] = wrong, 7
    with pytest.raises(IndexError, match=f"index has the index {wrong}, but a row has 3"):
        picked.backward(1.0, z, index, wrt="z", out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(("shape", "axis"), [((5, 6), 1), ((3, 600), 1), ((6, 40), 0)], ids=str)
def test_on_an_emulated_gpu_such_a_row_is_nan(shape, axis, rng):
    z, emulate = rng.normal(size=shape).astype(np.float32), NumpyOn(EmulatedGpu()).call
    index = rng.integers(-shape[axis], shape[axis], z.sum(axis, keepdims=True).shape)
    expected, dz = picked(z, index, axis=axis), picked.backward(1.0, z, index, axis=axis)[0]
    index[0, 0], expected[0, 0] = 10**12, np.nan
    np.moveaxis(dz, axis, -1)[0] = np.nan
    np.testing.assert_array_equal(emulate(picked, "forward", [z, index], axis=axis), expected)
    np.testing.assert_array_equal(emulate(picked, "backward", [1.0, z, index], axis=axis), dz)


X, P = np.ones((3, 4)), np.ones(3)


def with_derivative():
    operator = actop.activation(lambda x: x[0])
    operator.derivative(lambda x: 1)
    return operator


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: actop.activation(lambda x: (2 * x)[0])(X), TypeError, "index the input"),
        (lambda: actop.activation(lambda x: sum(x + 1))(X), TypeError, "index the input"),
        (lambda: actop.activation(lambda x, *, k=1.0: k[0])(X), TypeError, "index the input"),
        (lambda: actop.activation(lambda t, p: decay(t, -p))(X, P), TypeError, "index the input"),
        (lambda: actop.activation(lambda x: x[x > 0])(X), TypeError, "np.where"),
        (lambda: actop.activation(lambda x: x[[0, 1]])(X), TypeError, "constant ints"),
        (lambda: actop.activation(lambda x: x[:, 4])(X), IndexError, r"\(3, 4\), so the index 4"),
        (lambda: actop.activation(lambda x: x[0, 0, 0])(X), IndexError, "too few axes"),
        (lambda: actop.activation(lambda x: x[1:] + x)(X), ValueError, "do not broadcast"),
        (lambda: decay(X, np.ones(4)), ValueError, "too many values to unpack"),
        (lambda: decay(X, np.ones(65)), ValueError, "at most 64, not 65"),
        (lambda: decay(X, 1.0), TypeError, "too few axes"),
        (lambda: decay.grad("p")(X, P), TypeError, "use jacobian"),
        (lambda: with_derivative()(X), TypeError, "indexes an input"),
        (lambda: actop.linear(X, X, activation=lambda x: x[0]), TypeError, "element-wise"),
        (lambda: numba.njit(lambda t: decay(t, t))(P), numba.TypingError, "called directly"),
        (lambda: picked(X, np.zeros((3, 1))), TypeError, "must hold integers, not float64"),
        (lambda: picked(X, np.zeros((3, 2), int)), ValueError, "one index for each row"),
        (lambda: picked(X, np.zeros(3, int)), ValueError, "one index for each row"),
        (lambda: picked.backward(1.0, X, X, wrt="index"), ValueError, "has no gradient"),
        (
            lambda: actop.activation(lambda x, i: np.take_along_axis(x, i + 1, 1))(X, X),
            TypeError,
            "must be an integer input",
        ),
        (
            lambda: actop.activation(lambda x, i: torch.gather(x, 1, i))(X, np.array([[-1]] * 3)),
            IndexError,
            "index -1",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
