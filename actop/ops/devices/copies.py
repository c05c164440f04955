"""The host's half of a transfer: between a piece of an array and a pinned buffer.

One thread copies at a tenth of the speed of the bus, so where they can, actop's kernels do it on
all the cores. Python threads would queue for the GIL.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeAlias

import numpy as np

from actop.arrays.library import CPU, Array
from actop.arrays.numpy_library import float_name
from actop.interop.route import run
from actop.ops.formula.bound import COPY

Copy: TypeAlias = Callable[[Array, Array], object]  # (source, target)

_copier = ThreadPoolExecutor(1, "actop-copier")  # its thread starts with the first copy


def copy_for(devices: Sequence[int]) -> Copy:
    """How the GPUs among these entries copy. Beside a CPU entry each has only its own thread."""
    if CPU in devices:
        return _alone
    return partial(_by_kernel, _in_turns if devices[1:] else _at_once)


def _alone(source: Array, target: Array) -> None:
    np.copyto(target, source, casting="unsafe")


def _by_kernel(copy: Copy, source: Array, target: Array) -> None:
    is_dense = all(each.strides[-1] == each.itemsize for each in (source, target))
    if source.dtype.kind == "c" and source.dtype == target.dtype and is_dense:
        source, target = (each.view(each.real.dtype) for each in (source, target))
    (copy if float_name(target.dtype) else _alone)(source, target)


def _at_once(source: Array, target: Array) -> None:
    run(COPY, (source,), target)


def _in_turns(source: Array, target: Array) -> None:
    """OpenMP would give each entry's thread its own team, and the teams would fight."""
    copy = _copier.submit(_at_once, source, target)
    try:
        copy.result()
    finally:
        wait([copy])  # also after Ctrl-C
