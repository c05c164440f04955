"""Hugging Face's gated MLPs, with `act(gate) * up` as one operator. Pickles name the class."""

import copy
import inspect
import operator
from types import MethodType
from typing import Any

from torch import fx, nn
from torch.nn.modules import module as every_module

from actop.activations.gated import geglu, glu, reglu, swiglu
from actop.nn.activation import Activation
from actop.nn.replacements import InPlace, Replacement, is_exported_as_stock
from actop.operator import functor_of

_FUSED = {"silu": swiglu, "gelu": geglu, "relu": reglu, "sigmoid": glu}
_IMMUTABLE = bool | int | float | str | MethodType | None
_MISSING = object()


def can_fuse(module: Any) -> bool:
    """Whether a module applies an activation in `_FUSED`, with no hook that fusing would skip."""
    if type(module) not in (Activation, Replacement, InPlace) or "forward" in vars(module):
        return False
    if getattr(module, "inplace", False):
        return False
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    functor = functor_of(module.operator)
    return functor.is_builtin and functor.name in _FUSED and not any(map(len, hooks))


def _has_global_hook() -> bool:
    hooks = (
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )
    return any(map(len, hooks))


class GatedMLP(nn.Module):
    """down(act(gate(x)) * up(x)), on the children of the module that it replaces."""

    # The children's names: the activation, down, then gate and up, or one child that gives both.
    parts: tuple[str, ...]
    argument = "x"  # the input's name in the stock `forward`
    # The other attributes that the stock `forward` read, such as a `limit` of None.
    assumed: frozenset[str] = frozenset()
    stock: type[nn.Module]

    def forward(self, x: Any = None, **named: Any) -> Any:
        if x is None and self.argument in named:
            x = named.pop(self.argument)
        if x is None or (isinstance(named, dict) and named):  # fx passes a proxy as `named`
            raise TypeError(f"forward takes one tensor, {self.argument}")
        act, down, *projections = [getattr(self, name) for name in self.parts]
        halves = [projection(x) for projection in projections]
        gate, up = halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)
        if not can_fuse(act) or _has_global_hook() or is_exported_as_stock(gate):
            return down(act(gate) * up)
        gate = act.widened(gate) if isinstance(act, Replacement) else gate
        return down(_FUSED[act.operator.__name__](gate, up, **act.options))

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute. Changing one in `assumed` restores the stock class."""
        if name in self.assumed and value is not getattr(self, name, _MISSING):
            self.__class__ = self.stock  # type: ignore[assignment]
            for own in ("parts", "argument", "assumed", "stock"):
                del vars(self)[own]
        nn.Module.__setattr__(self, name, value)


class _ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def fused(module: nn.Module) -> GatedMLP | None:
    """A `GatedMLP` for a module whose `forward` is just that formula in both modes, or None."""
    kind = type(module)
    is_candidate = kind.__module__.startswith("transformers") and "forward" not in vars(module)
    if not is_candidate or not 3 <= len(list(module.children())) <= 4:
        return None
    read: set[str] = set()
    found = {_traced_parts(module, read, training=training) for training in (True, False)}
    if len(found) > 1 or (parts := found.pop()) is None:
        return None
    assumed = frozenset(read - {*parts, *dir(nn.Module), *vars(nn.Module())})
    # A change inside an attribute, such as a `config`, would go unseen.
    if not all(isinstance(getattr(module, name, None), _IMMUTABLE) for name in assumed):
        return None
    argument = next(iter(inspect.signature(module.forward).parameters))
    new = GatedMLP()
    vars(new).update(vars(module), parts=parts, argument=argument)
    if assumed:
        vars(new).update(assumed=assumed, stock=kind)
    return new


def _traced_parts(module: nn.Module, read: set[str], *, training: bool) -> tuple[str, ...] | None:
    """The `parts` that a trace of `forward` finds. `read` gains the attributes that it reads."""

    def noting(self: nn.Module, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    stand_in = copy.copy(module)
    stand_in.training, before = training, dict(vars(stand_in))
    try:
        stand_in.__class__ = type("Noting", (type(module),), {"__getattribute__": noting})
        nodes = list(_ChildrenAsLeaves().trace(stand_in).nodes)
    except Exception:  # whatever a forward does that a trace cannot follow
        return None
    has_changed = any(before.get(k) is not v for k, v in vars(stand_in).items() if k != "training")
    return None if has_changed else _match(nodes)


def _input_of(node: Any) -> Any:
    """The argument of a node that calls a child with one argument, or None."""
    is_call = isinstance(node, fx.Node) and node.op == "call_module" and "." not in str(node.target)
    return node.args[0] if is_call and len(node.args) == 1 and not node.kwargs else None


def _match(nodes: list[Any]) -> tuple[str, ...] | None:
    x, (down,) = nodes[0], nodes[-1].args
    if getattr(product := _input_of(down), "target", None) is not operator.mul:
        return None
    for act, up in (product.args, product.args[::-1]):
        gate = _input_of(act)
        if len(nodes) == 7 and _input_of(gate) is x and _input_of(up) is x:
            return act.target, down.target, gate.target, up.target
        if len(nodes) == 9 and (both := _halved(gate, up)) and _input_of(both) is x:
            return act.target, down.target, both.target
    return None


def _halved(gate: Any, up: Any) -> Any:
    """The node whose two halves along the last axis are `gate` and `up`, or None."""
    if any(getattr(each, "target", None) is not operator.getitem for each in (gate, up)):
        return None
    chunk = gate.args[0]
    is_pair = (gate.args, up.args) == ((chunk, 0), (chunk, 1)) and chunk.target == "chunk"
    return (
        chunk.args[0] if is_pair and (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1) else None
    )
