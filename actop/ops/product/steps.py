"""The two ways to a product: actop's kernel with the epilogue inside, or a library's and a pass.

The buffers are `a`, `b`, the epilogue's inputs and the result, all with one rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy, needing_cupy
from actop.arrays.library import COMPLEX, CPU
from actop.arrays.numpy_library import NUMPY, QUIET
from actop.kernels.product import cpu_steps
from actop.kernels.product.cpu_steps import Sizes
from actop.launch.planner import Buffer
from actop.ops.epilogue import Epilogue
from actop.ops.product.matrices import for_blas, merged
from actop.ops.sums import Types

Multiplier: TypeAlias = Callable[[Draft, Sequence[Buffer], bool], Callable[..., Any]]
"""Makes a library step's function from `a`, `b` and the sums, and whether to scale."""


def add_kernel(draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]) -> bool:
    """Adds actop's own kernel, if it has one for the call and that is as quick as BLAS."""
    (a, *others), routine = buffers, epilogue.routine
    if draft.device != CPU or types.cast or types.result in COMPLEX or routine.types.in_double:
        return False
    precision = routine.precision(types.result)
    if not cpu_steps.wins(_sizes(buffers), precision):
        return False
    if a.layout.dtype != precision.name:
        buffers = [for_blas(draft, a, precision.name), *others]
    program = routine.lowered(types.result, on_tensors=draft.library.is_torch)
    cpu_steps.add(draft.planner, program, precision, _sizes(buffers), buffers)
    return True


def _sizes(buffers: Sequence[Buffer]) -> Sizes:
    a, b, *others = (buffer.layout for buffer in buffers)
    return Sizes.of(a, b, others)


def add_library_product(
    draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
) -> None:
    (a, b, *others), library, dtype = buffers, draft.library, types.sums
    z = sums = draft.stand_in(others[-1], dtype)
    batch = range(len(z.layout.shape) - 2)
    if all(b.layout.shape[axis] == 1 for axis in batch):  # a batch that shares b is one tall matrix
        a, sums = (merged(draft, each, batch, -2, dtype) for each in (a, sums))
        a, b, sums = (_last_axes(each, 2) for each in (a, b, sums))
    operands = [for_blas(draft, a, dtype), for_blas(draft, b, dtype), sums]
    is_scaled = epilogue.has_alpha and library is not NUMPY and dtype not in COMPLEX
    add_multiplication(draft, operands, is_scaled=is_scaled)
    (epilogue.rest if is_scaled else epilogue).add_pass(draft, types.result, z, others)


def add_multiplication(draft: Draft, operands: Sequence[Buffer], *, is_scaled: bool) -> None:
    """Adds a library's product of operands that BLAS can read. A GPU may sum halves to float32."""
    library = draft.library
    multiplier = (
        _by_numpy if library is NUMPY else _by_torch() if library.is_torch else _by_cublas()
    )
    draft.add_step(multiplier(draft, operands, is_scaled), operands)


def _last_axes(buffer: Buffer, count: int) -> Buffer:
    return buffer.viewed(buffer.layout.shape[-count:], buffer.layout.strides[-count:])


def _by_numpy(draft: Draft, operands: Sequence[Buffer], is_scaled: bool) -> Callable[..., Any]:
    left, right, sums = map(draft.viewer, operands)
    return lambda _, a, b, z: QUIET.copy().run(np.matmul, left(a), right(b), sums(z))


@lazy
def _by_torch() -> Multiplier:
    from actop.ops.product.tensors import multiplier

    return multiplier


@lazy
def _by_cublas() -> Multiplier:
    with needing_cupy():
        from actop.ops.product.cublas import multiplier
    return multiplier
