"""What a user's formula runs on. It means what a NumPy value or a tensor would, or is refused."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from actop.functor.axis import broadcast_with
from actop.functor.dtypes import dtype_of, names_torch
from actop.functor.elementary.logic import is_boolean
from actop.functor.elementary.reductions import Extreme
from actop.functor.expression import ON_TENSORS, Value, as_scalar, truth_of
from actop.functor.lengths import length_in_trace, view_in_trace
from actop.functor.records import NUMPY, TORCH, Record
from actop.functor.refusals import ONE_AT_A_TIME, refusal, refuse
from actop.functor.views import indexed, parsed

_REDUCTIONS = ("sum", "mean", "var", "std", "max", "min")  # the libraries differ in these methods
_NUMPY_METHODS = ("astype", "copy", "conjugate")  # PyTorch has the others under the same names
# These may return their argument's memory, where a change in place would show in both.
_VIEWS = (
    *("detach", "contiguous", "to", "type", "type_as", "half", "bfloat16", "float", "double"),
    *("squeeze", "unsqueeze"),
)
_torch_calls: ContextVar[set[str]] = ContextVar("torch_calls")


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[..., Element]:
    def operate(*operands: Any) -> Any:
        is_python = all(map(_is_python, operands))
        operands = operands[::-1] if reflected else operands
        return _call(NUMPY[ufunc.__name__], operands, {}, ufunc, is_python=is_python)

    return operate


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[..., Element], Callable[..., Element]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


class Element:
    """One element of an array, or a float parameter, whose value is not yet known.

    `is_python` marks a parameter, and what Python's operators make of parameters and numbers.
    Python's booleans add as integers, and NumPy's as booleans.
    """

    __slots__ = ("_is_python", "_is_shared", "_value")

    device = "cpu"  # for constants such as torch.tensor(2.0, device=x.device)

    def __init__(self, value: Value, *, is_python: bool = False) -> None:
        self._value, self._is_python, self._is_shared = value, is_python, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance(parameter, float)` take the branch that it takes for a float."""
        if not self._is_python:
            return Element
        return bool if self._value.is_condition else float

    @property
    def dtype(self) -> Any:
        return dtype_of(self._value, sys._getframe(1))

    @property
    def real(self) -> Element:
        return self

    @property
    def data(self) -> Any:
        return _in_torch("detach", self)

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __pow__, __rpow__ = _both_ways(np.power)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __lt__, __gt__ = _both_ways(np.less)
    __le__, __ge__ = _both_ways(np.less_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __pos__, __neg__ = _operator(np.positive), _operator(np.negative)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __round__(self, digits: int = 0) -> Any:
        return _call(NUMPY["round"], (self, digits), {}, is_python=self._is_python)

    def __getitem__(self, key: Any) -> Element:
        view_in_trace(self._value)  # for its check
        view = Element(indexed(self._value, parsed(key)))
        self._is_shared = view._is_shared = True
        return view

    def __len__(self) -> int:
        return length_in_trace(self._value)

    def __iter__(self) -> Iterator[Element]:
        return map(self.__getitem__, range(len(self)))

    __bool__ = refusal(
        "`if`, `and`, `or`, `min` or `max` on an element or a float parameter: "
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
    )
    __hash__ = refusal(
        "an element or a float parameter in a set, or as a key: "
        "write np.where((p == a) | (p == b), ...), or make it an int or string parameter"
    )
    __float__ = __int__ = __index__ = refusal(
        "float(), int() or the math module on an element: write np.exp for math.exp, and so on"
    )
    __array__ = refusal("np.asarray or np.float32 on an element: use it as it is, or .astype")
    __setitem__ = refusal("x[mask] = value: write x = np.where(mask, value, x)")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = refusal("<< or >>: write np.ldexp")
    __matmul__ = __rmatmul__ = refusal(f"@ (matmul): {ONE_AT_A_TIME}")

    def __getattr__(self, name: str) -> Any:
        if name in _NUMPY_METHODS:
            return lambda *args, **keywords: _call(NUMPY[name], (self, *args), keywords)
        if name in _REDUCTIONS:
            return partial(_reduction, name, names_torch(sys._getframe(1)), self)
        if name in ("clip", "round", "squeeze"):  # NumPy has them too, so they are not noted
            return partial(torch_calls()(_in_torch), name, self)
        if name == "where":
            return lambda condition, other: _in_torch(name, condition, self, other)
        if name == "polygamma":
            return lambda n: _in_torch(name, n, self)
        if name.removesuffix("_") in TORCH:
            return partial(_in_torch, name, self)
        owners = np.ndarray, getattr(sys.modules.get("torch"), "Tensor", None)
        if not name.startswith("_") and any(hasattr(owner, name) for owner in owners):
            refuse(name, is_attribute=True)
        raise AttributeError(f"an element in an activation has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in NUMPY:
            refuse(name)
        if kwargs:
            raise TypeError(f"an activation cannot pass {next(iter(kwargs))}= to {name}")
        return _call(NUMPY[name], args, {}, ufunc)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name not in NUMPY or function is not getattr(np, name, None):
            refuse(name)
        if name == "nan_to_num":  # the record takes PyTorch's arguments, which lack `copy`
            if not kwargs.pop("copy", all(args[1:2])):
                raise TypeError("an activation cannot pass copy=False: use what nan_to_num returns")
            args = (args[0], *args[2:])
        if name == "polyval" and args and type(args[0]) is Element:
            args = (list(args[0]), *args[1:])
        return _call(NUMPY[name], args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__.removeprefix("special_").lstrip("_")
        return _in_torch(name, *args, **kwargs or {})

    def __repr__(self) -> str:
        return f"<element: {self._value.op}>"


def unwrap(value: Any) -> Any:
    """Elements as their nodes, also in a list, and arrays without axes as numbers."""
    if type(value) in (list, tuple):
        return [unwrap(item) for item in value]
    return value._value if type(value) is Element else as_scalar(value)


def wrap(result: Value | tuple[Value, ...], *, is_python: bool = False) -> Any:
    if isinstance(result, Extreme):
        return Extreme(Element(result.values))
    if isinstance(result, tuple):
        return tuple(Element(value, is_python=is_python) for value in result)
    return Element(result, is_python=is_python)


def _is_python(value: object) -> bool:
    return value._is_python if type(value) is Element else type(value) in (float, int, bool)


def _call(
    record: Record,
    args: Any,
    keywords: dict[str, Any],
    ufunc: Any = None,
    *,
    is_python: bool = False,
) -> Any:
    if keywords.get("out") is not None:
        raise TypeError(f"an activation cannot pass out= to {record.name}: use what it returns")
    operands = unwrap(args)
    named = {name: unwrap(value) for name, value in keywords.items() if name != "out"}
    result = record.graph(*operands, **named)
    if isinstance(result, Value) and record.name != "to":  # whose other operand is only a dtype
        given = (*operands, *named.values())
        lists = (each if type(each) is list else [each] for each in given)
        result = broadcast_with(result, chain.from_iterable(lists))
    # Some ufuncs give a boolean for booleans, such as np.maximum, and +, which is then "or".
    keeps_booleans = isinstance(ufunc, np.ufunc) and "?" * ufunc.nin + "->?" in ufunc.types
    if keeps_booleans and not is_python and all(map(is_boolean, operands)):
        result = truth_of(result)
    return wrap(result, is_python=is_python)


def _reduction(name: str, is_in_torch: bool, /, *args: Any, **keywords: Any) -> Any:
    """Calls NumPy's or PyTorch's method of this name, as the keywords tell.

    Without any, the arrays decide what `var` divides by, and the calling function what `max` gives.
    """
    has_operand = len(args) > 1 and not isinstance(args[1], int | np.integer | tuple | list | None)
    if keywords.keys() & {"dim", "keepdim", "unbiased", "other"} or has_operand or len(args) > 2:
        return _in_torch(name, *args, **keywords)
    if not keywords.keys() & {"axis", "keepdims", "ddof", "correction"}:
        if name in ("var", "std"):
            return _call(NUMPY[name], args, {**keywords, "ddof": ON_TENSORS})
        if is_in_torch and name in ("max", "min"):
            return _in_torch(name, *args, **keywords)
    return _call(NUMPY[name], args, keywords)


def _in_torch(name: str, /, *args: Any, inplace: bool = False, **keywords: Any) -> Any:
    """Calls a function or a method by its name in PyTorch."""
    record = TORCH.get(name.removesuffix("_")) or refuse(name)
    if "torch" in sys.modules and not sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            "an activation cannot use torch.no_grad() or an autograd.Function: "
            "write x.detach(), or give an operator its own @derivative"
        )
    _torch_calls.get(set()).add(name)
    for operand in ("condition", "input", "other", "exponent"):
        args += (keywords.pop(operand),) if operand in keywords else ()
    result = _call(record, args, keywords, getattr(np, record.numpy.partition(" ")[0], None))
    first = args[0]
    if inplace or name.endswith("_"):
        if type(first) is not Element or first._is_shared:
            raise TypeError(f"{name} would also change a value that shares its memory: clone() it")
        first._value = result._value
        return first
    if name in _VIEWS and type(first) is Element and not first._value.is_condition:
        first._is_shared = result._is_shared = True
    return result


@contextmanager
def torch_calls() -> Iterator[set[str]]:
    """Collects the names of the functions and methods of PyTorch's own that a formula calls."""
    token = _torch_calls.set(called := set[str]())
    try:
        yield called
    finally:
        _torch_calls.reset(token)


@contextmanager
def gradients_enabled() -> Iterator[None]:
    """Enables gradients, so that a formula's `torch.no_grad()` can be told from its caller's."""
    torch = sys.modules.get("torch")
    with torch.enable_grad() if torch and not torch.is_grad_enabled() else nullcontext():
        yield
