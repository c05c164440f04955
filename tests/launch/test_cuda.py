"""Streams, graphs, threads and the three kinds of GPU array."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import actop
from actop.launch.cuda import compiler
from tests.support import python_frames, script

pytestmark = pytest.mark.gpu
HOST = np.linspace(-4, 4, 6000, dtype=np.float32).reshape(60, 100)


def test_runs_on_the_current_stream():
    x = torch.zeros(2**20, device="cuda")
    actop.relu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = actop.relu(x.fill_(3))
        assert y.min() == 3


def test_graph_capture_even_of_a_first_call():
    fresh = actop.activation(lambda x, w: np.tanh(x * w) + 0.125)
    x, w = torch.randn(300, 700, device="cuda"), torch.randn(700, device="cuda")
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # torch fails the capture if another test's graph is collected during it
    with torch.cuda.graph(graph):
        y, (_, dw), leaky = fresh(x, w), fresh.backward(x, x, w), actop.prelu(x, 0.5)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.tanh(x * w) + 0.125)
    torch.testing.assert_close(dw, (x * x / torch.cosh(x * w) ** 2).sum(0))
    torch.testing.assert_close(leaky, torch.where(x > 0, x, x / 2))


def test_from_threads_that_have_no_context():
    fresh, x = actop.activation(lambda x: x * 3 + 0.25), torch.arange(1000.0, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda out: fresh(x, out=out), torch.empty(16, 1000, device="cuda"))
        )
    assert all(torch.equal(y, x * 3 + 0.25) for y in results)


def test_nothing_is_copied_between_devices():
    x = torch.ones(3, device="cuda")
    with pytest.raises(ValueError, match="share a device"):
        actop.glu(x, x.cpu())
    with pytest.raises(ValueError, match="share a device"):
        actop.relu(x, out=x.cpu())
    with pytest.raises(TypeError, match="up must be a tensor"):
        actop.glu(x, np.ones(3))


def test_memory_is_the_result_alone():
    x = torch.randn(4096, 2048, device="cuda")
    for call, most in (
        (lambda: actop.gelu(x), 1),
        (lambda: actop.gelu(x, out=x), 0),
        (lambda: actop.prelu.backward(x, x, x[0]), 1.2),
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        assert torch.cuda.max_memory_allocated() - before <= most * x.nbytes


@pytest.fixture(params=["cupy", "numba"])
def library(request):
    """(to the device, to the host)"""
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy.asarray, cupy.asnumpy
    return compiler.load_numba_cuda().to_device, lambda array: array.copy_to_host()


def test_other_gpu_arrays(library):
    send, fetch = library
    x, close = send(HOST), np.testing.assert_allclose
    assert type(actop.tanh(x)) is type(x)
    close(fetch(actop.tanh(x)), np.tanh(HOST), rtol=1e-6)
    close(fetch(actop.tanh(x[::2, 3:50])), np.tanh(HOST[::2, 3:50]), rtol=1e-6)
    close(fetch(actop.prelu(x, 0.5)), np.where(HOST > 0, HOST, HOST / 2))
    _, dweight = actop.prelu.backward(x, x, send(HOST[0].copy()))
    close(fetch(dweight), (HOST.clip(None, 0) ** 2).sum(0), rtol=1e-6)
    fortran = actop.relu(send(np.asfortranarray(HOST)))
    assert fortran.strides == (4, 240)
    assert actop.relu(send(HOST[:0])).shape == (0, 100)


def test_other_gpu_arrays_are_planned_once(library):
    send, fetch = library
    product = actop.activation(lambda x, weight: x * weight)
    for weight in (0.5, HOST[0], HOST[0] > -3.9):
        for rows, is_planned in ((56, True), (57, False), (60, False)):
            x, other = send(HOST[:rows]), send(weight) if np.ndim(weight) else weight
            assert ("execute" in python_frames(lambda x=x, w=other: product(x, w))) == is_planned
            assert np.array_equal(fetch(product(x, other)), HOST[:rows] * weight)
    assert fetch(product.backward(x, x, 0.5)[1]) == pytest.approx((HOST * HOST).sum())


def test_other_gpu_arrays_convert_and_overlap(library):
    send, fetch = library
    y = fetch(actop.relu(send(np.arange(-3, 3).reshape(2, 3))))
    assert (y.dtype, y.tolist()) == (np.float64, [[0, 0, 0], [0, 1, 2]])
    x = send(HOST)
    actop.relu(x[:-1], out=x[1:])
    assert np.array_equal(fetch(x)[1:], HOST[:-1].clip(0))
    with pytest.raises(TypeError, match="out must be"):
        actop.relu(x, out=HOST.copy())


def test_cupys_current_stream_and_graph():
    cupy = pytest.importorskip("cupy")
    x, y = cupy.zeros(1000), cupy.zeros(1000)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        actop.relu(x, out=y)
        graph = stream.end_capture()
        x.fill(2)
        graph.launch(stream)
        assert y.min() == 2


def test_a_numba_arrays_own_stream():
    numba_cuda = compiler.load_numba_cuda()
    stream = numba_cuda.stream()
    y = actop.relu(numba_cuda.to_device(HOST, stream=stream))
    assert y.stream is stream
    host = y.copy_to_host(stream=stream)
    stream.synchronize()
    assert np.array_equal(host, HOST.clip(0))


@pytest.mark.parametrize("slow", ["x", "weight"])
@pytest.mark.parametrize("default", [None, "x", "weight"])
def test_numba_arrays_on_several_streams(slow, default):
    """torch's streams are non-blocking: they do not wait for the default one, nor it for them."""
    numba_cuda = compiler.load_numba_cuda()
    product = actop.activation(lambda x, weight: x * weight)
    streams = {
        name: torch.cuda.default_stream() if name == default else torch.cuda.Stream()
        for name in ("x", "weight")
    }
    tensors = {"x": torch.zeros(1, device="cuda"), "weight": torch.zeros(4096, device="cuda")}
    arrays = {name: numba_cuda.as_cuda_array(tensor) for name, tensor in tensors.items()}
    for name in streams.keys() - {default}:
        arrays[name].stream = numba_cuda.external_stream(streams[name].cuda_stream)
    product(**arrays)  # compiles, which would outlast the delay below
    torch.cuda.synchronize()
    for name, value in (("x", 2), ("weight", 3)):
        with torch.cuda.stream(streams[name]):
            torch.cuda._sleep(10**8 if name == slow else 1)
            tensors[name].fill_(value)
    y = product(**arrays)
    assert y.stream is arrays["weight"].stream
    with torch.cuda.stream(streams["weight"]):
        tensors["weight"].fill_(100)  # must not overtake the kernel
        seen = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__ | {"stream": None}),
            device="cuda",
        ).clone()
    torch.cuda.synchronize()
    assert seen.eq(6).all()


def test_after_numbas_context_is_closed():
    script("""
        import numpy as np, actop
        from actop.launch.cuda import compiler
        from cuda.bindings import driver
        cuda = compiler.load_numba_cuda()
        for _ in range(3):
            for x in (np.arange(-3.0, 3), np.arange(-3, 3)):
                y = actop.prelu(cuda.to_device(x), 2.0).copy_to_host()
                assert y.tolist() == [-6, -4, -2, 0, 1, 2]
            cuda.close()
            driver.cuDevicePrimaryCtxRetain(0)  # numba-cuda 0.30 cannot go on without this
    """)


def test_dask_arrays_of_cupy_blocks():
    cupy, da = pytest.importorskip("cupy"), pytest.importorskip("dask.array")
    x = da.from_array(cupy.asarray(HOST), (25, 40), asarray=False)
    for weight, on_host in ((cupy.asarray(HOST[0]), HOST[0]), (0.5, 0.5), (HOST[0, 0], HOST[0, 0])):
        lazy = actop.prelu(x, weight), *actop.prelu.backward(x, x, weight)
        expected = actop.prelu(HOST, on_host), *actop.prelu.backward(HOST, HOST, on_host)
        for actual, wanted in zip(lazy, expected, strict=True):
            assert isinstance(actual._meta, cupy.ndarray)
            np.testing.assert_allclose(actual.compute().get(), wanted, rtol=1e-6, strict=True)
