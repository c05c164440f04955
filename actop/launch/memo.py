"""Tables of what calls have learnt, which must not grow for ever."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V, most: int = 4096) -> V:
    """Stores a value unless `key` has one, and gives the entry. A full table is first cleared."""
    if len(table) >= most and key not in table:
        table.clear()
    return table.setdefault(key, value)
