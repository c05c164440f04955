"""However an array is held, it gives the bits of a clean copy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import actop
from perf.compare import CORE, MODERN
from tests.embedding.reference import fenced
from tests.support import DTYPES, assert_same_bits

ROOM = 6000
NUMPY_DTYPES = ["f2", "f4", "f8", ">f4", ">f8", ml_dtypes.bfloat16]
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 19]), min_size=1, max_size=3).filter(
    lambda shape: np.prod(shape) < 300
)


@st.composite
def windows(draw, shape, steps=(1, 1, 2, -1)):
    """(offset, strides) in elements: any order of axes, stepped, reversed or broadcast."""
    strides, reach = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = reach * draw(st.sampled_from(steps))
        reach = max(reach, abs(strides[axis]) * shape[axis] + draw(st.integers(0, 1)))
    backwards = sum(-s * (n - 1) for s, n in zip(strides, shape, strict=True) if s < 0)
    return backwards + draw(st.sampled_from([0, 0, 1, 7, ROOM // 2])), strides


@settings(max_examples=300)
@given(st.data(), shapes, st.sampled_from(NUMPY_DTYPES), st.booleans(), st.booleans())
def test_any_layout_dtype_and_overlap(data, shape, dtype, unaligned, accumulate):
    dtype = np.dtype(dtype)
    memory = np.zeros(2 * ROOM * dtype.itemsize + 1, np.uint8)[int(unaligned) :][
        : 2 * ROOM * dtype.itemsize
    ]
    memory.view(dtype)[:] = np.random.default_rng(0).normal(0, 3, 2 * ROOM)

    def view(offset, strides):
        return np.ndarray(
            shape, dtype, memory, offset * dtype.itemsize, np.multiply(strides, dtype.itemsize)
        )

    x = view(*data.draw(windows(shape, (1, 1, 2, -1, 0))))
    x.flags.writeable = False
    where = data.draw(windows(shape))
    out, clean = view(*where), np.ascontiguousarray(x, dtype.type)
    assert_same_bits(actop.softplus(x), actop.softplus(clean))

    expected, before = np.array(out, dtype.type, order="C"), memory.copy()
    actop.softplus(clean.copy(), out=expected, accumulate=accumulate)
    assert actop.softplus(x, out=out, accumulate=accumulate) is out
    after, memory[:] = memory.copy(), before
    view(*where)[...] = expected
    assert np.array_equal(after, memory)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_tensor_layout_and_overlap(dtype, device):
    @settings(max_examples=60)
    @given(st.data(), shapes, st.booleans())
    def check(data, shape, accumulate):
        memory = torch.randn(2 * ROOM, device=device).to(dtype)
        windows_of = [data.draw(windows(shape, steps)) for steps in ((1, 1, 2, 0), (1, 1, 2))]
        x, out = (memory.as_strided(shape, strides, offset) for offset, strides in windows_of)
        expected = memory.clone()
        clean = actop.silu(
            x.contiguous().clone(), out=out.contiguous().clone(), accumulate=accumulate
        )
        expected.as_strided(shape, out.stride(), out.storage_offset()).copy_(clean)
        actop.silu(x, out=out, accumulate=accumulate)
        assert_same_bits(memory, expected)

    check()


@pytest.mark.parametrize("name", [*CORE, *MODERN, "hardswish"])
def test_bits_do_not_depend_on_position(name, device):
    values = torch.tensor(
        [0.3, -2.7, 1e-40, -1e-40, -0.0, 1e30, -88, torch.inf, torch.nan, -torch.nan], device=device
    )
    operator = actop.get(name)
    for call in (operator, lambda x: operator.backward(x, x)):
        expected = call(values)
        for repeats in (3, 11, 9000):
            many = values.repeat(repeats)
            assert_same_bits(call(many), expected.repeat(repeats))
            assert_same_bits(call(many[1:]), expected.repeat(repeats)[1:])
            assert_same_bits(call(many.repeat_interleave(2)[::2]), expected.repeat(repeats))


def test_the_result_has_the_inputs_memory_order(device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert actop.prelu(x[0, :, :1, :1], x).stride() == x.stride()
    fortran = np.asfortranarray(x.cpu().numpy())
    assert actop.tanh(fortran).flags.f_contiguous
    assert actop.tanh(np.broadcast_to(fortran[0], fortran.shape)).flags.c_contiguous


def test_a_strided_tensor_gets_torchs_strides_every_time(device):
    x = torch.randn(4, 6, 10, device=device)
    for view in (x[..., :7], x.permute(2, 0, 1)[::2], x[:1].expand(3, 6, 10)):
        first, second = actop.relu(view), actop.relu(view)
        assert first.stride() == second.stride() == view.relu().stride()
        assert first.data_ptr() != second.data_ptr()
        assert torch.equal(second, view.relu())


def test_a_first_strided_call_allocates_only_its_result():
    x, out = torch.randn(64, 100)[:, :70], torch.empty(64, 70)
    for target, results in ((out, 0), (None, 1)):
        fresh = actop.activation(lambda x: x + 1)
        with torch.profiler.profile(profile_memory=True) as profile:
            fresh(x, out=target)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert allocated == results * out.nbytes


def test_many_axes(rng):
    x = rng.normal(size=(3,) * 10)[(slice(None, None, 2),) * 10].transpose(rng.permutation(10))
    assert np.array_equal(actop.relu(x), np.maximum(x, 0))
    assert actop.relu(np.ones((1,) * 40)).ndim == 40


def test_memory_mapped_in_place(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(1000,))
    x[:] = np.arange(-500, 500)
    assert type(actop.relu(x)) is type(np.tanh(x))
    assert actop.relu(x, out=x) is x
    x.flush()
    assert np.array_equal(np.fromfile(tmp_path / "x", np.float32), np.arange(-500, 500).clip(0))


def test_more_than_two_billion_elements(device):
    x = torch.empty(2**31 + 1001, dtype=torch.float16, device=device).fill_(-1)
    x[-1] = x[2**31] = 5
    actop.relu(x, out=x)
    assert x[-1] == x[2**31] == 5
    assert sum(int(part.view(torch.int16).count_nonzero()) for part in x.split(2**26)) == 2


def test_a_result_past_the_last_cache(rng, monkeypatch, kernels):
    monkeypatch.setattr("actop.kernels.cpu.Cpu.streaming_bytes", 64)
    for dtype, size in itertools.product((np.float16, np.float32), (100, 70_001)):
        x, memory = rng.normal(size=size).astype(dtype), np.zeros(300_000, np.uint8)
        for offset in (0, 4, 20, 1):
            doubled = actop.activation(lambda x: x + x)
            assert np.array_equal(doubled(x, out=np.ndarray(x.shape, dtype, memory, offset)), x + x)
            assert kernels.pop().streaming == (offset != 1)


def test_mixed_dtypes_at_any_alignment(device):
    gate, up = torch.rand(2, 1026, device=device)
    for offset in (0, 1, 4):
        out = torch.ones(1040, device=device)[offset:][:1026]
        actop.reglu(gate.half(), up, out=out, accumulate=True)
        assert torch.equal(out, 1 + gate.half() * up)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("step", [2, 3, -2])
def test_a_strided_out_keeps_its_gaps(rng, dtype, step):
    for count in (1, 2, 7, 8, 9, 16, 17, 31, 64, 100):
        x = rng.normal(size=count).astype(dtype)
        memory = fenced(np.full(abs(step) * (count - 1) + 1, 5, dtype))
        expected = memory.copy()
        expected[::step] = 2 * np.maximum(x, 0)
        actop.relu(x, out=memory[::step])
        actop.relu(x, out=memory[::step], accumulate=True)
        assert np.array_equal(memory, expected)
