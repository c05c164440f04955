"""The host's half of a transfer: between a piece of an array and a pinned buffer.

One thread copies at a tenth of the speed of the bus, so where they can, actop's kernels do it on
all the cores. A pool of Python threads took twice as long, since they queue for the GIL.
"""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from actop.arrays.execute import execute
from actop.arrays.library import CPU, Array
from actop.arrays.numpy_library import Numpy, float_name
from actop.arrays.routine import Bound
from actop.launch.cpu import pools
from actop.launch.cpu.backend import Cpu
from actop.launch.plan import Backend
from actop.layers.epilogue import identity
from actop.operator import bind

Copy: TypeAlias = Callable[[Array, Array], object]  # (source, target)


def copy_for(devices: Sequence[int]) -> Copy:
    """For the GPUs among these entries. Beside a CPU entry each has only its own thread."""
    if CPU in devices:
        return _alone
    return partial(_by_kernel, _in_turns if devices[1:] and os.name == "posix" else _at_once)


def _alone(source: Array, target: Array) -> None:
    np.copyto(target, source, casting="unsafe")


def _by_kernel(copy: Copy, source: Array, target: Array) -> None:
    is_dense = all(each.strides[-1] == each.itemsize for each in (source, target))
    if source.dtype.kind == "c" and source.dtype == target.dtype and is_dense:
        source, target = (each.view(each.real.dtype) for each in (source, target))
    (copy if float_name(target.dtype) else _alone)(source, target)


def _at_once(source: Array, target: Array) -> None:
    identity(source, out=target)


class _OnSleepers(Numpy):
    """OpenMP would give each entry's thread its own team, and the teams would fight."""

    def backend(self, arrays: Sequence[Array]) -> Backend:
        return Cpu(limit=None, pool=pools.sleeping())


_turn = threading.Lock()
_own_plans = Bound(replace(bind(identity, "forward", {}).routine), ())


def _in_turns(source: Array, target: Array) -> None:
    with _turn:
        execute(_OnSleepers(), _own_plans, (source,), target)
