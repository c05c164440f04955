"""The pools of threads that actop can run on. Their private interfaces stay in here."""

import ctypes
import functools
import importlib
import multiprocessing
import os
import threading
import warnings

import numba
from numba.core import config
from numba.np.ufunc import parallel

from actop.launch import jit
from actop.launch.cpu import sleepers
from actop.launch.cpu.driver import gate
from actop.launch.cpu.team import Pool, ThreadingLayer
from actop.launch.native.python import keep_forever

WORKQUEUE_NOTE = (
    "numba's workqueue threading layer cannot be shared between Python threads, so actop uses one "
    "core per call while several are running; install tbb or an OpenMP runtime to lift this"
)
_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}

if hasattr(os, "register_at_fork"):  # a fork stops OpenBLAS's threads, so it waits for a launch
    _python, _lock = ctypes.CDLL(None), ctypes.c_void_p(gate.lock)
    _release = functools.partial(_python.PyThread_release_lock, _lock)
    os.register_at_fork(
        before=functools.partial(_python.PyThread_acquire_lock, _lock, 1),
        after_in_parent=_release,
        after_in_child=_release,
    )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_available() -> bool:
    """Tells whether numba's pool is safe. Its workqueue layer aborts if two threads use it."""
    if is_shared := layer() == "workqueue" and threading.active_count() > 1:
        warn_once(WORKQUEUE_NOTE)
    return not is_shared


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
    """Starts numba's pool, without disturbing the host, and gives the name of its threading layer.

    Raises ValueError if no layer loads, and RuntimeError if no thread can start.
    """
    with jit.indivisible():
        start_method = multiprocessing.get_start_method(allow_none=True)
        try:
            if _will_be_tbb():  # TBB survives a fork only from the thread that started it
                parallel._launch_threads()
            elif not parallel._is_initialized:
                _start_elsewhere()
        finally:
            if start_method is None:
                multiprocessing.set_start_method(None, force=True)
        name = str(numba.threading_layer())
        module = importlib.import_module(f"numba.np.ufunc.{_MODULES[name]}")
        functions = module.parallel_for, module.get_num_threads, module.set_num_threads
        # Resizing an OpenMP team costs half a millisecond.
        gate.layer = keep_forever(ThreadingLayer(*functions, keeps_team=name == "omp"))
        if name == "workqueue":
            gate.permit = is_available
    return name


@functools.cache
def openblas() -> int | None:
    """Finds the pool of NumPy's OpenBLAS, if it has threads and lets others use them."""
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    names = ("gotoblas_pthread", "blas_cpu_number")
    if not all(hasattr(library, name) for name in names):
        return None
    return keep_forever(
        Pool(*(ctypes.cast(library[name], ctypes.c_void_p).value for name in names))
    )


@functools.cache
def sleeping() -> int:
    with jit.indivisible():
        return keep_forever(sleepers.start(config.NUMBA_NUM_THREADS))
