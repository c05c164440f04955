"""Operators in pickles: by name if they can be imported, and otherwise by what they compute.

That is the graphs that have been traced, so the receiver computes what the sender does, and the
formulas' code if more may need tracing. Format 1 held the code alone. Format 2 had no views,
gathers or reductions over several axes, and is otherwise the same.

Stored pickles name `restore` and the functions after it, and the operations in a graph.
"""

import functools
import importlib
import inspect
import io
import os
import pickle
import sys
from typing import Any

from numba import cloudpickle

from actop.functor.expression import from_listing, to_listing
from actop.functor.functor import Functor, Variant
from actop.interop.tokens import live

_FORMAT = 3


def _import_name(operator: Any) -> str | None:
    """The name under which the operator's module holds it."""
    module = sys.modules.get(operator.__module__)
    name: str = operator.__name__
    if getattr(module, name, None) is operator:
        return name
    return next(
        (k for k, v in list(getattr(module, "__dict__", {}).items()) if v is operator), None
    )


def _is_importable(operator: Any) -> bool:
    # A worker's __main__ is another script, or an older state of this notebook.
    return operator.__module__ not in ("__main__", "__mp_main__") and bool(_import_name(operator))


def _has_reference(operator: Any) -> bool:
    """Whether an operator pickles as a name, or as the `grad` of another."""
    return bool(operator._origin) or operator._functor.is_builtin or _is_importable(operator)


def reduce(operator: Any, token: str) -> Any:
    name = _import_name(operator)
    if _is_importable(operator):
        return name
    if operator._functor.is_builtin:  # one that only `actop.get` knows
        return _builtin, (operator.__name__,)
    stream = io.BytesIO()
    _Pickler(stream, type(operator)).dump(operator)
    token, tag = f"{token}@{os.getpid()}", sys.implementation.cache_tag
    return restore, (_FORMAT, token, operator.__module__, name, tag, stream.getvalue())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """One pickler for all the operators that a formula refers to, since they may form a cycle."""

    def __init__(self, stream: io.BytesIO, kind: type) -> None:
        super().__init__(stream)
        self._kind = kind

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._kind) and not _has_reference(value):
            return object.__new__, (self._kind,), value.__getstate__()
        if isinstance(value, Variant):
            return _variant, (value.functor, value.key)
        if isinstance(value, Functor) and value.is_builtin:
            return _builtin_functor, (value.name,)
        if isinstance(value, Functor):
            arguments = value.name, value.signature.declared
            return _new_functor, arguments, _functor_state(value), None, None, _fill_functor
        return super().reducer_override(value)


def _functor_state(functor: Functor) -> tuple[Any, ...]:
    graphs = {
        (options, role): to_listing(roots)
        for options, variant in list(functor.variants.items())
        for role, roots in list(variant.traces.items())
    }
    # Without options there is one variant, and a formula that it has traced never runs again.
    formulas = {role: None if ((), role) in graphs else f for role, f in functor.formulas.items()}
    return functor.used, formulas, graphs


def restore(version: int, token: str, module: str, name: str | None, tag: str, code: bytes) -> Any:
    if version > _FORMAT:
        raise pickle.UnpicklingError("this operator was pickled by a later version of actop")
    # A forked child has the operator too, but perhaps from before the call that froze it.
    token, _, process = token.partition("@")
    if process == str(os.getpid()) and (operator := live.get(token)) is not None:
        return operator
    if tag == sys.implementation.cache_tag:
        # One that is not frozen can still be given a derivative, so it is never shared.
        shared = _rebuild(token, code)
        return shared if shared._functor.used else pickle.loads(code)
    if name is None:
        raise pickle.UnpicklingError(f"an operator without an importable name opens only in {tag}")
    return getattr(importlib.import_module(module), name)


@functools.lru_cache(maxsize=64)
def _rebuild(token: str, code: bytes) -> Any:
    """Cached, so that a worker plans an operator's calls once and not once per task."""
    return pickle.loads(code)


def _builtin(name: str) -> Any:
    return importlib.import_module("actop").get(name)


def _builtin_functor(name: str) -> Any:
    return _builtin(name).__getstate__()[0]


def _new_functor(name: str, declared: inspect.Signature) -> Functor:
    return Functor(name, declared)


def _fill_functor(functor: Functor, state: tuple[Any, ...]) -> None:
    functor.used, functor.formulas, graphs = state
    for (options, role), listing in graphs.items():
        functor.variant_with(options).traces[role] = from_listing(listing)


def _variant(functor: Functor, options: tuple[Any, ...]) -> Variant:
    return functor.variant_with(options)


def _fill(operator: Any, state: tuple[str, dict[Any, Any]]) -> None:
    """Restores an operator from a pickle of format 1."""
    name, formulas = state
    value = formulas["value"]
    functor = Functor(name, inspect.signature(value))
    functor.formulas = formulas
    operator.__setstate__((functor, name, getattr(value, "__module__", ""), value.__doc__))
