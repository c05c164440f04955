"""The pools that launches may borrow: torch's, and numba's, whose private interface stays here."""

import ctypes
import functools
import importlib
import multiprocessing
import threading

import numba
from numba.core import config
from numba.np.ufunc import parallel

from actop.launch import jit
from actop.launch.cpu.driver import gate
from actop.launch.cpu.limits import limits
from actop.launch.cpu.team import ThreadingLayer
from actop.launch.native.python import keep_forever
from actop.launch.system import system

_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}


def _will_be_tbb() -> bool:
    choice = str(config.THREADING_LAYER).lower()
    if choice == "default":
        choice = next(name for name in config.THREADING_LAYER_PRIORITY if name != "workqueue")
    if choice in ("omp", "workqueue"):
        return False
    try:
        importlib.import_module("numba.np.ufunc.tbbpool")
    except ImportError:
        return False
    return True


def _start_elsewhere() -> None:
    """Starts the pool on another thread, or OpenMP would reset the count that torch shares."""
    errors: list[Exception] = []

    def start() -> None:
        try:
            parallel._launch_threads()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=start, name="actop-start")
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


@functools.cache
def layer() -> str:
    """Starts numba's threading layer, without disturbing the host, and names it or its failure."""
    with jit.indivisible():
        start_method = multiprocessing.get_start_method(allow_none=True)
        try:
            if _will_be_tbb():  # TBB survives a fork only from the thread that started it
                parallel._launch_threads()
            elif not parallel._is_initialized:
                _start_elsewhere()
        except (ValueError, RuntimeError) as error:  # no layer loads, or no thread can start
            return f"none: {error}"
        finally:
            if start_method is None:
                multiprocessing.set_start_method(None, force=True)
        name = str(numba.threading_layer())
        module = importlib.import_module(f"numba.np.ufunc.{_MODULES[name]}")
        functions = module.parallel_for, module.get_num_threads, module.set_num_threads
        # Resizing an OpenMP team costs half a millisecond.
        gate.layer = keep_forever(ThreadingLayer(*functions, keeps_team=name == "omp"))
        # The workqueue aborts if two threads use it. GNU OpenMP hangs or kills a child whose parent
        # has used it, through numba or torch.
        gate.shares_layer = name != "workqueue" and not limits.is_forked
    return name


@functools.cache
def borrow_torchs(extension: str) -> None:
    """Finds the loop of torch's stable C interface, by the file of the module `torch._C`.

    Only on Linux are numba's OpenMP threads torch's too, and two pools that spin would fight.
    """
    if not limits.is_forked:  # GNU OpenMP would hang, if the parent had used it
        loop = system.linked(extension, "torch_cpu").torch_parallel_for
        gate.torchs_for = ctypes.cast(loop, ctypes.c_void_p).value


def is_shared() -> bool:
    """Tells whether launches may run on numba's threads, once the layer has started."""
    return bool(gate.shares_layer)


def numbas_limit() -> int:
    """Gives the calling thread's `numba.get_num_threads()`, if there is a layer to ask."""
    return numba.get_num_threads() if layer() in _MODULES else config.NUMBA_NUM_THREADS
