"""The pools that launches may borrow: torch's, and numba's, whose private interface stays here.

actop starts neither. Once numba's OpenMP layer has started, it kills any child that uses it.
"""

import ctypes
import functools
import importlib
import os
import sys

from numba.core import config
from numba.np.ufunc import parallel

from actop.launch.cpu.driver import gate
from actop.launch.cpu.team import NUMBAS_POOL, TORCHS_POOL, ThreadingLayer
from actop.launch.native.python import keep_forever
from actop.launch.system import system

_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}

is_forked = system.was_forked()
"""Whether no pool may be borrowed, since GNU OpenMP hangs in a child whose parent has used it."""

_borrowed: list[ctypes.CDLL] = []


def _find_layer() -> int:
    """Gives the address of numba's ThreadingLayer, or zero if the program has not started it."""
    if parallel._is_initialized and not gate.layer:
        name = parallel.threading_layer()
        module = importlib.import_module(f"numba.np.ufunc.{_MODULES[name]}")
        functions = module.parallel_for, module.get_num_threads, module.set_num_threads
        # Resizing an OpenMP team costs half a millisecond.
        layer = ThreadingLayer(*functions, size=config.NUMBA_NUM_THREADS, keeps_team=name == "omp")
        gate.layer = keep_forever(layer)
        if name != "workqueue" and not is_forked:  # which aborts if two threads use it
            _borrowed.append(ctypes.CDLL(module.__file__))
            gate.shares_layer = True
    return int(gate.layer)


@functools.cache
def find_torchs() -> None:
    """Finds the loop of torch's stable C interface, which versions before 2.11 may lack."""
    torch = sys.modules["torch"]
    library = system.linked(torch._C.__file__, "torch_cpu")
    if not is_forked and (loop := getattr(library, "torch_parallel_for", None)):
        _borrowed.append(library)
        gate.count_torchs = torch.get_num_threads
        gate.torchs_for = ctypes.cast(loop, ctypes.c_void_p).value


def sizes() -> dict[int, int]:
    """Finds the pools that may be borrowed now, and gives the threads of each."""
    if hasattr(sys.modules.get("torch"), "get_num_threads"):  # so its extension is loaded
        find_torchs()
    found = {TORCHS_POOL: gate.count_torchs()} if gate.torchs_for else {}
    if _find_layer() and gate.shares_layer:
        found[NUMBAS_POOL] = parallel._get_num_threads()
    return found


def numbas_limit() -> int:
    """Gives the calling thread's count from `numba.set_num_threads`, if that has lowered it."""
    if _find_layer() and (threads := parallel._get_num_threads()) < config.NUMBA_NUM_THREADS:
        return int(threads)
    return sys.maxsize


def _before_fork() -> None:
    """A launch may have been the first to use a pool, and its team would hang the child's torch."""
    for library in _borrowed:
        system.end_openmp_team(library)


def _in_child() -> None:
    global is_forked
    is_forked, gate.shares_layer, gate.torchs_for = True, 0, 0
    _borrowed.clear()


gate.find_layer = _find_layer
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
