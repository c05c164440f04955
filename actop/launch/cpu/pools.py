"""The pools that launches may borrow: torch's, and numba's, whose private interface stays here.

actop starts neither. Once numba's OpenMP layer has started, it kills any child that uses it.
"""

import ctypes
import functools
import importlib
import os
import sys
from typing import Any

from numba.core import config
from numba.np.ufunc import parallel

from actop.launch.cpu.driver import gate
from actop.launch.cpu.team import NUMBAS_POOL, TORCHS_POOL, ThreadingLayer
from actop.launch.native.python import keep_forever
from actop.launch.system import system

_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}
_BINDING = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"

is_forked = system.was_forked()
"""Whether no pool may be borrowed, since GNU OpenMP hangs in a child whose parent has used it."""

_libraries: list[ctypes.CDLL] = []  # of the pools that may be borrowed


def layer() -> str | None:
    """Names numba's threading layer, if the program has started it."""
    return str(parallel.threading_layer()) if parallel._is_initialized else None


def _find_layer() -> int:
    """Gives the address of its ThreadingLayer, or else zero."""
    if (name := layer()) and not gate.layer:
        module = importlib.import_module(f"numba.np.ufunc.{_MODULES[name]}")
        functions = module.parallel_for, module.get_num_threads, module.set_num_threads
        # Resizing an OpenMP team costs half a millisecond.
        own = ThreadingLayer(*functions, size=config.NUMBA_NUM_THREADS, keeps_team=name == "omp")
        gate.layer = keep_forever(own)
        if name != "workqueue" and not is_forked:  # which aborts if two threads use it
            _libraries.append(ctypes.CDLL(module.__file__))
            gate.shares_layer = True
    return int(gate.layer)


def torchs_extension() -> Any:
    """Gives the module `torch._C` once it has loaded. A mock of it has no file."""
    extension = sys.modules.get("torch._C")
    return extension if hasattr(extension, "__file__") else None


@functools.cache
def _find_torchs(extension: Any) -> None:
    """Finds the loop of torch's stable C interface, which versions before 2.11 may lack."""
    library = system.linked(extension.__file__, "torch_cpu")
    if loop := getattr(library, "torch_parallel_for", None):
        _libraries.append(library)
        gate.count_torchs = extension.get_num_threads
        gate.torchs_for = ctypes.cast(loop, ctypes.c_void_p).value


def find() -> list[int]:
    """Lists the pools that may be borrowed now."""
    if not is_forked and (extension := torchs_extension()):
        _find_torchs(extension)
    _find_layer()
    return [TORCHS_POOL] * bool(gate.torchs_for) + [NUMBAS_POOL] * gate.shares_layer


def size(pool: int) -> int:
    return int(gate.count_torchs() if pool == TORCHS_POOL else parallel._get_num_threads())


def bound_cores() -> set[int]:
    """Gives all OpenMP's cores if it binds its threads, since it then pins the caller to one."""
    is_asked = any(name in os.environ for name in _BINDING)
    return set().union(*map(system.openmp_cores, _libraries)) if is_asked and find() else set()


def numbas_limit() -> int:
    """Gives the calling thread's count from `numba.set_num_threads`, if that has lowered it."""
    if _find_layer() and (threads := parallel._get_num_threads()) < config.NUMBA_NUM_THREADS:
        return int(threads)
    return sys.maxsize


def _before_fork() -> None:
    """A launch may have been the first to use a pool, and its team would hang the child's torch."""
    for library in _libraries if gate.has_borrowed else ():
        system.end_openmp_team(library)


def _in_child() -> None:
    global is_forked
    is_forked, gate.shares_layer, gate.torchs_for = True, 0, 0
    _libraries.clear()


gate.find_layer = _find_layer
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
