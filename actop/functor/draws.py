"""Notices a formula that draws a random number, which tracing would turn into a constant."""

import pickle
import random
import re
import time
from collections.abc import Callable, Sized
from functools import partial
from gc import get_referents
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from actop.functor.expression import Value
from actop.functor.snapshot import is_own, names_in

_RETRIES = 8
_MOST_ITEMS = 100  # in a container that is searched
_PAUSE = 0.02  # seconds, in which another thread that draws would show itself
_TELLTALES = re.compile(
    r"\w*(rand|rng)\w*|(normal|uniform|bernoulli|poisson|exponential|r?sample|rvs|secrets)_?"
)
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def without_draws(
    what: str, formula: Callable[..., Any], trace: Callable[[], tuple[Value, ...]]
) -> tuple[Value, ...]:
    """The graphs that `trace` gives. Only a formula that looks as if it draws is run again."""
    names, objects = _reach(formula)
    own = [each for each in objects if issubclass(type(each), _GENERATORS)]
    graphs = trace()
    if not (own or any(map(_TELLTALES.fullmatch, names))):
        return graphs
    states, is_constant = [_state(own)], True
    for _ in range(_RETRIES):
        is_constant = is_constant and list(map(id, trace())) == list(map(id, graphs))
        states.append(_state(own))
    # A draw that only decides a branch may fall the same way each time, but moves its generator.
    if is_constant and len(set(states)) == len(states):
        time.sleep(_PAUSE)
        is_constant = _state(own) != states[-1]
    if not is_constant:
        raise TypeError(
            f"{what} draws a random number, which would be the same in every call and at every "
            "element: pass the noise as an input"
        )
    return graphs


def _reach(formula: Callable[..., Any]) -> tuple[set[str], list[Any]]:
    """The names in the code of the formula and of its helpers, and the objects that those name."""
    names, met = {"__call__", "forward", "_modules"}, dict[int, Any]()
    waiting: list[Any] = [formula]
    while waiting:
        if id(value := waiting.pop()) in met:
            continue
        met[id(value)] = value
        if type(value) is FunctionType and is_own(value.__module__, formula):
            names |= (own := names_in(value.__code__))
            waiting += [value.__globals__[name] for name in own & value.__globals__.keys()]
            waiting += [*get_referents(*value.__closure__ or ()), value.__defaults__]
        elif type(value) in (MethodType, BuiltinMethodType, partial, tuple, list, dict):
            is_large = isinstance(value, Sized) and len(value) > _MOST_ITEMS
            waiting += [] if is_large else get_referents(value)
        elif type(value) is not ModuleType or is_own(value.__name__, formula):
            classes = [each for each in type(value).__mro__ if is_own(each.__module__, formula)]
            for space in (getattr(owner, "__dict__", {}) for owner in (value, *classes)):
                waiting += [space[name] for name in names if name in space]
    return names, list(met.values())


def _state(generators: list[Any]) -> bytes:
    """The state of these generators, and of Python's and NumPy's global ones."""
    stateful = [each for each in generators if not isinstance(each, random.SystemRandom)]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), stateful))
