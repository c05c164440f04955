"""A layer's call with `devices=`, from its arguments to its result."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from actop.arrays.library import Array
from actop.layers.algebra import NUMPY_ALGEBRA
from actop.layers.devices import entries, hosts
from actop.layers.devices.work import Work
from actop.layers.epilogue import Epilogue


class Sharer(Protocol):
    """Cuts one checked call into tiles."""

    def cost(self) -> tuple[float, float, int]:
        """(operations, bytes to move, the size of a real sum)"""
        ...

    def work(self, found: Sequence[entries.Entry]) -> Work: ...


def call(
    check: Callable[..., Any],
    forward: Callable[[Any, Array], object],
    sharer_of: Callable[[Any, Array], Sharer],
    a: Any,
    b: Any,
    epilogue: Epilogue,
    out: Any,
    devices: Any,
    device_memory: Any,
) -> Any:
    """The first three are the layer's. `forward` serves empty operands, which have no tiles."""
    found = entries.find(epilogue.title, devices, device_memory)
    view = hosts.Views(epilogue.title, (a, b, *epilogue.inputs))
    epilogue = epilogue._replace(inputs=tuple(map(view.of, epilogue.inputs)))
    target = view.of_out(out)
    checked = check(NUMPY_ALGEBRA, view.of(a), view.of(b), epilogue, target)
    checked = checked._replace(dtype=view.dtype() or checked.dtype)
    a, b, *_ = checked.arrays
    if target is None:
        target = NUMPY_ALGEBRA.ordered(checked.shape, checked.dtype, a, checked.order)
    if a.size and b.size:
        sharer = sharer_of(checked, np.asarray(target))
        found = entries.worthwhile(found, *sharer.cost())
        work = sharer.work(found)
        view.note_writing(out)
        entries.run(work, found)
    else:
        forward(checked, target)
    return view.returned(target) if out is None else out
