"""The GPU's convolution kernels on the CPU, with a real thread for each of a block's."""

import ctypes
import threading
from pathlib import Path

from actop.arrays import execute
from actop.codegen.builder import I32, VOID, Code
from actop.kernels.cpu import Cpu
from actop.kernels.product import gpu_work
from actop.launch import jit
from actop.launch.cuda.compiler import Source
from actop.launch.kernel import BLOCK
from actop.ops.convolution import sums
from tests.embedding.emulated import HostArithmetic, HostCode

Thread = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 2, ctypes.c_void_p)


class _Code(HostCode):
    """Of a function (words, block, thread, a pthread barrier)."""

    def call(self, target, result, *args):
        if "barrier" in target:
            return Code.call(self, "pthread_barrier_wait", I32, self.arguments[3])
        return super().call(target, result, *args)

    def assembly(self, text, constraints, result, args, **options):
        return super().assembly(text, constraints, result, args, **options) if text else args[0]


def _launch_of(source):
    def build(module, symbol):
        code = _Code.define(module, symbol, VOID, arguments=4)
        source.emit(code, lambda place: code.word(code.arguments[0], place), (7, 0))
        code.call("barrier", VOID)  # before the next block takes the shared memory
        code.builder.ret_void()

    thread = Thread(jit.function(("emulated", source.key, Path(__file__).read_text()), build))

    def launch(words, blocks):
        assert len(words) == 8 * source.words
        barrier = (ctypes.c_int64 * 8)()
        ctypes.CDLL(None).pthread_barrier_init(barrier, None, BLOCK)

        def run(member):
            for block in range(blocks):
                thread(words, block, member, barrier)

        team = [threading.Thread(target=run, args=(member,)) for member in range(BLOCK)]
        for step in (threading.Thread.start, threading.Thread.join):
            for member in team:
                step(member)

    return launch


def install(monkeypatch, launch_of=_launch_of, arithmetic=HostArithmetic):
    """From now on, NumPy's convolutions are planned as a GPU's, and the plans are not kept."""
    on_cpu = Cpu.launch_of

    def either(self, function, *rest):
        return (
            launch_of(function) if isinstance(function, Source) else on_cpu(self, function, *rest)
        )

    monkeypatch.setattr(Cpu, "launch_of", either)
    monkeypatch.setattr(gpu_work, "PtxArithmetic", arithmetic)
    monkeypatch.setattr(sums, "CpuSteps", sums.GpuSteps)
    monkeypatch.setattr(execute, "remember", lambda *_: None)
    execute.forget_plans()
