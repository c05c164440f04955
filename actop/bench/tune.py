"""What the tuner measures for an operator on this machine."""

from collections.abc import Iterator
from typing import NamedTuple

from actop.bench.subjects import at_defaults
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.kernels import cpu
from actop.launch.cpu import tuning
from actop.launch.cpu.limits import get_num_threads
from actop.launch.kernel import Access, Kernel, Operand, Sums


class Tuned(NamedTuple):
    seconds_per_element: float
    parallel_from: float | None  # elements


def dense_kernel(name: str, method: str, precision: Precision) -> Kernel:
    """The kernel that contiguous arrays get, at the default parameters."""
    routine = at_defaults(name, method).routine
    operands = (Operand(precision.name, Access.CONTIGUOUS),) * len((*routine.names, *routine.like))
    program, working = routine.lowered(precision.name), routine.precision(precision.name)
    return Kernel(program, working, operands, Sums.NONE, kept_axes=0, summed_axes=0)


def measure(name: str, method: str) -> Iterator[Tuned]:
    """Yields the tuner's figures for a method, in float32 and then in float64."""
    threads = get_num_threads()
    for precision in (SINGLE, DOUBLE):
        kernel = dense_kernel(name, method, precision)
        cost = cpu.cost(kernel)
        work = tuning.overhead(threads).break_even(threads) if threads > 1 else None
        yield Tuned(cost, work and work / cost)
