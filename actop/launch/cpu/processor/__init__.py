"""The processor that kernels are compiled for. Each family has a module here."""

import functools

from actop.launch import jit
from actop.launch.cpu.processor import arm, x86
from actop.launch.cpu.processor.base import Processor
from actop.launch.system import system

CACHE_LINE = 64  # bytes
_MOST_CACHE_BYTES = 32 * 2**20


def described(triple: str, name: str, listed: str) -> Processor:
    """Describes a processor from LLVM's names for it and for its features."""
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if triple.startswith("x86_64"):
        return x86.described(name, features)
    if triple.startswith(("aarch64", "arm64")):
        return arm.described(name, features)
    return Processor(name)


@functools.cache
def processor() -> Processor:
    return described(*jit.target())


def last_cache_bytes() -> int:
    """Gives the bytes of last-level cache that a call can count on.

    A larger cache serves many cores. With 300 MB, bypassing it was still quicker from 32 MB on.
    """
    return min(system.last_cache_bytes() or _MOST_CACHE_BYTES, _MOST_CACHE_BYTES)
