"""Compiles LLVM IR to machine code in this process, with numba's passes and settings.

numba's own code generator keeps every module for ever, and loads stored code through a ctypes
callback, where an interrupt is swallowed and leaves a null function. So this calls llvmlite itself.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, config, externals


@functools.cache
def target() -> tuple[str, str, str]:
    """Gives the triple, processor and features, after NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    chosen = config.CPU_FEATURES
    features = codegen.get_host_cpu_features() if chosen is None else chosen
    return binding.get_process_triple(), name, features


def settings() -> tuple[object, ...]:
    """Lists all that `compile_object` depends on, apart from its module and the versions."""
    return *target(), int(config.OPT), config.LOOP_VECTORIZE, config.SLP_VECTORIZE


def new_machine(triple: str, name: str, features: str, level: int) -> Any:
    codegen.initialize_llvm()
    architecture = binding.Target.from_triple(triple)
    relocation = {"x86": "static", "ppc": "pic"}.get(architecture.name[:3], "default")
    return architecture.create_target_machine(name, features, level, relocation, jit=True)


_machine = functools.cache(new_machine)


def _run_passes(module: Any, machine: Any, *, per_function: bool) -> None:
    options = binding.create_pipeline_tuning_options(int(config.OPT))
    options.loop_vectorization = config.LOOP_VECTORIZE
    options.slp_vectorization = config.SLP_VECTORIZE
    for unit in [f for f in module.functions if not f.is_declaration] if per_function else [module]:
        with binding.create_pass_builder(machine, options) as builder:
            passes = (
                builder.getFunctionPassManager() if per_function else builder.getModulePassManager()
            )
            passes.run(unit, builder)
            # llvmlite's `close` finds another class's `_dispose`, and leaks every pass.
            binding.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()


@contextmanager
def optimised(source: ir.Module, machine: Any) -> Iterator[Any]:
    # A context never frees its types and constants, so each module has its own.
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(source), context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _run_passes(module, machine, per_function=True)
        _run_passes(module, machine, per_function=False)
        yield module


def compile_object(source: ir.Module) -> bytes:
    """Optimises a module, and gives the content of its object file."""
    with optimised(source, machine := _machine(*target(), int(config.OPT))) as module:
        return bytes(machine.emit_object(module))


@functools.cache
def _engine() -> Any:
    externals.c_math_functions.install(None)
    machine = new_machine(*target(), 0)  # an engine owns its machine, which compiles nothing
    empty = binding.parse_assembly("")
    return binding.create_mcjit_compiler(empty, machine, config.USE_LLVMLITE_MEMORY_MANAGER)


def load(content: bytes, symbol: str) -> int:
    """Loads an object file for the life of the process, and gives a function's address."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(content))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
