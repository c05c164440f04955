"""The few calls into the CUDA driver, and the builtin that launches a kernel.

The launch is `cuLaunchKernel` itself, because numba's takes several times as long.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from actop.codegen.builder import I32, Int
from actop.launch import jit
from actop.launch.native.python import Builtin, Python
from actop.launch.plan import Launch

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # the two streams that a stream of 0 can mean
_OLDEST_DRIVER = 12000
_PARAMETER_BUFFER, _PARAMETER_SIZE, _PARAMETER_END = 1, 2, 0
_CALLED_NATIVELY = (
    "cuLaunchKernel",
    "cuCtxGetCurrent",
    "cuCtxGetId",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
)


def _raise(status: int, function: str = "cuLaunchKernel") -> None:
    from cuda.bindings import driver

    reason = driver.cuGetErrorString(driver.CUresult(status))[1] or b"unknown error"
    raise RuntimeError(f"CUDA error {int(status)} in {function}: {reason.decode()}")


@functools.cache
def _binding(function: str) -> Any:
    from cuda.bindings import driver

    return getattr(driver, function)


def call(function: str, *args: object) -> Any:
    """Calls the driver, raises if it fails, and gives the call's first result if it has one."""
    status, *results = _binding(function)(*args)
    if status:
        _raise(status, function)
    return results[0] if results else None


@functools.cache
def _start() -> Any:
    """Initialises the driver, and gives its Python bindings."""
    from cuda.bindings import driver

    try:
        version = call("cuDriverGetVersion")
    except Exception as error:  # its class differs between versions of the bindings
        raise RuntimeError("no NVIDIA driver was found") from error
    if version < _OLDEST_DRIVER:
        raise RuntimeError("actop needs an NVIDIA driver for CUDA 12 or later")
    call("cuInit", 0)
    on_legacy_stream = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM.value
    for function in _CALLED_NATIVELY:
        address = call("cuGetProcAddress", function.encode(), _OLDEST_DRIVER, on_legacy_stream)
        jit.provide(f"actop_{function}", int(address))
    jit.provide("actop_raise", id(_raise))
    return driver


def ordinal_of(address: int) -> int:
    attribute = _start().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call("cuPointerGetAttribute", attribute, address))


class Gpu:
    """A GPU and its primary context, the one that torch, CuPy and numba share."""

    def __init__(self, ordinal: int) -> None:
        attributes = _start().CUdevice_attribute
        self.ordinal = ordinal
        self._device = device = call("cuDeviceGet", ordinal)
        major, minor = (
            getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
            for part in ("MAJOR", "MINOR")
        )
        self.capability = (
            call("cuDeviceGetAttribute", major, device),
            call("cuDeviceGetAttribute", minor, device),
        )
        self.name: str = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self.driver_version: int = call("cuDriverGetVersion")

    @functools.cache  # noqa: B019  (a GPU lives as long as the process)
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and lets this thread load code during a graph's capture."""
        relaxed = _start().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuCtxPushCurrent", self._context())
        mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuCtxPopCurrent")

    @contextmanager
    def finished_on(self, stream: int | None) -> Iterator[Any]:
        """Waits for the block's work. Its default stream is a new one, outside any capture."""
        with self.current(), ExitStack() as undo:
            if stream is None:
                stream = call(
                    "cuStreamCreate", _start().CUstream_flags.CU_STREAM_NON_BLOCKING.value
                )
                undo.callback(call, "cuStreamDestroy", stream)
            yield stream
            call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(call("cuStreamIsCapturing", stream))

    def load(self, entry: str, image: bytes) -> int:
        """Loads a cubin, and gives its kernel's handle, which outlives a reset of the context."""
        with self.current():
            library = call("cuLibraryLoadData", image, [], [], 0, [], [], 0)
            return int(call("cuLibraryGetKernel", library, entry.encode()))

    def order(self, earlier: Collection[int], later: Collection[int]) -> None:
        """Makes the `later` streams, but not the host, wait for what is now in the `earlier`."""
        with self.current():
            event = call("cuEventCreate", _start().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
            try:
                for stream in earlier:
                    call("cuEventRecord", event, stream)
                    for waiting in later:
                        call("cuStreamWaitEvent", waiting, event, 0)
            finally:
                call("cuEventDestroy", event)

    def launcher(
        self,
        kernel: int,
        stream: Callable[[], int],
        block: int,
        threads_per_task: int,
        shared_bytes: int = 0,
    ) -> Launch:
        """Makes the launch of a loaded kernel, in blocks of `block` threads."""
        context = self._context()
        with self.current():
            function = call("cuKernelGetFunction", kernel)
            generation = call("cuCtxGetId", context)
        handles = kernel, int(function), generation, int(context)
        return _launch.bind(_Configuration(*handles, block, threads_per_task, shared_bytes, stream))


class _Configuration(NamedTuple):
    kernel: int
    # The same kernel in the context, which is quicker to launch but goes stale at a reset, as by
    # `numba.cuda.close()`. That gives the context a new number.
    function: int
    generation: int
    context: int
    block: int
    threads_per_task: int
    shared_bytes: int
    stream: Callable[[], int]


def _emit_launch(py: Python, configuration: Int, arguments: Int) -> None:
    code, own = py.code, py.fields(configuration, _Configuration)
    stream = py.call_for_int(own.pop("stream"))
    kernel, function, generation, context, block, threads_per_task, shared_bytes = map(
        py.as_int, own.values()
    )
    words, tasks = code.word(arguments, 0), py.as_int(code.word(arguments, 1))

    blocks, one = (tasks * threads_per_task).ceil_div(block), I32(1)
    shape = code.c_int(blocks), one, one, code.c_int(block), one, one, code.c_int(shared_bytes)
    size = code.words(py.length(words))
    extra = code.words(_PARAMETER_BUFFER, py.content(words), _PARAMETER_SIZE, size, _PARAMETER_END)
    # A full launch queue blocks, so other Python threads may run meanwhile.
    with py.without_gil():
        # Another device may be current, and a new thread has no context at all.
        current = code.words(0)
        code.call_int("actop_cuCtxGetCurrent", current)
        switches = code.word(current, 0) != context
        with code.when(switches, likely=False):
            code.call_int("actop_cuCtxPushCurrent", context)
        now = code.words(0)
        code.call_int("actop_cuCtxGetId", context, now)
        handle = code.choose(code.word(now, 0) == generation, function, kernel)
        status = code.call_int("actop_cuLaunchKernel", handle, *shape, stream, 0, extra)
        with code.when(switches, likely=False):
            code.call_int("actop_cuCtxPopCurrent", current)
    with code.when(status != 0, likely=False):
        number = py.new_int(status)
        py.call(code.symbol("actop_raise"), number)
        py.release(number)
        code.give(0)
    py.give_none()


_launch = Builtin("cuda_launch", _emit_launch)
