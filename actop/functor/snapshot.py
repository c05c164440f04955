"""A copy of a formula that keeps reading what the formula would read now.

It copies the globals and closure that the formula names, and from there the user's own helpers,
objects, classes and modules, and small containers. Libraries and large data are shared.
`copy.deepcopy` would stop at every function, and duplicate a data set or an open file.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_ITEMS = 10_000
_MOST_DEPTH = 32
_DATA = (int, float, str, dict, list, tuple, set, np.generic, np.ndarray)
Names = frozenset[str]


def snapshot(formula: Callable[..., Any]) -> Callable[..., Any]:
    return _Copier(formula).copy(formula, frozenset())


def is_own(module: str | None, formula: Callable[..., Any]) -> bool:
    """Whether a module is the user's: in the formula's package, or not an installed library."""
    package, home = (
        str(name or "").partition(".")[0] for name in (module, getattr(formula, "__module__", ""))
    )
    if package in ("actop", "torch") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == home or not ("site-packages" in file or "dist-packages" in file)


class Namespace:
    """Stands for a module or a class, with some attributes fixed. Pickles name this class."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_original":  # asked while unpickling
            raise AttributeError(name)
        return getattr(self._original, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._original(*args, **keywords)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)


def names_in(code: CodeType) -> Names:
    """The globals and attributes that this code may read."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


class _Copier:
    def __init__(self, formula: Callable[..., Any]) -> None:
        self._is_own, self._depth = partial(is_own, formula=formula), 0
        self._copies: dict[object, Any] = {}  # by identity, which keeps cycles and sharing

    def copy(self, value: Any, names: Names) -> Any:
        """Copies `value`, for code that may look up the attributes `names` on it."""
        key = (id(value), names) if isinstance(value, ModuleType | type) else id(value)
        if key in self._copies or self._depth >= _MOST_DEPTH:
            return self._copies.get(key, value)
        self._depth += 1
        try:
            return self._new_copy(value, names)
        finally:
            self._depth -= 1

    def _new_copy(self, value: Any, names: Names) -> Any:
        again = partial(self.copy, names=names)
        if isinstance(value, FunctionType):
            return self._function(value) if self._is_own(value.__module__) else value
        if isinstance(value, MethodType):
            names |= names_in(value.__code__) if hasattr(value, "__code__") else frozenset()
            return MethodType(again(value.__func__), self.copy(value.__self__, names))
        if type(value) is partial:
            return partial(again(value.func), *again(value.args), **again(value.keywords))
        if isinstance(value, ModuleType | type):
            return self._namespace(value, names)
        if isinstance(value, np.ndarray):
            return value.copy() if value.size <= _MOST_ITEMS else value
        if isinstance(value, dict | list | tuple | set):
            return self._container(value, again) if len(value) <= _MOST_ITEMS else value
        return self._instance(value, names)

    def _function(self, function: FunctionType) -> FunctionType:
        names, closure = names_in(function.__code__), function.__closure__ or ()
        scope, cells = dict(function.__globals__), tuple(CellType() for _ in closure)
        new = self._copies[id(function)] = FunctionType(function.__code__, scope, closure=cells)
        for name in names & scope.keys():
            scope[name] = self.copy(scope[name], names)
        for cell, original in zip(cells, closure, strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                cell.cell_contents = self.copy(original.cell_contents, names)
        new.__defaults__ = self.copy(function.__defaults__, names)
        new.__kwdefaults__ = self.copy(function.__kwdefaults__, names)
        new.__annotations__, new.__doc__ = function.__annotations__, function.__doc__
        vars(new).update(vars(function))
        return new

    def _namespace(self, original: ModuleType | type, names: Names) -> Any:
        if isinstance(original, ModuleType):
            read = names & vars(original).keys() if self._is_own(original.__name__) else set()
        else:  # an enumeration, for one, is more than a namespace
            is_plain = type(original) is type and self._is_own(original.__module__)
            read = {n for n in names if is_plain and isinstance(getattr(original, n, None), _DATA)}
        if not read:
            return original
        new = self._copies[id(original), names] = Namespace(original)
        vars(new).update({name: self.copy(getattr(original, name), names) for name in read})
        return new

    def _container(self, original: Any, again: Callable[[Any], Any]) -> Any:
        if isinstance(original, tuple):
            return tuple(map(again, original)) if type(original) is tuple else original
        new = self._shallow(original)
        if new is not original and not isinstance(original, set):
            plain: Any = dict if isinstance(original, dict) else list  # a subclass may be read-only
            for key, item in list(original.items() if plain is dict else enumerate(original)):
                plain.__setitem__(new, key, again(item))
        return new

    def _instance(self, original: Any, names: Names) -> Any:
        kind, state = type(original), getattr(original, "__dict__", {})
        is_read = self._is_own(kind.__module__) or not names.isdisjoint(state)
        if not is_read or hasattr(kind, "__del__"):  # a second owner would close its resource
            return original
        new = self._shallow(original)
        if new is not original and state:
            vars(new).update({key: self.copy(item, names) for key, item in list(state.items())})
        return new

    def _shallow(self, original: Any) -> Any:
        try:
            return self._copies.setdefault(id(original), copy.copy(original))
        except Exception:  # it cannot be copied, for reasons of its own
            return original
