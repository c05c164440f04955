"""The time, in generated code."""

import ctypes

from actop.codegen.builder import Code, Int

NEVER = 2**62  # nanoseconds


def nanoseconds(code: Code) -> Int:
    """Reads the clock of `time.perf_counter_ns`, without the GIL."""
    if not hasattr(ctypes.pythonapi, "PyTime_PerfCounterRaw"):  # before Python 3.13
        return code.call_word("_PyTime_GetPerfCounter")
    reading = code.stack(1)
    code.call_int("PyTime_PerfCounterRaw", reading)
    return code.word(reading, 0)
