"""numba's code generator, without its Python front end. Its private interfaces stay in here.

Typing a first `@njit` function takes longer than importing numba. A kernel that is already LLVM IR
needs none of that.
"""

import functools
import marshal
import os
from collections.abc import Callable
from typing import Any

import numpy.ma  # noqa: F401  (numba imports it lazily, which a fork could interrupt)
from llvmlite import binding, ir
from numba.core import externals
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from actop.launch import cache

lock: Any = global_compiler_lock
"""Held around all that actop does only once. A fork waits for it, so no child sees half of that."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

_libraries: dict[object, tuple[Any, int]] = {}  # by key; machine code lives as long as the process


@functools.cache
def _codegen() -> Any:
    externals.c_math_functions.install(None)
    return JITCPUCodegen("actop")


def target() -> tuple[str, str, str]:
    """(triple, processor, features), as NUMBA_CPU_NAME and NUMBA_CPU_FEATURES leave them."""
    with lock:
        triple, processor, features = _codegen().magic_tuple()
    return triple, processor, features


def provide(symbol: str, address: int) -> None:
    """Lets generated code refer to this address by name."""
    with lock:
        binding.add_symbol(symbol, address)


def compile_library(symbol: str, build: Callable[[ir.Module, str], None]) -> Any:
    with lock:
        library = _codegen().create_library(symbol)
        library.enable_object_caching()
        module = library.create_ir_module(symbol)
        build(module, symbol)
        library.add_ir_module(module)
        library.finalize()
    return library


def function(key: object, build: Callable[[ir.Module, str], None]) -> int:
    """The address of the function that `build` defines under the name it is given.

    `key` must determine the code. The name holds its digest, so two kernels never collide.
    """
    with lock:
        if key in _libraries:
            return _libraries[key][1]
        name = cache.digest(key, target())
        symbol = f"actop_{name}"
        if (stored := cache.load(name)) is not None:
            library = _codegen().unserialize_library(marshal.loads(stored))
        else:
            library = compile_library(symbol, build)
            cache.store(name, marshal.dumps(library.serialize_using_object_code()))
        _libraries[key] = library, library.get_pointer_to_function(symbol)
        return _libraries[key][1]
