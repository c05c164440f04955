"""Generated functions, compiled or read from the cache on first use.

They are LLVM IR from the start. numba's Python front end is left out, because typing a first
`@njit` function takes longer than importing numba.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy.ma  # noqa: F401  (numba imports it lazily, which a fork could interrupt)
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from actop.functor.locks import fork_safe
from actop.launch import cache, interrupts, llvm

# The bare lock: an interrupt inside numba's Python wrapper would leave it held.
lock: Any = fork_safe(global_compiler_lock._lock)
"""This lock guards all one-time work."""

_addresses: dict[object, int] = {}  # by key


@contextmanager
def indivisible() -> Iterator[None]:
    """Runs a block that no other thread, fork or interrupt sees half done."""
    with interrupts.postponed(), lock:
        yield


def target() -> tuple[str, str, str]:
    """Gives the triple, the processor and the features that code is generated for."""
    with indivisible():
        return llvm.target()


def digest(*parts: object) -> str:
    """Names a cache entry that depends on the machine code made here."""
    with indivisible():
        return cache.digest(*parts, llvm.settings())


def provide(symbol: str, address: int) -> None:
    """Lets generated code refer to this address by name."""
    with indivisible():
        binding.add_symbol(symbol, address)


def function(key: object, build: Callable[[ir.Module, str], None]) -> int:
    """Gives the address of the function that `build` defines under the name it is given.

    `key` must determine the code. The name holds its digest, so two kernels never collide.
    """
    with lock:
        if key not in _addresses:
            name = digest(key)
            symbol = f"actop_{name}"
            content = cache.fetch(name, lambda: _compile(symbol, build))
            with indivisible():
                _addresses[key] = llvm.load(content, symbol)
        return _addresses[key]


def _compile(symbol: str, build: Callable[[ir.Module, str], None]) -> bytes:
    module = ir.Module(symbol)
    build(module, symbol)
    with indivisible():
        return llvm.compile_object(module)
