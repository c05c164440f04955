"""A kernel's own words, as named tuples of numbers that may nest."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar

from actop.codegen.builder import Int

T = TypeVar("T")


def flatten(words: Any) -> list[int]:
    if isinstance(words, tuple | list):
        return [word for part in words for word in flatten(part)]
    return [int(words)]


def read(kind: type[T], word: Callable[[int], Int], first: int) -> T:
    """The same tuples in generated code, from this word on."""
    return _read(kind, map(word, count(first)))


def length(kind: type) -> int:
    return len(flatten(_read(kind, count())))


def _read(kind: Any, words: Iterator[Any]) -> Any:
    if not hasattr(kind, "_fields"):
        return next(words)
    return kind(*[_read(field, words) for field in kind.__annotations__.values()])
