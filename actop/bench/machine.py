"""What actop finds on this machine."""

import importlib.metadata
import platform

from actop.bench.devices import gpu_problem
from actop.launch import cache
from actop.launch.cpu import pools
from actop.launch.cpu.limits import get_num_threads, limits
from actop.launch.cpu.processor import processor
from actop.launch.cuda.devices import gpu

_PACKAGES = ("numpy", "numba", "llvmlite", "numba-cuda", "torch")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gpu() -> str:
    if problem := gpu_problem():
        return f"none: {problem}"
    return "{}, compute capability {}.{}".format(gpu(0).name, *gpu(0).capability)


def describe() -> dict[str, str]:
    threads, problem = get_num_threads(), cache.problem()
    reasons = " and ".join(reason for reason, count in limits.all().items() if count == threads)
    return {
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "processor": f"{processor().name}, {processor().vector_bytes * 8}-bit vectors",
        "threads": f"{threads}, limited by {reasons}",
        "threading layer": pools.layer() or "not started",
        "GPU": _gpu(),
        "cache": f"{cache.root()}" + (f" (not in use: {problem})" if problem else ""),
    }
