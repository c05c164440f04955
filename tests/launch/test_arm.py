"""The code for Arm, compiled and read on any processor, which also runs its shapes."""

import ctypes
import json
import re

import numpy as np
import pytest
from llvmlite import ir

from actop.codegen.builder import F32, I32, VOID, Code
from actop.functor.precision import SINGLE
from actop.kernels.toolkit import cpu_vectors
from actop.launch import jit
from actop.launch.cpu import workers
from perf import arm
from tests.embedding.reference import fenced
from tests.support import python

CORES = ["neoverse-n1", "apple-m1"]


def test_every_kind_of_kernel_has_a_vector_loop_without_spills():
    printed = python("-m", "perf.arm", *(f"--core={core}" for core in CORES)).stdout
    loops = list(map(json.loads, printed.splitlines()))
    assert len(loops) == 19 * len(CORES)
    for loop in loops:
        assert loop["vector"] > 0, loop
        assert loop["scalar"] == (loop["kernel"] == "embedding bags"), loop  # a row's bias
        assert loop["spills"] == 0, loop
        assert set(loop["calls"]) <= {"malloc", "free", "memset", "bzero"}, loop
        if "tile" in loop["kernel"]:
            assert (loop["vector"], loop["reloads"]) == (4 * 6 * 4, 0), loop


def copy_some(module, symbol):
    """Defines a function that copies the first `count` of four floats."""
    code = Code.define(module, symbol, VOID, arguments=3)
    math, (source, target, count) = cpu_vectors.Simd(code, SINGLE, 4), code.arguments
    vector = math.load_masked(math.at(source), "float32", math.first_lanes(count))
    math.store_masked(math.at(target), vector, math.first_lanes(count))
    code.store(target, vector, 16, align=1)
    code.builder.ret_void()


@pytest.mark.parametrize("core", CORES)
def test_the_end_of_a_row_is_one_load(core, monkeypatch):
    monkeypatch.setattr(cpu_vectors, "processor", lambda: arm.ARM)
    text = "\n".join(arm.assembly(copy_some, core))
    assert re.search(r"ldr\s+q\d+, \[x0\]", text)
    assert re.search(r"st[rp]\s+q.*, \[x1\]", text)


@pytest.mark.parametrize("count", range(5))
def test_without_masks_a_load_stays_within_its_page(count, monkeypatch):
    monkeypatch.setattr(cpu_vectors, "processor", arm.in_arms_shapes)
    copy = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(jit.function("copy some", copy_some))
    values = np.arange(1, 5, dtype=np.float32)
    for source in (fenced(values[:count]), fenced(values, at_end=False)):
        target = np.full(8, -1, np.float32)
        copy(source.ctypes.data, target.ctypes.data, count)
        shown = np.arange(4) < count
        assert target.tolist() == [*np.where(shown, values, -1), *np.where(shown, values, 0)]


@pytest.mark.parametrize("core", CORES)
def test_arms_own_instructions(core, monkeypatch):
    def build(module, symbol):
        code = Code.define(module, symbol, VOID, arguments=1)
        kinds, (address,) = [ir.VectorType(each, 4) for each in (F32, I32)], code.arguments
        with arm.ARM.float_mode(code, flushes=True, reads_subnormals=False):
            loaded = (code.load(address, kind, 16 * at) for at, kind in enumerate(kinds))
            code.store(address, arm.ARM.permuted(code, *loaded))
        code.builder.ret_void()

    monkeypatch.setattr(workers, "processor", lambda: arm.ARM)
    assert "yield" in arm.assembly(workers._build_thread, core)
    text = "\n".join(arm.assembly(build, core))
    assert re.search(r"mrs\s+x\d+, FPCR.*tbl", text, re.S)
    assert re.search(r"msr\s+FPCR, xzr", text)
