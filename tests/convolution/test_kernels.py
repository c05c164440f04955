"""actop's own kernels and the FFT, forward and backward, against the plain reference."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import actop
from actop.kernels.convolution import cpu_blocks, cpu_forward, gpu_steps
from actop.kernels.convolution.cpu_tiles import Lanes
from actop.kernels.convolution.geometry import Phase
from actop.launch.cpu.processor import processor
from actop.launch.cuda import compiler
from actop.ops.convolution import phases, spectral
from tests.convolution import emulated
from tests.convolution.reference import Case, last
from tests.embedding.reference import fenced
from tests.emulator import CompilingGpu, EmulatedGpu
from tests.layers.conftest import Kind
from tests.layers.reference import FLOATS, draw, silu, wide
from tests.support import assert_planned_once, assert_same_bits, script


def _check(backend, case, rng, dtype=np.float32, turn=(np.asarray,) * 3, method="direct"):
    """`turn` lays out x, the weight and dy. On the host, each ends at an unreadable page."""
    x, weight, bias = case.arrays(rng, dtype)

    def send(array, form=np.asarray):
        own = (
            fenced(np.moveaxis(array, 1, 3).copy()).transpose(0, 3, 1, 2)
            if form is last
            else form(fenced(array))
        )
        return backend.send(own)

    arrays, options = (send(x, turn[0]), send(weight, turn[1])), case.options | {"method": method}
    y = backend.fetch(actop.conv2d(*arrays, send(bias), **options))
    assert y.dtype == dtype
    case.assert_result(y, x, weight, lambda z: z + wide(bias)[:, None, None], 1, method == "fft")
    (dy,) = draw(rng, dtype, y.shape)
    found = actop.conv2d.backward(send(dy, turn[2]), *arrays, wrt=("x", "weight"), **options)
    found = list(map(backend.fetch, found))
    assert {gradient.dtype for gradient in found} == {np.dtype(dtype)}
    case.assert_gradients(found, dy, x, weight, method == "fft")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_geometries(backend, rng, dtype):
    is_slow = backend.name == "emulated"
    for _ in range(4 if is_slow else 50 if backend.name == "numpy" else 14):
        case = Case.random(rng, (1, 3, 9, 40), (0, 2, 7)) if is_slow else Case.random(rng)
        _check(backend, case, rng, dtype, rng.choice([np.asarray, last], 3))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_halves_are_rounded_once(backend, rng, dtype):
    for form, case in [
        (np.asarray, Case((2, 9, 6, 20), (34, 9, 3, 3), padding=(1, 1))),
        (last, Case((2, 20, 7, 7), (20, 1, 3, 3), stride=(2, 2), groups=20)),
    ]:
        _check(backend, case, rng, dtype, (form,) * 3)


@pytest.mark.parametrize("form", [np.asarray, last])
def test_long_sums_and_many_tiles(backend, rng, form):
    cases = [Case((2, 300, 4, 4), (70, 300, 3, 3)), Case((3, 2, 22, 21), (64, 2, 1, 1))]
    cases += [Case((4, 3, 20, 20), (3, 1, 3, 3), groups=3)]
    if backend.name != "emulated":
        cases += [Case((1, 2, 140, 150), (3, 2, 128, 128)), Case((2, 20, 33, 18), (33, 20, 16, 16))]
        cases += [Case((1, 3, 4, 9000), (40, 3, 3, 3), padding=(1, 1))]
        cases += [Case((2, 40, 60, 60), (300, 40, 2, 2)), Case((700, 5, 3, 3), (20, 5, 3, 3))]
    for case in cases:
        _check(backend, case, rng, turn=(form, np.asarray, form))


def test_the_images_gradient_in_bands(backend, rng, monkeypatch):
    cut, bands = [], Phase.bands
    monkeypatch.setattr(Phase, "bands", lambda *given: cut.append(given) or bands(*given))
    monkeypatch.setattr(phases, "_LEAST_PART", 0)
    monkeypatch.setattr(phases, "_BANDS", (1, 3))
    cases = [Case((2, 3, 6, 9), (4, 3, 4, 8))]
    cases += [Case.random(rng) for _ in range({"numpy": 25, "emulated": 0}.get(backend.name, 4))]
    for case in cases:
        _check(backend, case, rng, turn=rng.choice([np.asarray, last], 3))
    assert len(cut) > len(cases) / 2


def test_every_way_through_the_cpus_kernel(rng, monkeypatch):
    """With blocks so small that every axis is cut."""
    schemes, address = set(), cpu_forward.address
    monkeypatch.setattr(cpu_forward, "address", lambda k, s: schemes.add(s) or address(k, s))
    monkeypatch.setattr(cpu_blocks, "MOST_PATCH", 2048)
    monkeypatch.setattr(cpu_blocks, "MOST_SUMS", 4096)
    cycles = cpu_blocks.Choice.cycles
    for shuns_pixels in (False, True):

        def biased(choice, *rest, shuns_pixels=shuns_pixels):
            return cycles(choice, *rest) * 1e6 ** ((choice.lanes is Lanes.PIXELS) == shuns_pixels)

        monkeypatch.setattr(cpu_blocks.Choice, "cycles", biased)
        for _ in range(30):
            case = Case.random(rng)
            x, weight, _ = case.arrays(rng)
            x, out = (
                rng.choice([np.asarray, last])(a)
                for a in (x, case.sums(x, weight).astype("f4") * np.nan)
            )
            case.assert_result(actop.conv2d(x, weight, out=out, **case.options), x, weight)
    assert len(schemes) == 2 * len(Lanes)


def test_the_epilogue_meets_each_finished_sum_once(backend, rng):
    cases = [Case((2, 40, 5, 6), (20, 40, 3, 3)), Case((2, 4, 8, 7), (4, 1, 1, 1), groups=4)]
    for case, form in zip(
        [*cases, Case((2, 3, 9, 9), (10, 3, 1, 1))], [np.asarray, last, last], strict=True
    ):
        x, weight, bias = case.arrays(rng)
        shape = case.sums(x, weight).shape
        residual, up = draw(rng, np.float32, shape, (shape[2], 1))
        given = list(map(backend.send, (form(x), weight, bias, residual, up)))
        gate = partial(actop.swiglu, up=given[4])
        y = actop.conv2d(*given[:3], residual=given[3], activation=gate, **case.options)
        added = wide(bias)[:, None, None] + residual
        case.assert_result(backend.fetch(y), x, weight, lambda z: silu(z + added) * up, 16)  # noqa: B023


def test_special_values_stay_in_their_windows(backend):
    for outputs, form in [(1, np.asarray), (5, np.asarray), (40, last)]:
        x, weight = np.ones((2, 3, 6, 7), "f4"), np.ones((outputs, 3, 3, 2), "f4")
        x[0, 2, -1, -1], x[1, 0, 2, 0] = np.inf, np.nan
        y = backend.fetch(actop.conv2d(backend.send(form(x)), backend.send(weight)))
        np.testing.assert_array_equal(y, Case(x.shape, weight.shape).sums(x, weight))


def test_a_batch_of_one_uses_the_threads_and_they_change_no_bit(rng, parallel_launches):
    x, weight, bias = Case((1, 64, 56, 56), (64, 64, 3, 3)).arrays(rng)
    y = actop.conv2d(x, weight, bias, activation="silu")
    assert parallel_launches
    same, backward = actop.conv2d.vjp(x, weight, bias, activation="silu")
    assert_same_bits(same, y)
    gradients = backward(y)
    actop.set_num_threads(1)
    assert_same_bits(actop.conv2d(last(x), weight, bias, activation="silu").copy(), y)
    for pair in zip(
        actop.conv2d.backward(y, x, weight, bias, activation="silu"), gradients, strict=True
    ):
        assert_same_bits(*pair)


def test_a_second_call_is_not_checked_again(rng):
    call = partial(actop.conv2d, *Case((1, 2, 5, 5), (3, 2, 3, 3)).arrays(rng), activation="relu")
    assert_planned_once(call)


@pytest.mark.parametrize("scratch", [2**27, 2**15])
def test_fft(kind, rng, scratch, monkeypatch):
    monkeypatch.setattr(spectral, "_CPU_SCRATCH", scratch)
    monkeypatch.setattr(spectral, "_GPU_SCRATCH", scratch)
    for dtype in [*FLOATS, *FLOATS[2:] * 3]:
        _check(kind, Case.random(rng, (1, 2, 5), (0, 1, 6, 20)), rng, dtype, method="fft")


def test_fft_of_a_large_filter_stays_within_its_scratch(rng, monkeypatch):
    case = Case((6, 3, 300, 300), (3, 3, 40, 40), padding=(2, 2))
    monkeypatch.setattr(spectral, "_CPU_SCRATCH", 2**21)
    x, weight, _ = case.arrays(rng)
    call = partial(actop.conv2d, x, weight, padding=2, out=actop.conv2d(x, weight, padding=2))
    direct = call().copy()
    call(method="fft")
    tracemalloc.start()
    y = call(method="fft")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 < x.nbytes
    assert abs(y - direct).max() < 1e-5 * abs(direct).max()


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_the_gpus_kernels_compile(capability, rng, monkeypatch):
    emulated.install(monkeypatch, gpu := CompilingGpu(capability))
    for dtype, outputs in zip(FLOATS, (1, 3, 32, 64), strict=True):
        x, weight, bias = Case((1, 8, 5, 5), (outputs, 8, 3, 3)).arrays(rng, dtype)
        actop.conv2d(last(x) if outputs > 3 else x, weight, bias, padding=1, activation="gelu")
    assert len(gpu.sources) == 4
    monkeypatch.setattr(gpu_steps, "CHAIN", 1)
    actop.conv2d.backward(1.0, x.astype("f4"), weight.astype("f4"), wrt="weight")
    long = next(source for source in gpu.sources if "is_long=True" in source.key)
    assert "ld.local" in compiler.ptx(long, capability)  # in registers, the reserve would spill


@pytest.mark.gpu
def test_a_graph_captures_a_cupy_convolution(rng):
    cupy, case = pytest.importorskip("cupy"), Case((8, 3, 30, 30), (16, 3, 3, 3))
    x, weight, _ = case.arrays(rng)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays, out = list(map(cupy.asarray, (x, weight))), cupy.empty((8, 16, 28, 28), "f4")
        stream.begin_capture()
        actop.conv2d(*arrays, out=out)
        stream.end_capture().launch(stream)
        case.assert_result(out.get(), x, weight)


@pytest.mark.x86
@pytest.mark.skipif(processor().vector_bytes < 64, reason="the other tests cover AVX2 here")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", "+sse2"])
def test_narrower_vectors(features):
    script(
        """
        import numpy as np, actop
        from tests.convolution.reference import Case, last
        rng = np.random.default_rng(0)
        for form in (np.asarray, last) * 4:
            case = Case.random(rng)
            x, weight, _ = case.arrays(rng)
            y, backward = actop.conv2d.vjp(form(x), weight, **case.options)
            case.assert_result(y, x, weight)
            case.assert_gradients(backward(y)[:2], y, x, weight)
        """,
        NUMBA_CPU_NAME="haswell" if "avx" in features else "x86-64",
        NUMBA_CPU_FEATURES=features,
    )


@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "groups"),
    [
        ((3, 1, 1000, 1000), 1, 3, 1),
        ((12, 4, 500, 500), 4, 3, 4),
        ((1, 1, 64, 2**13), 3200, 1, 1),  # so many filters that the pixels are not split
    ],
)
@pytest.mark.parametrize("term", [0.1, 0.7, np.inf])
def test_a_weights_gradient_over_many_equal_terms(kind, shape, outputs, taps, groups, term):
    if kind.name == "cuda":
        pytest.skip("cuDNN sums these")
    _check_equal_terms(kind, shape, outputs, taps, groups, term)


@pytest.mark.parametrize(("shape", "taps"), [((256, 1, 5, 5), 3), ((500_000, 1, 1, 1), 1)])
@pytest.mark.parametrize("term", [0.1, 0.7])
def test_the_same_by_fft(kind, shape, taps, term):
    _check_equal_terms(kind, shape, 1, taps, 1, term, method="fft")


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("term", [0.1, np.inf])
def test_a_gpu_sums_each_split_in_blocks(monkeypatch, outputs, term):
    emulated.install(monkeypatch, EmulatedGpu())
    for name in ("_SPLITS", "_PLAIN_SPLITS"):
        monkeypatch.setattr(gpu_steps, name, [(1, 1)])
    _check_equal_terms(
        Kind("emulated", np.asarray, np.asarray), (1, 1, 7, 999), outputs, 1, 1, term
    )


def _check_equal_terms(kind, shape, outputs, taps, groups, term, **options):
    weight = np.ones((outputs, shape[1] // groups, taps, taps), np.float32)
    x, pixels = np.full(shape, term, np.float32), [side - taps + 1 for side in shape[2:]]
    arrays = map(kind.send, (np.ones((), np.float32), x, weight))
    found = kind.fetch(actop.conv2d.backward(*arrays, groups=groups, wrt="weight", **options))
    np.testing.assert_allclose(found, float(x.flat[0]) * shape[0] * np.prod(pixels), rtol=1e-5)
