"""The machine code itself, and processors narrower than this one."""

import re

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

import actop
from actop.bench.tune import dense_kernel
from actop.functor.precision import DOUBLE, SINGLE
from actop.kernels.elementwise import cpu_loops
from actop.kernels.toolkit import cpu_thread, cpu_vectors
from actop.launch import jit, llvm
from actop.launch.cpu.processor import described
from tests.support import assert_same_bits, script

CHECK = """
    import ml_dtypes, numpy as np, scipy.special, actop
    from actop.launch.cpu.processor import processor
    every = np.arange(2**16, dtype=np.uint16)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x = every.view(dtype)
        x = x[~(abs(x.astype(np.float32)) < 1e-37)]
        for factor in (1.0, 1.37):
            with np.errstate(all="ignore"):
                expected = (x.astype(np.float32) * np.float32(factor)).astype(dtype)
                actual = actop.activation(lambda x, *, by: x * by)(x, by=factor)
                assert np.array_equal(actual.astype(float), expected.astype(float), equal_nan=True)
    for dtype in (np.float32, np.float64):
        x = np.linspace(-5, 5, 3003).astype(dtype).reshape(3, -1)[:, 1::2]
        wide, close = x.astype(np.float64), dict(rtol=40 * np.finfo(dtype).eps)
        np.testing.assert_allclose(actop.gelu(x), wide * scipy.special.ndtr(wide), **close)
        steps = actop.activation(lambda x: np.rint(x) + np.floor(x) + np.sin(x * 2**40) ** 2 + 20)
        expected = np.rint(wide) + np.floor(wide) + np.sin(wide * 2**40) ** 2 + 20
        np.testing.assert_allclose(steps(x), expected, **close)
        _, dweight = actop.prelu.backward(x, x, x[0])
        np.testing.assert_allclose(dweight, (wide.clip(None, 0) ** 2).sum(0), **close)
        for rows, axis in ((x, 1), (x.reshape(-1, 10).copy(), 1), (x, 0)):
            expected = scipy.special.softmax(rows.astype(np.float64), axis)
            np.testing.assert_allclose(actop.softmax(rows, axis=axis), expected, **close)
"""


@pytest.mark.x86
@pytest.mark.parametrize(
    ("name", "features"), [("x86-64", ""), ("haswell", "+avx,+avx2,+fma,+f16c")]
)
def test_narrower_processors(name, features):
    host = binding.get_host_cpu_features()
    if not all(host[feature[1:]] for feature in features.split(",") if feature):
        pytest.skip("this processor is narrower still")
    width = f"assert processor().vector_bytes == {32 if features else 16}"
    script(f"{CHECK}    {width}", NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


@pytest.mark.parametrize("precision", [SINGLE, DOUBLE], ids=lambda precision: precision.name)
@pytest.mark.parametrize("name", ["tanh", "softplus", "gelu"])
def test_kernels_are_vector_code_that_calls_no_library(name, precision):
    kernel = dense_kernel(name, "forward", precision)
    cpu_loops.build(kernel, module := ir.Module(), "inspected")
    called = set(re.findall(r'call [^@\n]*@"([\w.]+)', str(module)))
    assert any(function.startswith("llvm.fma.v") for function in called)
    # An intrinsic that the processor lacks would become a call, which names its function.
    assert not re.search(rb"\0(fma|exp|log|tanh|erfc?|rint|floor)f?\0", llvm.compile_object(module))
    assert all(function.startswith(("llvm.", "inspected_")) for function in called)


def test_kernels_compile_for_avx512(monkeypatch):
    triple, name = "x86_64-unknown-linux-gnu", "icelake-server"
    target = described(triple, name, "+avx2,+avx512f,+f16c,+fma")
    for module in (cpu_loops, cpu_thread, cpu_vectors):
        monkeypatch.setattr(module, "processor", lambda: target)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    cpu_loops.build(dense_kernel("gelu", "forward", SINGLE), source := ir.Module(), "kernel")
    with llvm.optimised(source, machine := llvm.new_machine(triple, name, "", 3)) as module:
        assert re.search(r"vfmadd\w+\s+%zmm", machine.emit_assembly(module))


@pytest.mark.guest
def test_the_callers_floating_point_mode_changes_nothing_and_is_kept():
    x = np.float32(2) ** np.arange(-149, -100, dtype=np.float32)
    halve = actop.activation(lambda x: x / 2)
    expected = halve(x)
    assert torch.set_flush_denormal(True)
    try:
        actual = halve(x)
        assert not (x[23:24] / 4).view(np.int32)  # a subnormal, which NumPy still flushes
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)


@pytest.mark.guest
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_signalling_nan_is_like_any_other(dtype):
    """Unset memory may hold one. Each is beside numbers, and also fills whole vectors."""
    x = np.full((9, 64), np.finfo(dtype).max / 3, dtype)
    is_nan = np.arange(64) >> np.arange(9)[:, None] & 1 == 1
    x[is_nan] = np.inf
    x.view(f"u{x.itemsize}")[is_nan] += 1
    clean, y = np.where(is_nan, np.nan, x), np.full_like(x, -1)
    for formula in (
        lambda x, y: np.sin(x) * y,
        lambda x, y: np.where((x <= 0) | (y <= 0), 1.0, 2.0),
        lambda x, y: np.where(x > 0, x, 0) * y,
    ):
        operator = actop.activation(formula)
        np.testing.assert_allclose(operator(x, y), formula(clean, y), rtol=2e-3)


def test_a_new_shape_or_rank_compiles_nothing():
    x = np.ones((4, 5, 6, 40))
    actop.relu(x)
    actop.relu(x[0, 0, :, :30])
    compiled = len(jit._addresses)
    for view in (x.T, x[0], x[..., :7], x[::2, ::2, ::2]):
        actop.relu(view)
    assert len(jit._addresses) == compiled
