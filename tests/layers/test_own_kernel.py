"""actop's own CPU kernel: every method, at the edges of its tiles, panels and blocks of K."""

import numpy as np
import pytest

import actop
from actop.bench.sweep import parallel
from actop.kernels.product import cpu_steps, cpu_tiles
from actop.launch.cpu.processor import processor
from tests.embedding.reference import fenced
from tests.layers.reference import assert_product, draw
from tests.support import assert_same_bits, script

pytestmark = pytest.mark.skipif(not processor().has_fma, reason="BLAS makes all products here")


@pytest.fixture
def schemes(monkeypatch):
    """Those of the products planned from now on."""
    schemes, address = [], cpu_tiles.Product.address
    monkeypatch.setattr(
        cpu_tiles.Product, "address", lambda k, s: schemes.append(s) or address(k, s)
    )
    return schemes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_edges(rng, dtype, schemes):
    rows, terms = [1, 2, 3, 5, 7, 16, 17, 50, 391], [1, 5, 16, 35, 129, 770, 1601]
    for _ in range(120):
        m, k, n = rng.choice(rows), rng.choice(terms), rng.choice([2, 31, 64, 65, 150])
        x, w, bias, out = map(fenced, draw(rng, dtype, (m, k), (n, k), (n,), (m, n)))
        own = rng.choice([np.asarray, lambda w: fenced(w.T).T, lambda w: w.repeat(2, 1)[:, ::2]])(w)
        actop.linear(x, own, bias, out=out)
        assert_product(out, x, w.T, lambda z, bias=bias: z + bias)
    assert {scheme.packing for scheme in schemes} == set(cpu_tiles.Packing)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_several_panels_and_a_transposed_a(rng, dtype, schemes):
    for _ in range(40):
        m, k, n = (rng.choice(each) for each in ([7, 48, 101, 803], [3, 385, 1601], [5, 70, 701]))
        a, b, residual, out = map(fenced, draw(rng, dtype, (k, m), (k, n), (m, n), (m, n)))
        own = rng.choice([np.asarray, lambda b: fenced(b.T).T])(b)
        actop.set_num_threads(rng.choice([1, 2**20]))
        actop.linear(a.T, own.T, residual=residual, out=out)
        assert_product(out, a.T, b, lambda z, residual=residual: z + residual)
        assert_product(actop.matmul(a.T.copy(), own), a.T, b)
    assert {(each.packs_a, each.has_panels) for each in schemes} >= {(1, 1), (1, 0), (0, 1)}


def test_a_long_sum_keeps_its_digits(schemes):
    """In one chain of additions, these would be off by 2e-4."""
    x = np.full((30_000, 40), 0.1, np.float32)
    for a in (x.T, x.T.copy()):
        np.testing.assert_allclose(actop.matmul(a, np.ones_like(x)), 3000, rtol=2e-5)
    assert len(schemes) == 2


def test_bits_do_not_depend_on_the_threads_or_on_vjp(rng, parallel_launches):
    x, w, bias = draw(rng, np.float32, (500, 900), (200, 900), (200,))
    with parallel("always"):
        y = actop.linear(x, w, bias, activation="silu")
    assert parallel_launches
    assert_same_bits(actop.linear.vjp(x, w, bias, activation="silu")[0], y)
    actop.set_num_threads(1)
    assert_same_bits(actop.linear(x[:-1], w, bias, activation="silu"), y[:-1])


def test_special_values_stay_in_their_rows_and_columns():
    for rows in (3, 40):
        x, w = np.ones((rows, 130), "f4"), np.ones((70, 130), "f4")
        x[-1, -1], w[-1, 0], x[0], w[0] = np.inf, np.nan, 2.0**-130, 2.0**100
        np.testing.assert_array_equal(actop.linear(x, w)[:, [0, -1]], (x @ w.T)[:, [0, -1]])
        assert (actop.linear(x, w)[1:-1, 1:-1] == 130).all()


def test_blas_gives_the_same(rng, monkeypatch, schemes):
    monkeypatch.setattr(cpu_steps, "wins", lambda *_: False)
    for dtype in (np.float16, np.float32):
        x, w, bias, out = draw(rng, dtype, (2, 41, 43), (47, 43), (47,), (2, 41, 47))
        for given in (None, out):
            y = actop.linear(x, w, bias, activation="tanh", out=given)
            assert_product(y, x, w.T, lambda z, bias=bias: np.tanh(z + bias))
    assert not schemes


@pytest.mark.x86
@pytest.mark.skipif(processor().vector_bytes < 64, reason="the other tests cover AVX2 here")
def test_avx2():
    script(
        """
        import numpy as np, actop
        rng = np.random.default_rng(0)
        for m, n in (1, 21), (7, 21), (40, 21), (40, 5):
            x, w = rng.random((m, 803), "f4"), rng.random((n, 803), "f4")
            np.testing.assert_allclose(actop.linear(x, w, w[:, 0]), x @ w.T + w[:, 0], 1e-5)
        """,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c",
    )
