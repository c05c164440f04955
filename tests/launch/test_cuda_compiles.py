"""Every kernel compiles to a cubin. This needs numba-cuda, but no GPU."""

import re

import ml_dtypes
import numpy as np
import pytest

import actop
from actop.launch.cuda import compiler
from actop.operator import bind, functor_of
from perf.accuracy.functions import FUNCTIONS
from perf.accuracy.reference import REFERENCES
from tests.emulator import CompilingGpu, NumpyOn
from tests.support import OPERATORS, script

try:
    compiler.version()
except RuntimeError:
    pytest.skip("numba-cuda is not installed", allow_module_level=True)

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


class CompilesOnly(CompilingGpu):
    """Also calls operators, and lists their kernels."""

    def __init__(self, *args):
        super().__init__(*args)
        self.kernels, self.call = [], NumpyOn(self).call

    def launcher(self, kernel, words, size):
        self.kernels.append(kernel)
        return super().launcher(kernel, words, size)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name):
    operator, gpu, reference = actop.get(name), CompilesOnly(), REFERENCES.get(name)
    inputs = len(functor_of(operator).signature.inputs)
    roles = {"forward": inputs, "backward": inputs + 1}
    if reference and reference.from_output:
        roles["backward_from_output"] = 2
    for dtype in DTYPES:
        for role, count in roles.items():
            gpu.call(
                operator,
                role,
                [np.ones(64, dtype)] * count,
                **(reference.required if reference else {}),
            )
    assert len(gpu.kernels) == len(DTYPES) * len(roles)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_every_kind_of_loop(capability):
    gpu, x = CompilesOnly(capability), np.ones((60, 7, 2000), ml_dtypes.bfloat16)
    gpu.call(actop.mish, "forward", [x[:, :3, ::2]], out=x[:, 3:6, ::2])
    for weight in (x[0, 0], x[0, :, :1]):
        gpu.call(actop.snake, "backward", [x, x, weight])
    assert len({kernel.sums for kernel in gpu.kernels}) == 3


@pytest.mark.parametrize("shape", [(4000, 130), (20_000, 3), (900, 5, 40)], ids=str)
def test_many_partial_sums_of_a_bias_gradient_are_added_in_one_launch(shape):
    gpu, x = CompilesOnly(), np.ones(shape, np.float16)
    gpu.call(actop.prelu, "backward", [x, x, x[0]])
    assert [bool(kernel.scheme) for kernel in gpu.kernels] == [False, True]


def test_integers_and_numbers():
    gpu, x = CompilesOnly(), np.ones((60, 100), np.float16)
    for other in (x > 0, x.astype(np.int64)[:, ::-1], x[:, :1].astype(np.uint16), 0.5):
        gpu.call(actop.prelu, "backward", [x, x, other])
    assert {kernel.operands[2].dtype for kernel in gpu.kernels if kernel.program.inputs == 3} == {
        *("bool", "int64", "uint16", "number")
    }


def test_a_rescued_slope():
    gpu, operator = CompilesOnly(), actop.activation(lambda x: np.log(x**-2.5 / (1 + np.exp(-x))))
    for dtype in DTYPES:
        gpu.call(operator, "backward", [np.ones(64, dtype)] * 2)
    assert "rarely_" in compiler.ptx(gpu.sources[-1], gpu.capability)


def test_ptx_newer_than_the_linker():
    gpu = CompilesOnly()
    gpu.call(actop.gelu, "forward", [np.ones(64, np.float32)])
    text = compiler.ptx(gpu.sources[0], gpu.capability)
    newer, count = re.subn(r"\.version \S+", ".version 9.99", text)
    assert count == 1
    assert compiler._link(newer, gpu.capability).startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"(?s)nvJitLink .* nvidia-nvvm.*Its log.*nonsense"):
        compiler._link(f"{newer}\nnonsense;", gpu.capability)


def test_loads_are_16_bytes_and_float32_stays_float32():
    gpu = CompilesOnly()
    gpu.call(actop.gelu, "forward", [np.ones(64, np.float32)])
    text = compiler.ptx(gpu.sources[0], gpu.capability)
    assert "ld.global.v4" in text
    assert "st.global.v4" in text
    assert ".f64" not in text


def test_short_forms_serve_only_what_the_sweep_checks():
    def is_short(operator, role, dtype):
        gpu = CompilesOnly()
        gpu.call(operator, role, [np.ones(64, dtype)] * (1 + (role == "backward")))
        return "ex2.approx" in compiler.ptx(gpu.sources[0], gpu.capability)

    assert [is_short(actop.gelu, "forward", dtype) for dtype in DTYPES] == [1, 1, 0, 0]
    assert [is_short(actop.gelu, "backward", dtype) for dtype in DTYPES] == [0, 1, 0, 0]
    own = actop.activation(lambda x: actop.gelu(x) - x)
    assert not any(is_short(own, role, ml_dtypes.bfloat16) for role in ("forward", "backward"))
    slope = bind(actop.gelu, "backward", {"approximate": "none"}).routine
    assert not slope.backward((1,)).approximate_in


def test_without_the_extra_the_gpu_says_what_is_missing():
    done = script("""
        import importlib.metadata as metadata
        real = metadata.version
        def version(name):
            if name == "numba-cuda":
                raise metadata.PackageNotFoundError(name)
            return real(name)
        metadata.version = version
        import actop
        from actop.launch.cuda.devices import gpu
        print(actop.relu(-1.0))
        try:
            gpu(0)
        except RuntimeError as error:
            print(error)
    """)
    assert done.stdout.startswith("0.0\n")
    assert "[cuda13]" in done.stdout


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function(name):
    function, gpu = FUNCTIONS[name], CompilesOnly()
    for dtype in (np.float32, np.float64):
        gpu.call(function.operator, "forward", [np.ones(64, dtype)] * function.inputs)
    gpu.call(function.operator, "backward", [np.ones(64, np.float16)] * (function.inputs + 1))


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize(
    "shape", [(99, 10), (600, 400), (2, 4096), (70, 33000), (1, 99999)], ids=str
)
def test_rows(shape, capability):
    gpu, x = CompilesOnly(capability), np.ones(shape, ml_dtypes.bfloat16)
    gpu.call(actop.softmax, "forward", [x])
    gpu.call(actop.logsumexp, "forward", [x.astype(float)], out=np.ones(shape[1]), axis=0)
    gpu.call(actop.layer_norm, "backward", [x, x, x[0], 0.0])


def test_many_totals_along_a_first_axis_fit_shared_memory():
    gpu, x = CompilesOnly(), np.ones((400, 37))
    gpu.call(actop.layer_norm, "forward", [x, 1.0, 0.0], axis=0)
    moments = actop.activation(lambda x: sum((x**k).sum(axis=0) for k in range(-2, 5)))
    gpu.call(moments, "forward", [x])
    assert all(kernel.scheme.lanes_cross_rows for kernel in gpu.kernels)
