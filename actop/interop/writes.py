"""Notices that an input which a `vjp` holds has been changed. Only tensors keep such a record."""

from collections.abc import Sequence
from typing import Any

from actop.arrays.library import Library


class Watch:
    def __init__(self, title: str, library: Library, values: Sequence[Any]) -> None:
        self._title, self._library, self._values = title, library, values
        self._versions = library.versions(values)

    def check(self) -> None:
        if self._versions and self._versions != self._library.versions(self._values):
            raise ValueError(
                f"{self._title}: an input has been changed in place since vjp was called"
            )
