"""Compiles a kernel to a cubin, through numba.cuda and nvJitLink. Neither needs a GPU."""

import functools
import importlib.metadata
import marshal
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from actop.codegen.builder import Code, Int
from actop.launch import cache, jit
from actop.launch.kernel import BLOCK

_GLOBAL_MEMORY = 1  # the address space
MISSING_EXTRA = (
    "actop needs numba-cuda to run on a GPU: install actop with its extra "
    "[cuda13] or [cuda12], whichever matches the driver"
)


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(MISSING_EXTRA) from None


@functools.cache
def load_numba_cuda() -> Any:
    version()
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 needs this name, which NumPy 2.5 removed
        vars(np)["row_stack"] = np.vstack
    with jit.indivisible():
        from numba import cuda

    return cuda


class Source(NamedTuple):
    """What a GPU kernel is compiled from. The kernel's one argument is an array of words."""

    key: str  # determines the other fields
    words: int
    emit: Callable[[Code, Iterator[Int], tuple[int, int]], None]  # (code, words, capability)
    block: int = BLOCK  # the number of threads in a block
    blocks: int | None = None  # how many blocks must fit in a multiprocessor's registers


def ptx(source: Source, capability: tuple[int, int]) -> str:
    cuda = load_numba_cuda()
    from numba.cuda import types
    from numba.cuda.extending import intrinsic

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        code = Code(builder, _GLOBAL_MEMORY)
        words = (builder.extract_value(arguments[0], i) for i in range(source.words))
        source.emit(code, map(code.integer, words), capability)

    run = intrinsic(lambda _, words: (types.void(words), emit))

    def actop_kernel(words: tuple[int, ...]) -> None:
        run(words)

    signature = (types.UniTuple(types.int64, source.words),)
    # Left out, these two would follow numba's settings, which the cache's key does not hold.
    text = str(cuda.compile_ptx(actop_kernel, signature, cc=capability, debug=False, opt=True)[0])
    if source.blocks:  # the assembler shares the registers among these threads
        bounds = f".maxntid {source.block} .minnctapersm {source.blocks}"
        return re.sub(r"(\.entry [^)]*\))", rf"\1 {bounds}", text)
    return text


def _link(text: str, capability: tuple[int, int]) -> bytes:
    """Links PTX to a cubin, since a driver refuses PTX that is newer than itself."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text.encode(), len(text), "kernel")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        return bytes(image)
    except nvjitlink.nvJitLinkError as error:
        buffer = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, buffer)
        log = buffer.decode(errors="replace").strip("\0\n ") or str(error)
    finally:
        nvjitlink.destroy(linker)
    # Installing torch can leave nvJitLink older than NVVM, which marks its PTX with the newest
    # version that it knows. The kernels use only older instructions, and the linker checks that.
    if known := re.search(r"Unsupported \.version .*current version is '([\d.]+)'", log):
        older = re.sub(r"(?m)^\.version .*$", f".version {known[1]}", text)
        if older != text:
            return _link(older, capability)
    raise RuntimeError(
        f"nvJitLink {'.'.join(map(str, nvjitlink.version()))} could not link a kernel. If it is "
        "older than NVVM, install one version of both nvidia-nvjitlink and nvidia-nvvm (for CUDA "
        f"12, of nvidia-nvjitlink-cu12 and nvidia-cuda-nvcc-cu12). Its log:\n{log}"
    )


def cubin(source: Source, capability: tuple[int, int], driver: int = 0) -> tuple[str, bytes]:
    """Gives the entry's name and the cubin, for a CUDA driver of the version `driver`."""

    def make() -> bytes:
        text = ptx(source, capability)
        (entry,) = re.findall(r"\.entry (\w+)", text)
        return marshal.dumps((entry, _link(text, capability)))

    with jit.indivisible():
        entry, image = marshal.loads(
            cache.fetch(cache.digest(source.key, capability, version(), driver), make)
        )
    return entry, image
