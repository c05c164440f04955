"""Nested named tuples, which Python flattens into words and generated code reads back."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar

from actop.codegen.builder import VOID, Code, Int

T = TypeVar("T")


def flatten(words: Any) -> list[Any]:
    if isinstance(words, tuple | list):
        return [word for part in words for word in flatten(part)]
    return [words]


def read(kind: type[T], words: Iterator[Any]) -> T:
    """Builds a named tuple from the next words. Any other type is one word."""
    if not hasattr(kind, "_fields"):
        return next(words)
    return kind(*[read(field, words) for field in kind.__annotations__.values()])


def read_at(kind: type[T], code: Code, address: Int) -> T:
    return read(kind, map(partial(code.word, address), count()))


def length(kind: type) -> int:
    return len(flatten(read(kind, count())))


def call(code: Code, function: Int, arguments: tuple[Any, ...]) -> None:
    """Calls a subroutine whose one argument is the address of a named tuple."""
    code.call(function, VOID, code.words(*flatten(arguments)))
