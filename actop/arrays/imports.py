"""Imports of the optional libraries, which wait until a call needs them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from actop.launch import jit

T = TypeVar("T")


class _Imported:
    """`sys.modules` by attribute, for code that torch.compile traces.

    Dynamo walks the whole of any dict that traced code reads, and fails if something is imported
    meanwhile, as by another thread. Of an object it reads only the attribute that is asked for.
    """

    def __init__(self) -> None:
        self.__dict__ = sys.modules


imported = _Imported()


def is_compiling() -> bool:
    """Whether Dynamo is tracing the caller, for torch.compile."""
    torch = getattr(imported, "torch", None)
    return torch is not None and torch.compiler.is_dynamo_compiling()


def has_instance(values: Iterable[Any], module: str, *classes: str) -> bool:
    """Whether a value is of one of a module's classes. It never imports the module."""
    found = sys.modules.get(module)
    kinds = tuple(getattr(found, name) for name in classes if hasattr(found, name))
    return any(isinstance(value, kinds) for value in values)


def lazy(importer: Callable[[], T]) -> Callable[[], T]:
    """Runs a function that imports only once, and safely: a fork within would hang the child."""
    return cache(jit.indivisible()(importer))


@contextmanager
def needing_cupy() -> Iterator[None]:
    """Guards imports that need CuPy for CUDA, and says what to install if it is missing."""
    try:
        with jit.indivisible():
            yield
    except ImportError as error:
        raise RuntimeError(
            "actop needs CuPy for this, with cuBLAS: install actop with its extra "
            f"[cupy13] or [cupy12], whichever matches the driver ({error})"
        ) from error
    if sys.modules["cupy"].cuda.runtime.is_hip:
        raise RuntimeError("actop needs an NVIDIA GPU, and this CuPy is built for ROCm")
