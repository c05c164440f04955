"""What actop finds on this machine, and what it measures there."""

import importlib.metadata
import platform
from collections.abc import Iterator

from actop.activations.catalogue import get
from actop.bench.baselines import baselines
from actop.bench.devices import gpu_problem
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.launch import cache
from actop.launch.cpu import tuning
from actop.launch.cpu.limits import get_num_threads, limits
from actop.launch.cpu.pool import pool
from actop.launch.cpu.processor import processor
from actop.launch.cpu.threads import WORKQUEUE_NOTE
from actop.launch.cuda.backend import cuda
from actop.launch.kernel import Access, Kernel, Operand, Sums

_PACKAGES = ("numpy", "numba", "llvmlite", "numba-cuda", "torch")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _layer() -> str:
    try:
        layer = pool()
    except (ValueError, RuntimeError) as error:
        return f"none: {error}"
    return f"{layer} ({WORKQUEUE_NOTE})" if layer == "workqueue" else layer


def _gpu() -> str:
    if problem := gpu_problem():
        return f"none: {problem}"
    return "{}, compute capability {}.{}".format(cuda(0).device.name, *cuda(0).device.capability)


def describe() -> dict[str, str]:
    threads, problem = get_num_threads(), cache.problem()
    reasons = " and ".join(reason for reason, count in limits.all().items() if count == threads)
    return {
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "processor": f"{processor().name}, {processor().vector_bytes * 8}-bit vectors",
        "threads": f"{threads}, limited by {reasons}",
        "threading layer": _layer(),
        "GPU": _gpu(),
        "cache": f"{cache.root()}" + (f" (not in use: {problem})" if problem else ""),
    }


def dense_kernel(name: str, role: str, precision: Precision) -> Kernel:
    operator = get(name)
    method = operator._request(role, operator._functor.signature.defaults).method
    operands = (Operand(precision.name, Access.CONTIGUOUS),) * (len(method.names) + 1)
    return Kernel(
        method.lowered(precision, approximately=False), precision, operands, Sums.NONE, 0, 0
    )


def tune(name: str) -> Iterator[tuple[str, list[tuple[float, float | None]]]]:
    """Per method and precision: (seconds per element, the size at which threads start)."""
    threads = get_num_threads()
    for role in baselines(name):
        figures = []
        for precision in (SINGLE, DOUBLE):
            kernel = dense_kernel(name, role, precision)
            cost = tuning.cost(kernel)
            work = tuning.overhead(kernel, threads).break_even(threads) if threads > 1 else None
            figures.append((cost, work and work / cost))
        yield role, figures
