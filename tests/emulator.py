"""A GPU on the CPU, so that any machine checks what the GPU's kernels compute, read and write.

A kernel's own code is compiled for the host, with its PTX instructions translated. Each thread of a
block is a coroutine, which runs until it ends or reaches a barrier, a vote or a shuffle. A thread
that waits for one that never comes fails the test. Memory ends at a page that cannot be read.
"""

import copy
import ctypes
import functools
import math
import mmap
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from actop.arrays.execute import Plans, execute
from actop.arrays.numpy_library import Numpy
from actop.codegen.arithmetic import type_suffix
from actop.codegen.builder import F32, I32, VOID, Code
from actop.functor.precision import SINGLE
from actop.kernels.cuda import Cuda
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch import jit
from actop.launch.cuda import compiler
from actop.launch.kernel import WARP
from actop.operator import bind, functor_of
from tests.embedding.reference import fenced
from tests.needs import require

_ENDED, _BLOCK_VOTE, _WARP_VOTE, _SHUFFLE = range(4)  # why a thread stopped; a barrier is a vote
_STOP, _VALUE, _DISTANCE, _CONTEXT = 0, 1, 2, 8  # the words of a thread's record
_LINK, _STACK, _STACK_SIZE = _CONTEXT + 1, _CONTEXT + 2, _CONTEXT + 4  # in Linux's ucontext_t
_RECORD_WORDS, _STACK_BYTES = 1024, 2**17
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "neg": "fneg"}
_INTRINSICS = {"abs": "fabs", "min": "minnum", "fma": "fma", "sqrt": "sqrt", "copysign": "copysign"}
_INTRINSICS |= {"cvt.rmi": "floor", "cvt.rpi": "ceil", "cvt.rzi": "trunc", "cvt.rni": "rint"}


class _HostCode(Code):
    """Emits a function of (words, block, thread, the thread's record)."""

    def call(self, target, result, *args):
        if "sreg" in target:
            return self.c_int(self.arguments[1 if "ctaid" in target else 2])
        if "barrier" in target:
            return self._meet(_BLOCK_VOTE, I32(0))
        return super().call(target.removeprefix("__nv_"), result, *args)

    def assembly(self, text, constraints, result, args, **options):
        builder, name = self.builder, re.match(r"cvt\.r.i|\w*", text)[0]
        if not text or name == "prefetch":
            return args[0]
        if "shfl" in text:
            return self._meet(_SHUFFLE, *args)
        if ".pred" in text:
            return self._meet(_WARP_VOTE if "vote.sync" in text else _BLOCK_VOTE, *args)
        if name == "cvt":
            halves = Simd(self, SINGLE)
            return (halves.widen if result is F32 else halves.narrow)(*args, "float16")
        if name == "lop3":
            return builder.or_(builder.and_(*args[:2]), args[2])
        if name == "rcp":
            return builder.fdiv(result(1), *args)
        if name in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[name])(*args)
        args = args[::-1] if name == "copysign" else args
        return self.call(f"llvm.{_INTRINSICS[name]}.{type_suffix(result)}", result, *args)

    def _meet(self, stop, value, distance=0):
        """Switches to the scheduler, which leaves its answer in place of the value."""
        record = self.arguments[3]
        for word, content in ((_STOP, stop), (_VALUE, 0), (_DISTANCE, distance)):
            self.set_word(record, word, content)
        self.store(record, value, 8 * _VALUE)
        self.call("swapcontext", I32, record + 8 * _CONTEXT, self.word(record, _LINK))
        self.set_word(record, _STOP, _ENDED)
        return self.load(record, value.type, 8 * _VALUE)


class _Block:
    """The coroutines of one block's threads. The last record is the scheduler's."""

    def __init__(self, threads):
        self.libc = ctypes.PyDLL(None)
        self.records = np.zeros((threads + 1, _RECORD_WORDS), np.int64)
        self.stacks = np.frombuffer(mmap.mmap(-1, threads * _STACK_BYTES), np.uint8)
        self.addresses = [record.ctypes.data for record in self.records]
        *self.contexts, self.home = (ctypes.c_void_p(at + 8 * _CONTEXT) for at in self.addresses)
        for context in self.contexts:
            self.libc.getcontext(context)
        self.records[:, _LINK], self.records[:, _STACK_SIZE] = self.home.value, _STACK_BYTES
        self.records[:-1, _STACK] = self.stacks.ctypes.data + np.arange(threads) * _STACK_BYTES

    def run(self, function, words, block):
        word, ready = ctypes.c_void_p, range(len(self.contexts))
        for thread, context in enumerate(self.contexts):
            given = words, word(block), word(thread), word(self.addresses[thread])
            self.libc.makecontext(context, word(function), len(given), *given)
        while ready:
            for thread in ready[:: -1 if block % 2 else 1]:  # either order must do
                self.libc.swapcontext(self.home, self.contexts[thread])
            ready = self._release()
        assert not self.records[:, _STOP].any(), "threads wait for others that never come"

    def _release(self):
        """Answers the warps, or the block, whose threads all wait alike, and lists those."""
        stops, values, distances = self.records[:-1, :3].T
        if (stops == _BLOCK_VOTE).all():
            values[:] = values.any()
            return range(len(stops))
        ready = []
        for first in range(0, len(stops), WARP) if stops.any() else ():
            warp = np.arange(first, first + WARP)
            if (stops[warp] == _SHUFFLE).all():
                values[warp] = values[warp ^ distances[warp]]
            elif (stops[warp] == _WARP_VOTE).all():
                values[warp] = values[warp].any()
            else:
                continue
            ready += warp.tolist()
        return ready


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


class EmulatedGpu(Cuda):
    """The CUDA back end, for arrays on the host."""

    has_approximate_instructions = False

    def __init__(self):
        self.stream = lambda: 0

    def is_capturing(self, stream):
        return False

    def allocate(self, size):
        return HostMemory(None, size)

    @contextmanager
    def scratch(self, size):
        memory = self.allocate(size)
        yield memory.address

    def launch_of(self, source, threads_per_task):
        require("glibc")

        def build(module, symbol):
            code = _HostCode.define(module, symbol, VOID, arguments=4)
            words = (code.word(code.arguments[0], place) for place in range(source.words))
            source.emit(code, words, (7, 0))
            code.builder.ret_void()

        function = jit.function(("emulated", source.key, Path(__file__).read_bytes()), build)

        def launch(words, tasks):
            assert tasks > 0
            assert len(words) == 8 * source.words
            with jit.lock:  # all launches of a kernel have the same shared memory
                for block in range(math.ceil(tasks * threads_per_task / source.block)):
                    _block_of(source.block).run(function, words, block)

        return launch


_block_of = functools.cache(_Block)


class CompilingGpu(EmulatedGpu):
    """Compiles each kernel to a cubin, and launches nothing."""

    has_approximate_instructions = True

    def __init__(self, capability=(9, 0)):
        pytest.importorskip("numba_cuda")
        super().__init__()
        self.capability, self.sources = capability, []

    def launch_of(self, source, threads_per_task):
        assert compiler.cubin(source, self.capability)[1].startswith(b"\x7fELF")
        self.sources.append(source)
        return lambda *_: None


class NumpyOn(Numpy):
    """NumPy's arrays, with a stand-in for a GPU as their back end."""

    def __init__(self, gpu):
        self.gpu = gpu

    def backend(self, arrays):
        return self.gpu

    def call(self, operator, role, arrays, out=None, wanted=(), **keywords):
        """Calls an operator with plans of its own. Results are added to any `out`."""
        _, parameters = functor_of(operator).signature.bind((), (), keywords)
        own = copy.copy(bind(operator, role, parameters, wanted, arrays))
        own.plans = Plans()
        return execute(self, own, tuple(arrays), out, out is not None)
