"""What a formula cannot use: the reason, and the way out."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

ONE_AT_A_TIME = (
    "it sees one element at a time, and the sum, mean, var, std, max or min of its row; "
    "do the rest outside, and pass the result as an input"
)
_FOR_INTEGERS = ("gcd", "lcm", "left_shift", "right_shift", "bitwise_count")
_ALONG_AXES = (
    *("norm", "normalize", "matmul", "vecdot", "linear", "median", "cat", "concatenate", "stack"),
    *("chunk", "split", "expand", "dim", "numel", "diff", "roll", "einsum"),
)


def refusal(what: str) -> Callable[..., NoReturn]:
    """A method that always raises."""

    def method(*_: object, **__: object) -> NoReturn:
        raise TypeError(f"an activation cannot use {what}")

    return method


def refuse(name: str, *, is_attribute: bool = False) -> NoReturn:
    """Raises the TypeError for a function that has no record, with the likely reason."""
    if name in _FOR_INTEGERS:
        reason = "that is for integers, and an activation computes with floats"
    elif name in ("prelu", "glu"):
        reason = f"PyTorch's works along an axis; actop.{name} takes two operands that broadcast"
    elif name in _ALONG_AXES or hasattr(np.ndarray, name) or "." in name:
        reason = ONE_AT_A_TIME
    else:
        reason = "write it with the functions that the manual lists, or pass its result as an input"
    raise TypeError(f"an activation cannot use {'.' * is_attribute}{name}: {reason}")
