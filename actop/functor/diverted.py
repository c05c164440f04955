"""Lets a formula call the functions of `scipy.special` that have no dispatch protocol.

They are plain Python, and would pass an element to `np.asarray`. A formula may hold one under any
name, so replacing the module's attribute would not do. While a formula is traced, each function's
code is swapped for code that sends a call on elements to its record, and any other to SciPy's code.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from actop.functor.element import Element, unwrap, wrap
from actop.functor.locks import fork_safe
from actop.functor.records import NUMPY

T = TypeVar("T")

_NAMES = ("logsumexp", "softmax", "log_softmax")
_traces: set[object] = set()  # in progress, in all threads
_originals: dict[FunctionType, CodeType] = {}
_swapping = fork_safe(threading.RLock())


def with_scipy(trace: Callable[[], T]) -> T:
    """Runs a trace with SciPy's functions diverted, and again if it failed for importing them."""
    token, functions = object(), _imported()
    try:
        with _swapping:
            _traces.add(token)
            for function, name in functions.items():
                if function not in _originals:
                    _originals[function] = function.__code__
                    function.__code__ = _trampoline(function, name)
        return trace()
    except Exception:
        if len(_imported()) <= len(functions):
            raise
    finally:
        with _swapping:
            _traces.discard(token)
            if not _traces:
                for function, code in _originals.items():
                    function.__code__ = code
                _originals.clear()
    return with_scipy(trace)


def _imported() -> dict[FunctionType, str]:
    """Those of SciPy's functions that exist by now, and whose code a trampoline can stand for."""
    module = sys.modules.get("scipy.special")
    found = ((inspect.unwrap(getattr(module, name, len)), name) for name in _NAMES)
    return {
        function: name
        for function, name in found
        if type(function) is FunctionType and not function.__closure__
        if not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    }


def _trampoline(function: FunctionType, name: str) -> CodeType:
    """Code with the function's own parameters, so that its signature and its defaults stay."""
    code = function.__code__
    original = FunctionType(code, function.__globals__)

    def call(*args: Any, **keywords: Any) -> Any:
        if not any(map(_has_element, (*args, *keywords.values()))):
            return original(*args, **keywords)
        named = {key: _unwrapped(name, value) for key, value in keywords.items()}
        return wrap(NUMPY[name].graph(*(_unwrapped(name, arg) for arg in args), **named))

    count = code.co_argcount
    names = code.co_varnames[: count + code.co_kwonlyargcount]
    passed = [*names[:count], *(f"{each}={each}" for each in names[count:])]
    # The code will run in SciPy's globals, so it can reach `call` only as one of its constants.
    source = f"lambda {', '.join(names)}: (...).__call__({', '.join(passed)})"
    template: CodeType = eval(compile(source, "<actop>", "eval")).__code__
    return template.replace(
        co_consts=tuple(call if each is ... else each for each in template.co_consts),
        co_argcount=count,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
    )


def _has_element(value: object) -> bool:
    if type(value) is list or type(value) is tuple:
        return Element in map(type, value)
    return type(value) is Element


def _unwrapped(name: str, value: Any) -> Any:
    if type(value) not in (list, tuple):
        return unwrap(value)
    if _has_element(value):
        raise TypeError(
            f"an activation cannot pass a list of elements to {name}, which works along an axis "
            "of an input: write it with np.logaddexp"
        )
    return value
