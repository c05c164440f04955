from typing import Any, NamedTuple

import numpy as np
import pytest

from tests.embedding import emulated
from tests.kinds import KINDS, marked


class Place(NamedTuple):
    """An array library on a device."""

    name: str
    device: str
    send: Any
    fetch: Any

    def look_up(self, tables, *arrays, **options):
        y = tables(*[a if a is None else self.send(a) for a in arrays], **options)
        assert type(y) is type(self.send(arrays[0]))
        return self.fetch(y)


def _place(name, monkeypatch):
    if name == "emulated":
        emulated.install(monkeypatch)
        return Place(name, "cuda:0", np.array, np.asarray)
    return Place(name, "cpu" if name in ("numpy", "cpu") else "cuda:0", *KINDS[name]())


@pytest.fixture(params=marked([*KINDS, "emulated"]))
def place(request, monkeypatch):
    """Every library."""
    return _place(request.param, monkeypatch)


@pytest.fixture(params=marked(["numpy", "cuda", "emulated"]))
def backend(request, monkeypatch):
    """One library for each kernel."""
    return _place(request.param, monkeypatch)
