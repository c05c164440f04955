"""The GPU's embedding kernels, compiled for the CPU, so that any machine checks their indexing.

A block's threads run in turn. If one votes that a bag is long, the block runs again on real
threads, which meet at its barriers. Memory ends at a page that cannot be read.
"""

import ctypes
import threading
from pathlib import Path

import numpy as np

from actop.arrays.numpy_library import NUMPY
from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F32, VOID, Code
from actop.functor.precision import SINGLE
from actop.kernels.embedding import gpu_bags
from actop.launch import jit
from actop.launch.cpu.vectors import storage
from actop.launch.kernel import BLOCK
from actop.layers.embedding import gpu_rows
from tests.embedding.reference import fenced

Barrier = ctypes.CFUNCTYPE(None)
Thread = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 2, ctypes.c_void_p, Barrier)


class HostArithmetic(Arithmetic):
    def __init__(self, code, precision, capability):
        super().__init__(code, precision)
        self.capability = capability


class HostCode(Code):
    """Of a function (words, block, thread, [votes cast, their result], barrier)."""

    def call_int(self, target, *args):
        return self.arguments[1 if "ctaid" in target else 2]

    def call(self, target, result, *args):
        is_barrier = isinstance(target, str) and "barrier" in target
        return super().call(self.arguments[4] if is_barrier else target, result, *args)

    def assembly(self, text, constraints, result, args, **options):
        builder, votes = self.builder, self.arguments[3]
        halves = storage(Arithmetic(self, SINGLE))
        if text.startswith("lop3"):
            return builder.or_(builder.and_(*args[:2]), args[2])
        if text.startswith("cvt"):
            return (halves.widen if result is F32 else halves.narrow)(*args, "float16")
        assert "bar.red.or" in text
        self.set_word(votes, 0, self.word(votes, 0) | self.integer(*args))
        return self.c_int(self.word(votes, 1))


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

    def launch_of(self, source, threads_per_task):
        def build(module, symbol):
            code = HostCode.define(module, symbol, VOID, arguments=5)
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
    votes = (ctypes.c_int64 * 2)()
    for member in range(BLOCK):
        thread(words, block, member, votes, Barrier())
    if votes[0]:
        votes[1], barrier = 1, Barrier(threading.Barrier(BLOCK, timeout=60).wait)
        team = [
            threading.Thread(target=thread, args=(words, block, member, votes, barrier))
            for member in range(BLOCK)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            for member in team:
                step(member)


def install(monkeypatch):
    """From now on, a lookup takes NumPy arrays to be on GPU 0."""
    monkeypatch.setattr(gpu_bags, "PtxArithmetic", HostArithmetic)
    monkeypatch.setattr(gpu_rows, "gpu", int)
    monkeypatch.setattr(gpu_rows, "Memory", HostMemory)
    monkeypatch.setitem(vars(NUMPY), "location", lambda array: (array.ctypes.data, 0))
    monkeypatch.setitem(vars(NUMPY), "backend", lambda arrays: EmulatedGpu())
