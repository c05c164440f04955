"""The few calls into the CUDA driver, and the builtin that launches a kernel."""

import ctypes
import functools
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from actop.codegen.builder import I32, WORD, Int
from actop.launch import jit
from actop.launch.cuda.loops import BLOCK
from actop.launch.job import Field
from actop.launch.native.python import Builtin, Python
from actop.launch.native.record import FilledJob

PER_THREAD_STREAM = 2
_CAPABILITY_ATTRIBUTES = (75, 76)
_POINTER_DEVICE = 9
_RELAXED_CAPTURE = 2
_WITHOUT_TIMING = 2
_PARAMETER_BUFFER, _PARAMETER_SIZE, _PARAMETER_END = 1, 2, 0
_CALLED_NATIVELY = (
    "cuLaunchKernel",
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)


def _check(library: ctypes.CDLL, what: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, byref(text))
        reason = (text.value or b"unknown error").decode()
        raise RuntimeError(f"CUDA error {status} in {what}: {reason}")


@functools.cache
def _library() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise RuntimeError(f"no NVIDIA driver was found ({name})") from None
    _check(library, "cuInit", library.cuInit(0))
    if not hasattr(library, "cuLibraryLoadData"):
        raise RuntimeError("actop needs an NVIDIA driver for CUDA 12 or later")
    for function in _CALLED_NATIVELY:
        jit.provide(f"actop_{function}", ctypes.cast(library[function], c_void_p).value or 0)
    jit.provide("actop_fail_launch", id(_fail_launch))
    return library


def _fail_launch(status: int) -> None:
    _check(_library(), "cuLaunchKernel", status)


def _call(function: str, *args: object) -> None:
    _check(_library(), function, _library()[function](*args))


def _integer(function: str, *args: object) -> int:
    result = c_int()
    _call(function, byref(result), *args)
    return result.value


def _handle(function: str, *args: object) -> c_void_p:
    result = c_void_p()
    _call(function, byref(result), *args)
    return result


def version() -> int:
    return _integer("cuDriverGetVersion")


def device_of(address: int) -> int:
    return _integer("cuPointerGetAttribute", _POINTER_DEVICE, ctypes.c_uint64(address))


class Device:
    """A GPU and its primary context, the one that torch, CuPy and numba share."""

    def __init__(self, ordinal: int) -> None:
        device = _integer("cuDeviceGet", ordinal)
        major, minor = (_integer("cuDeviceGetAttribute", a, device) for a in _CAPABILITY_ATTRIBUTES)
        self.capability = major, minor
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        self._device = device

    @functools.cache  # noqa: B019  (a device lives as long as the process)
    def context(self) -> int:
        return _handle("cuDevicePrimaryCtxRetain", self._device).value or 0

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Also lets this thread load code while a CUDA graph is being captured."""
        mode = c_int(_RELAXED_CAPTURE)
        _call("cuCtxPushCurrent_v2", c_void_p(self.context()))
        try:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        finally:
            _handle("cuCtxPopCurrent_v2")

    def load(self, entry: str, image: bytes) -> int:
        """A kernel's handle. That of a module would go stale when the context is reset."""
        with self._current():
            library = _handle("cuLibraryLoadData", image, None, None, 0, None, None, 0)
            kernel = _handle("cuLibraryGetKernel", library, entry.encode())
            _handle("cuKernelGetFunction", kernel)  # loads it now, and not in a launch
            return kernel.value or 0

    def generation(self) -> int:
        """A number that changes when the context is reset, as by `numba.cuda.close()`."""
        number = ctypes.c_uint64()
        _call("cuCtxGetId", c_void_p(self.context()), byref(number))
        return number.value

    def order(self, earlier: Collection[int], later: Collection[int]) -> None:
        """Makes the `later` streams, but not the host, wait for what is now in the `earlier`."""
        with self._current():
            event = _handle("cuEventCreate", _WITHOUT_TIMING)
            try:
                for stream in earlier:
                    _call("cuEventRecord", event, c_void_p(stream))
                    for waiting in later:
                        _call("cuStreamWaitEvent", c_void_p(waiting), event, 0)
            finally:
                _call("cuEventDestroy_v2", event)


def _launch(py: Python, record: Int, arguments: Int) -> None:
    """A `Run`, once bound to a record whose handle is [function, context]."""
    code = py.code
    job = FilledJob(py, record, arguments)
    function, context = code.word(job.handle, 0), code.word(job.handle, 1)
    stream = py.call_for_int(job.queue)

    blocks = code.c_int((job[Field.TASKS] << job[Field.TEAM_SHIFT]).ceil_div(BLOCK))
    shape = blocks, I32(1), I32(1), I32(BLOCK), I32(1), I32(1)
    size = code.words(job.length * WORD)
    extra = code.words(_PARAMETER_BUFFER, job.address, _PARAMETER_SIZE, size, _PARAMETER_END)
    # A full launch queue blocks, so other Python threads may run meanwhile.
    with py.without_gil():
        # Another device may be current, and a new thread has no context at all.
        current = code.words(0)
        code.call_int("actop_cuCtxGetCurrent", current)
        switches = code.word(current, 0) != context
        with code.when(switches, likely=False):
            code.call_int("actop_cuCtxPushCurrent_v2", context)
        status = code.call_int("actop_cuLaunchKernel", function, *shape, I32(0), stream, 0, extra)
        with code.when(switches, likely=False):
            code.call_int("actop_cuCtxPopCurrent_v2", current)
    with code.when(status != 0, likely=False):
        number = py.new_int(status)
        py.call(code.symbol("actop_fail_launch"), number)
        py.release(number)
        code.give(0)
    py.give_none()


launch = Builtin("cuda_launch", _launch)
