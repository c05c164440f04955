"""numba's threading layer, started without disturbing the host. Its private parts stay in here."""

import functools
import importlib
import multiprocessing
import threading

import numba
from numba.core import config
from numba.np.ufunc import parallel

from actop.launch import jit
from actop.launch.cpu.driver import gate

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
    """Starting OpenMP sets the thread count of the thread that does it, which torch shares."""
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
def pool() -> str:
    """Starts the layer and gives its name.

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
        layer = numba.threading_layer()
        module = importlib.import_module(f"numba.np.ufunc.{_MODULES[layer]}")
        for function in ("parallel_for", "get_num_threads", "set_num_threads"):
            setattr(gate, function, getattr(module, function))
        gate.keeps_team = layer == "omp"  # resizing its team costs half a millisecond
    return str(layer)
