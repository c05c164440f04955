"""The GPU's embedding kernels, compiled for the CPU, so that any machine checks their indexing.

A block's threads run in turn. If one needs to hear from the others, the block runs again on real
threads, which meet at its barriers and votes. Memory ends at a page that cannot be read.
"""

import ctypes
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from actop.arrays.numpy_library import NUMPY
from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F32, I32, VOID, Code
from actop.functor.precision import SINGLE
from actop.kernels.embedding import gpu_bags
from actop.kernels.toolkit.cpu_vectors import storage
from actop.launch import jit
from actop.launch.kernel import BLOCK
from actop.layers.embedding import gpu_rows
from tests.embedding.reference import fenced

Vote = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)  # a barrier is a vote of 1
Thread = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 2, Vote)


class HostArithmetic(Arithmetic):
    def __init__(self, code, precision, capability):
        super().__init__(code, precision)
        self.capability = capability


class HostCode(Code):
    """Of a function (words, block, thread, vote)."""

    def call_int(self, target, *args):
        return self.arguments[1 if "ctaid" in target else 2]

    def call(self, target, result, *args):
        if isinstance(target, str) and "barrier" in target:
            return super().call(self.arguments[3], I32, I32(1))
        return super().call(target, result, *args)

    def assembly(self, text, constraints, result, args, **options):
        builder = self.builder
        halves = storage(Arithmetic(self, SINGLE))
        if text.startswith("lop3"):
            return builder.or_(builder.and_(*args[:2]), args[2])
        if text.startswith("cvt"):
            return (halves.widen if result is F32 else halves.narrow)(*args, "float16")
        assert "bar.red.or" in text
        return self.call(self.arguments[3], I32, *args)


class HostMemory:
    def __init__(self, _, size):
        self.bytes = fenced(np.full(-(-size // 16) * 16, 0xFF, np.uint8))
        self.address = self.bytes.ctypes.data

    def fill(self, byte, stream):
        self.bytes[:] = byte

    def write(self, array, offset=0):
        self.bytes[offset:][: array.nbytes] = array.view("u1").ravel()

    def read(self, array, offset=0, stream=None):
        array.view("u1").ravel()[:] = self.bytes[offset:][: array.nbytes]


class EmulatedGpu:
    def stream(self):
        return 0

    def is_capturing(self, stream):
        return False

    def allocate(self, size):
        return HostMemory(None, size)

    @contextmanager
    def scratch(self, size):
        memory = HostMemory(None, size)
        yield memory.address

    def launch_of(self, source, threads_per_task):
        def build(module, symbol):
            code = HostCode.define(module, symbol, VOID, arguments=4)
            source.emit(code, lambda place: code.word(code.arguments[0], place), (7, 0))
            code.builder.ret_void()

        thread = Thread(jit.function(("emulated", source.key, Path(__file__).read_text()), build))

        def launch(words, tasks):
            assert tasks > 0
            assert len(words) == 8 * source.words
            for block in range(-(-tasks * threads_per_task // BLOCK)):
                _run_block(thread, words, block)

        return launch


def _run_block(thread, words, block):
    cast, outcomes = [], []
    alone = Vote(lambda flag: cast.append(flag) or 0)
    for member in range(BLOCK):
        thread(words, block, member, alone)
    if not any(cast):
        return
    barrier = threading.Barrier(BLOCK, lambda: outcomes.append(any(cast[-BLOCK:])), timeout=60)

    @Vote
    def together(flag):
        cast.append(flag)
        barrier.wait()
        return outcomes[-1]

    team = [
        threading.Thread(target=thread, args=(words, block, member, together))
        for member in range(BLOCK)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for member in team:
            step(member)


def install(monkeypatch):
    """From now on, a lookup takes NumPy arrays to be on GPU 0."""
    monkeypatch.setattr(gpu_bags, "PtxArithmetic", HostArithmetic)
    monkeypatch.setattr(gpu_bags, "PIECE_BLOCKS", 7)
    monkeypatch.setattr(gpu_rows, "gpu", int)
    monkeypatch.setattr(gpu_rows, "Memory", HostMemory)
    monkeypatch.setitem(vars(NUMPY), "location", lambda array: (array.ctypes.data, 0))
    monkeypatch.setitem(vars(NUMPY), "device", lambda array: 0)
    monkeypatch.setitem(vars(NUMPY), "backend", lambda arrays: EmulatedGpu())
