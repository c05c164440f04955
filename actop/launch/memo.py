"""Tables of what calls have learnt, which must not grow for ever."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V, most: int = 4096) -> V:
    """Gives what the table then has under `key`. A full table starts afresh."""
    if len(table) >= most and key not in table:
        table.clear()
    return table.setdefault(key, value)
