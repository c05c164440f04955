"""A layer's call with `devices=`, from its arguments to its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from actop.arrays import checks
from actop.arrays.imports import has_instance, lazy
from actop.arrays.library import CPU, HALVES, Array, Library, is_number
from actop.arrays.numpy_library import NUMPY
from actop.arrays.overlap import is_at_risk
from actop.interop.containers import plain
from actop.interop.route import library_of, run
from actop.launch.planner import Buffer
from actop.ops.devices import entries
from actop.ops.devices.work import Ending
from actop.ops.layer import Layer


def call(layer: Layer, inputs: tuple[Any, ...], out: Any, devices: Any, memory: Any) -> Any:
    if has_instance(inputs, "dask.array", "Array"):
        entries.check(layer.title, devices, memory)
        each_block = partial(layer.again, devices=devices, device_memory=memory)
        return _by_axes()(layer, inputs, out, False, each_block)
    found, library = entries.find(layer.title, devices, memory), library_of(inputs)
    layer, values = layer.for_inputs(inputs), _admitted(layer, library, inputs, out)
    (result,) = checks.checked_results(layer, library, values, [out])
    if 0 in (*values[0].shape, *values[1].shape):  # which makes no tiles
        return run(layer, inputs, out)
    types = layer.types(library, values, library.autocast(values[0]))
    if types.is_exact and (exactness := layer.exactness(library, values)).needs_values(values):
        exactness.check(*[values[place] for place in exactness.places])
    y = library.allocator(result, values[0])[1](values[0]) if out is None else out
    a, b, *further, target = _arranged(layer, *[library.as_numpy(v) for v in (*values, y)])
    summed_in = "float32" if types.sums in HALVES else types.sums
    sharer = layer.sums.sharer(a, b, types, Ending(summed_in, layer.epilogue, further, target))
    found = entries.worthwhile(found, *sharer.cost())
    work = sharer.work(found)
    if out is not None and library.before_writing:
        library.before_writing((out,))
    entries.run(work, found)
    return y[()] if out is None and type(y) is np.ndarray and not y.ndim else y


@lazy
def _by_axes() -> Callable[..., Any]:
    from actop.interop.containers.dask_arrays import by_axes

    return by_axes


def _admitted(layer: Layer, library: Library, inputs: Sequence[Any], out: Any) -> list[Array]:
    """The inputs as the library's arrays. They may be larger than memory, so none is copied."""
    if library is NUMPY:
        values = plain.unwrapped(layer, inputs, [out])
    else:
        checks.check_inputs(layer, library, inputs)
        values = list(map(library.admit, layer.names, inputs))
    if any(library.device(value) != CPU for value in values if not is_number(value)):
        raise ValueError(f"{layer.title}: devices is for host arrays, and one is already on a GPU")
    checks.check_writable(layer, library, [out])
    library.check_for_numpy(layer.title, values, out)
    return values


def _arranged(layer: Layer, *arrays: Array) -> list[Array]:
    """Views of the inputs and the result. An input that a tile could change is copied."""
    *inputs, out = arrays
    written = [NUMPY.view(out)]
    inputs = [
        value.copy() if is_at_risk(NUMPY.view(value), written, is_read_once=place > 1) else value
        for place, value in enumerate(inputs)
    ]
    *buffers, last = (Buffer(0, NUMPY.view(value).layout) for value in (*inputs, out))
    pairs = zip(layer.arranged(buffers, last), (*inputs, out), strict=True)
    return [v if is_number(v) else NUMPY.viewer(own.layout, 0)(v) for own, v in pairs]
