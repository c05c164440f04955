"""Layouts, `out`, a growing cache, containers, and what is refused."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch

import actop
from actop.arrays import execute
from actop.launch import jit
from actop.ops.attention import blocks
from tests.attention import reference
from tests.attention.reference import alibi, assert_near, exact, normal, qkv
from tests.emulator import CompilingGpu, fenced
from tests.support import assert_planned_once, assert_same_bits, script

LAYOUTS = {
    "heads transposed": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "a slice": lambda x: np.pad(x, ((0, 0), (0, 0), (3, 9), (1, 2)))[:, :, 3:-9, 1:-2],
    "Fortran": np.asfortranarray,
    "matrices transposed": lambda x: x.swapaxes(2, 3).copy().swapaxes(2, 3),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other": lambda x: x.repeat(2, -1)[..., ::2],
    "swapped bytes": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "at a page's end": fenced,
}


@pytest.mark.parametrize("queries", [1, 35])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(rng, layout, queries):
    arrays = qkv(rng, queries, 45, 19, 21, batch=(2, 4), of_keys=(2, 2))
    dy, mask = normal(rng, (2, 4, queries, 21), (2, 1, queries, 45))
    y, backward = actop.attention.vjp(*arrays.values(), mask=mask, causal=True)
    own = list(map(layout, arrays.values()))
    other, other_backward = actop.attention.vjp(*own, mask=layout(mask), causal=True)
    for pair in zip((other, *other_backward(layout(dy))), (y, *backward(dy)), strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-5 * (queries == 1))
    if (out := layout(np.zeros_like(y))).flags.writeable:
        assert actop.attention(*arrays.values(), mask=mask, causal=True, out=out) is out
        np.testing.assert_array_equal(out, y)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("window", [None, 30])
def test_views_on_a_gpu(rng, library, window):
    send = (
        partial(torch.tensor, device="cuda")
        if library == "torch"
        else pytest.importorskip("cupy").array
    )
    q, cache, v = normal(rng, (2, 50, 4, 16), (2, 2, 90, 16), (2, 2, 16, 100))

    def views(q, cache, v):
        return q.swapaxes(1, 2), cache[:, :, 7:57], v[..., ::2].swapaxes(2, 3)

    expected = reference.attention(*views(*map(exact, (q, cache, v))), causal=True, window=window)
    for out in (None, send(q).swapaxes(1, 2)):
        y = actop.attention(*views(*map(send, (q, cache, v))), causal=True, window=window, out=out)
        assert_near(torch.as_tensor(y).numpy(force=True), expected)


@pytest.mark.parametrize("name", "qkv")
def test_out_may_be_an_input(kind, rng, name):
    arrays = {name: kind.send(x) for name, x in qkv(rng, 500, 500).items()}
    expected = kind.fetch(actop.attention(**arrays, window=300))
    assert actop.attention(**arrays, window=300, out=arrays[name]) is arrays[name]
    np.testing.assert_array_equal(kind.fetch(arrays[name]), expected)


def test_the_result_may_be_changed_before_the_backward(rng):
    arrays = qkv(rng, 20, 20).values()
    y, backward = actop.attention.vjp(*arrays)
    y += 1
    out = tuple(np.full_like(y, np.nan) for _ in range(3))
    assert all(a is b for a, b in zip(backward(2.0, out=out), out, strict=True))
    np.testing.assert_equal(out, actop.attention.backward(np.full_like(y, 2), *arrays))


def test_only_q_k_and_v_decide_the_dtype(rng):
    q, k, v = qkv(rng, 3, 5, dtype="f2").values()
    assert actop.attention(q, k, v, mask=np.zeros(5)).dtype == "f2"
    assert actop.attention(q, k.astype("f4"), v).dtype == "f4"
    lists = [[1, 2]], [[3, 0], [0, 1]], [[5], [7]]
    assert_near(
        actop.attention(*lists), reference.attention(*(exact(np.array(x, "f8")) for x in lists))
    )


def test_numbers_as_a_mask_and_a_further_input(rng):
    arrays = qkv(rng, 3, 5).values()
    assert not actop.attention(*arrays, mask=False).any()
    assert_same_bits(actop.attention(*arrays, mask=True), actop.attention(*arrays))
    _, backward = actop.attention.vjp(*arrays, score=partial(lambda s, t: s * t, t=1.5))
    t = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    reference.attention(*map(exact, arrays), score=lambda s: s * t).sum().backward()
    assert_near(np.asarray(backward(1.0, wrt="t")), t.grad)


def test_a_scale_that_float32_cannot_hold(rng):
    q, k, v = qkv(rng, 3, 5).values()
    y = actop.attention(q * np.float32(1e25), k * np.float32(1e25), v, scale=1e-50)
    assert_near(y, reference.attention(*map(exact, (q, k, v)), scale=1.0))


def test_a_further_input_that_float32_cannot_hold(rng):
    arrays, score = qkv(rng, 3, 5).values(), partial(lambda s, b: s * b / b, b=1e100)
    found = actop.attention.backward(1.0, *arrays, score=score)
    np.testing.assert_allclose(found[0], actop.attention.backward(1.0, *arrays)[0], atol=1e-6)


def test_a_second_call_takes_the_short_path(kind, rng):
    arrays = list(map(kind.send, qkv(rng, 20, 20).values()))
    assert_planned_once(lambda: actop.attention(*arrays, causal=True, score="tanh"))


CACHES = {
    "a slice": lambda x, n: x[:, :, :n],
    "joined anew": lambda x, n: x[:, :, :n].copy(),
    "joined by position": lambda x, n: LAYOUTS["heads transposed"](x[:, :, :n]),
    "transposed": lambda x, n: LAYOUTS["matrices transposed"](x[:, :, :n]),
}


@pytest.mark.parametrize("send", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("cut", CACHES.values(), ids=CACHES)
def test_a_growing_cache_is_planned_once_for_each_doubling(rng, monkeypatch, cut, send):
    q, k, v = qkv(rng, 1, 2100, batch=(2, 4), of_keys=(2, 2)).values()
    mask, slope = rng.random((2, 1, 1, 2100)) < 0.9, send(np.full((4, 1, 1), 0.01, "f4"))
    score, plans, plan_call = actop.activation(alibi), [], execute.plan_call
    monkeypatch.setattr(execute, "plan_call", lambda *args: plans.append(n) or plan_call(*args))
    execute.forget_plans()
    for n in [*range(2, 70), *range(1020, 1030), *range(2090, 2040, -7)]:
        arrays = [send(x) for x in (q, cut(k, n), cut(v, n), mask[..., :n].copy(), np.arange(n))]
        own = partial(score, i=n - 1, j=arrays[4], slope=slope)
        y = actop.attention(*arrays[:3], mask=arrays[3], causal=True, score=own)
        *wide, j = (exact(np.asarray(x)) for x in arrays)
        expected = reference.attention(
            *wide, score=alibi, i=n - 1, j=j, slope=exact(np.asarray(slope))
        )
        assert_near(np.asarray(y), expected)
        kernels = len(jit._addresses) if n == 2 else kernels  # noqa: F821
    assert plans == [2, 4, 8, 16, 32, 64, 1020, 1024, 2090]
    assert not any("attention" in str(key) for key in list(jit._addresses)[kernels:])


def test_a_grown_plan_refuses_what_a_new_one_would(rng):
    q, k, v = qkv(rng, 1, 60).values()
    actop.attention(q, k[:, :40], v[:, :40], mask=np.ones(40, bool))
    for keys, values, mask in ((41, 40, 41), (41, 41, 40)):
        with pytest.raises(ValueError, match="attention"):
            actop.attention(q, k[:, :keys], v[:, :values], mask=np.ones(mask, bool))


def test_a_grown_plan_gives_the_bits_of_a_new_one(rng):
    q, k, v = qkv(rng, 1, 4000).values()
    actop.attention(q, k[:, :2050], v[:, :2050])
    grown = actop.attention(q, k[:, :3999], v[:, :3999])
    execute.forget_plans()
    assert_same_bits(actop.attention(q, k[:, :3999], v[:, :3999]), grown)


@pytest.mark.proc
def test_memory_is_linear_in_the_length():
    script("""
        import numpy as np, actop

        def megabytes(name):
            return next(int(l.split()[1]) for l in open("/proc/self/status") if name in l) / 1024

        def train(x):
            y, backward = actop.attention.vjp(x, x, x, causal=True)
            return backward(y)

        x = np.random.default_rng(0).random((32768, 16), np.float32)
        train(x[:1000])
        open("/proc/self/clear_refs", "w").write("5")
        before = megabytes("VmRSS")
        train(x)
        assert megabytes("VmHWM") - before < 25
    """)


@pytest.mark.gpu
def test_a_gpus_scratch_is_bounded():
    x = torch.randn(32768, 64, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actop.attention(x, x, x, score="tanh").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 5 * 4 * blocks._MOST_SCORES


def test_the_gpus_kernels_compile(emulated, rng, monkeypatch):
    gpu = CompilingGpu()
    monkeypatch.setattr(actop.arrays.numpy_library.NUMPY, "backend", lambda arrays: gpu)
    arrays = qkv(rng, 9, 9, dtype="f2").values()
    with np.errstate(all="ignore"):  # nothing writes the scratch that NumPy multiplies
        actop.attention(*arrays, causal=True, score="tanh")
    assert any("Mender" in source.key for source in gpu.sources)


@pytest.mark.parametrize("of_keys", [(4, 6), (4, 2), (1, 1), ()])
def test_dask_arrays_are_cut_along_the_batch(rng, of_keys):
    da = pytest.importorskip("dask.array")
    q, k, v = qkv(rng, 10, 12, 8, 5, batch=(4, 6), of_keys=of_keys).values()
    options = {"mask": rng.random((4, 1, 1, 12)) < 0.8, "causal": True, "score": "tanh"}
    lazy = da.from_array(q, (2, 3, 4, 4)), da.from_array(k, 3), v
    y = actop.attention(*lazy, **options)
    assert y.numblocks[0] > 1
    assert y.numblocks[1:] == (1 if of_keys == (4, 2) else 2, 1, 1)
    np.testing.assert_array_equal(y.compute(), actop.attention(q, k, v, **options))
    with pytest.raises(TypeError, match="gradients take no Dask arrays"):
        actop.attention.vjp(*lazy)
    assert pickle.loads(pickle.dumps(actop.attention)) is actop.attention


def ones(*shapes):
    return [np.ones(shape, "f4") for shape in shapes]


FIT = ones((3, 4), (5, 4), (5, 2))


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        (ones(4, (5, 4), (5, 4)), {}, ValueError, r"q must be \(..., L, E\)"),
        (ones((3, 4), (5, 3), (5, 4)), {}, ValueError, r"k \(5, 3\)"),
        (ones((3, 4), (5, 4), (6, 4)), {}, ValueError, r"v \(6, 4\)"),
        (ones((6, 3, 4), (4, 5, 4), (4, 5, 4)), {}, ValueError, "must divide those of q"),
        (ones((2, 3, 4), (4, 5, 4), (4, 5, 4)), {}, ValueError, "must divide those of q"),
        (ones((2, 1, 3, 4), (3, 1, 5, 4), (5, 4)), {}, ValueError, "do not broadcast"),
        ([FIT[0].astype(complex), *FIT[1:]], {}, TypeError, "real numbers"),
        ([np.ma.masked_array(FIT[0]), *FIT[1:]], {}, TypeError, "masked array"),
        ([torch.ones(3, 4), *FIT[1:]], {}, TypeError, "k must be a tensor"),
        (FIT, {"mask": np.ones((2, 3, 5), bool)}, ValueError, "does not broadcast to the scores"),
        (FIT, {"mask": np.ones(5, int)}, TypeError, "could mean either"),
        (FIT, {"mask": 1}, TypeError, "could mean either"),
        (FIT, {"window": 0}, ValueError, "at least 1"),
        (FIT, {"window": 2.0}, TypeError, "must be an int"),
        (FIT, {"causal": "yes"}, TypeError, "True or False"),
        (FIT, {"scale": np.nan}, ValueError, "finite"),
        (FIT, {"scale": "1"}, TypeError, "real number"),
        (FIT, {"score": "softmax"}, TypeError, "score must be element-wise"),
        (FIT, {"score": 3}, TypeError, "score must be an operator"),
        (FIT, {"score": partial(reference.biased, bias=np.ones(4))}, ValueError, "score's bias"),
        (FIT, {"out": np.ones((3, 4), "f4")}, ValueError, r"shape \(3, 2\)"),
    ],
)
def test_refusals(arrays, options, error, message):
    with pytest.raises(error, match=message):
        actop.attention(*arrays, **options)


def test_refusals_of_the_backward():
    y, backward = actop.attention.vjp(*FIT, mask=np.ones(5, bool))
    with pytest.raises(TypeError, match="boolean mask has no gradient"):
        backward(y, wrt="mask")
    with pytest.raises(ValueError, match="dy must have the output's shape"):
        backward(y[0])
    with pytest.raises(ValueError, match="wrt must name some of q, k, v, mask"):
        backward(y, wrt="x")
