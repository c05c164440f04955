"""A routine in torch's words, one call for each operation.

It never branches on a size, so a traced graph serves them all.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actop.functor.axis import COUNT, POSITION, Along, is_reduction
from actop.functor.expression import Value, rewrite, walk, where
from actop.functor.functor import Variant
from actop.functor.precision import Precision, for_dtype
from actop.functor.records import RECORDS
from actop.interop import spelling
from actop.interop.torch import names
from actop.interop.torch.library import DTYPES, TORCH
from actop.ops.formula import rules
from actop.ops.formula.bound import Bound
from actop.ops.formula.routine import Routine


def _clip(x: Tensor, low: Any, high: Any) -> Tensor:
    low, high = (
        None if _is_number(b) and b == idle else b
        for b, idle in [(low, -math.inf), (high, math.inf)]
    )
    if isinstance(low, Tensor) == isinstance(high, Tensor) and (
        low is not None or high is not None
    ):
        return x.clamp(low, high)
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


def _mean_error(x: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    return (x - x.mean(dim, keepdim)).mean(dim, keepdim)


def _ldexp(x: Tensor, n: Tensor) -> Tensor:
    """Scales by 2^n in three steps. torch takes one, which fails where 2^n is out of range."""
    most = 2.5 * math.log2(torch.finfo(x.dtype).max)
    third = ((n := n.clamp(-most, most)) / 3).round()
    return x * third.exp2() * third.exp2() * (n - 2 * third).exp2()


def _amax(x: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    """-inf for an empty row, where torch's raises. A symbolic size is never 0."""
    is_empty = any(type(x.shape[axis]) is int and x.shape[axis] == 0 for axis in dim)
    return x.sum(dim, keepdim) - math.inf if is_empty else x.amax(dim, keepdim)


# These take numbers as well as tensors, though a clip only as its bounds.
_WITH_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": lambda a, b: ~(a == b),  # torch 2.11 cannot shard `ne` of two tensors
    "and": operator.and_,
    "or": operator.or_,
    "where": torch.where,
    "clip": _clip,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "rint": torch.round,
    "detach": Tensor.detach,
    "sign": lambda x: x.sign().where(x == x, math.nan),  # torch's is 0 for a NaN
    "ldexp": _ldexp,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": _amax,
    "mean_error": _mean_error,
}


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor)


def is_named(value: Value) -> bool:
    """Whether a node calls a built-in that torch has, with parameters that are plain numbers."""
    if value.op != "call" or not names.has_name(value.payload):
        return False
    floats = value.args[1 + len(value.payload.functor.signature.inputs) :]
    return all(each.op in ("constant", "parameter") for each in floats)


def _has_own_function(value: Value) -> bool:
    """torch's ndtr loses the left tail."""
    return value.op in _OTHERS or (bool(RECORDS[value.op].torch) and value.op != "ndtr")


def _with_exact_zero(old: Value, args: tuple[Value, ...]) -> Value | None:
    """A compiled graph has no branch to rescue a slope in, but 0 * inf need not be a NaN there."""
    if old.op != "times" or any(arg.op == "constant" for arg in args):
        return None
    return where((args[0] == 0) | (args[1] == 0), 0, args[0] * args[1])


def spell(
    bound: Bound,
    inputs: Sequence[Any],
    outputs: Sequence[Value] = (),
    *,
    by_name: bool = False,
    speller: "type[Speller] | None" = None,
) -> list[Tensor]:
    """The results, from the routine's own graph or from `outputs`.

    Inputs and parameters are tensors or numbers. With `by_name`, built-ins become torch's own.
    """
    routine = bound.routine
    dtype, gradient_dtypes = rules.dtypes(routine, TORCH, inputs)
    precision = routine.precision(dtype)

    def is_kept(value: Value) -> bool:
        return _has_own_function(value) or (by_name and is_named(value))

    graph = for_dtype(outputs or routine.program.outputs, dtype, on_tensors=True)
    graph = rewrite(graph, _with_exact_zero) if routine.has_rescues else graph
    graph = spelling.plain(graph, precision, is_kept)
    words = (speller or Speller)(routine, precision, inputs, bound.parameters)
    results: list[Tensor] = []
    for place, (output, like) in enumerate(zip(graph, routine.like, strict=True)):
        own = dtype if like is None else gradient_dtypes[like]
        y = words.result(place, output, None if like is None else inputs[like])
        y = y if place in routine.types.unrounded else _to(y, DTYPES[own])
        results.append(y.clone() if any(y is each for each in (*inputs, *results)) else y)
    return results


def grid_routine(variant: Variant) -> tuple[Bound, int, int]:
    """A fake quantizer's call from its ranges to its step and zero point, and its end levels."""
    assert variant.functor.grid
    program, first, last = variant.functor.grid(*variant.options)
    routine = Routine("grid", program, variant.functor.signature.inputs[1:], like=(None, None))
    return Bound(routine, ()), first, last


def _to(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype is not dtype else value


def _elements_in(value: Value) -> set[int]:
    """The inputs that it depends on, other than through a reduction."""
    return {each.payload for each in walk([value], is_reduction) if each.op == "input"}


class Speller:
    """Turns the nodes of a graph into torch's operations, each node once."""

    def __init__(
        self, routine: Routine, precision: Precision, inputs: Sequence[Any], floats: Sequence[Any]
    ) -> None:
        self._routine, self.dtype = routine, DTYPES[precision.name]
        self._inputs: list[Any] = [
            _to(v, self.dtype) if isinstance(v, Tensor) else float(v) for v in inputs
        ]
        self._floats = [_to(value, self.dtype) for value in floats]
        self.like = next(value for value in self._inputs if isinstance(value, Tensor))
        self._known: dict[Value, Any] = {}
        self._along = routine.along or Along(())

    def result(self, place: int, output: Value, like: Any) -> Tensor:
        """`like` is the input that it is the gradient of, if any."""
        y, is_per_row = self.tensor(self._value(output)), place in self._along.row_outputs
        is_shaped = self._is_reduced(output) if is_per_row else self._is_whole(output)
        if not is_shaped:
            whole = self._broadcast(y)
            y = y.expand(rules.row_shape(self._routine, whole.shape)) if is_per_row else whole
        y = y if like is None else y.sum_to_size(getattr(like, "shape", ()))
        return y if is_shaped else y.clone()

    def _is_whole(self, value: Value) -> bool:
        """Whether a node has the inputs' broadcast shape already."""
        places = range(self._routine.leading, len(self._inputs))
        return {i for i in places if getattr(self._inputs[i], "ndim", 0)} <= _elements_in(value)

    def _is_reduced(self, value: Value) -> bool:
        """Whether a node has the inputs' broadcast shape, but for one element in each row."""
        is_per_row = _elements_in(value) <= {*self._along.row_inputs}
        return is_per_row and any(map(is_reduction, walk([value])))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        shaped = [each for each in self._inputs if getattr(each, "ndim", 0)]
        return torch.broadcast_tensors(tensor, *shaped)[0]

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self.like.new_full((), value, dtype=torch.bool if type(value) is bool else None)

    def _value(self, root: Value) -> Any:
        known = self._known
        for value in spelling.needed(root):
            if value not in known:
                args = value.args[1:] if value.op == "call" else value.args
                known[value] = self._operate(value, [known[arg] for arg in args])
        return known[root]

    def _operate(self, value: Value, args: list[Any]) -> Any:
        op = value.op
        if op in ("input", "parameter"):
            return (self._inputs if op == "input" else self._floats)[value.payload]
        if op in ("constant", "truth"):
            return value.payload
        if value is COUNT:
            return self._broadcast(self.tensor(1.0)).sum(self._along.axes, keepdim=True)
        if value is POSITION:
            axis = self._along.picks[0].axis
            length = self._broadcast(self.tensor(1.0)).shape[axis]
            positions = torch.arange(length, device=self.like.device).to(self.dtype)
            return positions.reshape(-1, *[1] * (-axis - 1))
        if is_reduction(value):
            x, is_whole = self.tensor(args[0]), self._is_whole(value.args[0])
            return _REDUCTIONS[op](x if is_whole else self._broadcast(x), self._along.axes, True)
        if op == "where" and _is_number(args[0]):
            chosen, other = args[1:] if args[0] else args[:0:-1]
            return chosen if _is_number(other) else torch.where(self.tensor(True), chosen, other)
        if all(map(_is_number, args)) and RECORDS[op].numpy:
            with np.errstate(all="ignore"):
                return spelling.function_of(value)(*map(np.asarray, args)).item()
        return self.call(value, args)

    def call(self, value: Value, args: list[Any]) -> Tensor:
        op = value.op
        if op == "call":
            count = len(value.payload.functor.signature.inputs)
            return names.call(value.payload, [self.tensor(args[0]), *args[1:count]], args[count:])
        if op == "narrow":
            return _to(_to(self.tensor(args[0]), DTYPES[value.payload]), self.dtype)
        if op == "polygamma":
            return torch.polygamma(int(args[0]), self.tensor(args[1]))
        if op == "nextafter":
            pair = (_to(self.tensor(each), DTYPES[value.payload]) for each in args)
            return _to(torch.nextafter(*pair), self.dtype)
        if op not in _WITH_NUMBERS:
            name = RECORDS[op].torch.partition(" ")[0]
            function = _OTHERS.get(op) or getattr(torch, name, None) or getattr(torch.special, name)
            return function(*map(self.tensor, args))
        if op == "clip" or (op == "where" and all(map(_is_number, args[1:]))):
            args[op == "where"] = self.tensor(args[op == "where"])
        if op == "divide" and _is_number(args[0]) and args[0] != 1:
            args[0] = self.tensor(args[0])  # or torch would multiply it by a rounded reciprocal
        return _WITH_NUMBERS[op](*args)
