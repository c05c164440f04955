"""`linear` with a quantized weight. The second operand is its packed rows, as bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import HALVES, Array, Library, Shape
from actop.arrays.op import Axes
from actop.codegen.storage import FLOATS
from actop.functor.expression import input_at
from actop.functor.program import Program
from actop.kernels.cpu import Cpu
from actop.kernels.product import cpu_steps, gpu_coded
from actop.kernels.product.cpu_steps import Sizes
from actop.kernels.toolkit.coding import Grouped
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop
from actop.ops.devices.entries import Sharer
from actop.ops.devices.work import Ending
from actop.ops.epilogue import Epilogue
from actop.ops.product.matrices import for_blas, merged, transposed
from actop.ops.product.steps import add_multiplication
from actop.ops.product.sums import Linear, Matmul
from actop.ops.sums import Types

_MOST_DECODED = 2**25  # weights at a time on a GPU; fewer would wait for the host's launches


@dataclass(frozen=True)
class Coded(Linear):
    """x @ weight.T, or with `is_transposed` x @ weight, which is the gradient of the former."""

    form: Grouped
    is_transposed: bool = False
    is_packed = True

    def shape(self, a: Shape, b: Shape) -> Shape:
        if len(b) != 2 or b[1] != self.form.row_bytes:
            raise ValueError(
                f"linear: packed rows must have {self.form.row_bytes} bytes, not shape {b}"
            )
        shape = b[0], self.form.inputs
        return super().shape(a, shape[::-1] if self.is_transposed else shape)

    def axes(self, a: int, b: int) -> Axes:
        (of_a, (column, _)), result, independent = super().axes(a, b)
        return Axes([of_a, (column, "byte")], result, independent)

    def rounds_halves(self, library: Library, device: int, cast: str | None) -> bool:
        return False

    def arranged(self, a: Buffer, b: Buffer, others: Sequence[Buffer]) -> list[Buffer]:
        """Views the bytes with the weight's own shape, in which only the rows' stride is true."""
        dtype, (rows, _), strides = b.layout
        if dtype != "uint8" or (rows and strides[1] != 1):
            raise ValueError("linear: a quantized weight's rows must be contiguous uint8")
        b = b.viewed((rows, self.form.inputs), strides)
        return Matmul.arranged(self, a, b if self.is_transposed else transposed(b), others)

    def add_steps(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
    ) -> None:
        (a, b, *others), routine = buffers, epilogue.routine
        precision, is_cpu = routine.precision(types.result), isinstance(draft.planner.backend, Cpu)
        is_few = math.prod(a.layout.shape[:-1]) <= gpu_coded.FEW_ROWS and not self.is_transposed
        if not (is_cpu or is_few):
            self._add_by_blocks(draft, epilogue, types, buffers)
            return
        is_read = a.layout.dtype in ((precision.name,) if is_cpu else FLOATS)
        if not is_read or a.layout.strides[-1] != a.layout.itemsize:
            a = draft.copied(a, precision.name)
        program = routine.lowered(types.result, on_tensors=draft.library.is_torch)
        sizes = Sizes.of(a.layout, b.layout, [each.layout for each in others])
        if is_cpu:
            scheme = cpu_steps.coded_scheme(sizes, precision, self.form, self.is_transposed)
            cpu_steps.add(draft.planner, program, precision, sizes, [a, b, *others], scheme)
        else:
            gpu_coded.add_product(
                draft.planner, program, precision, self.form, sizes, [a, b, *others]
            )

    def _add_by_blocks(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
    ) -> None:
        """Decodes some of the weight's rows at a time, for a library's product.

        Tensor cores need 16-bit factors, so for those each weight is the sum of two.
        """
        (a, b, *others), planner, form = buffers, draft.planner, self.form
        precision, own = epilogue.routine.precision(types.result), types.cast or a.layout.dtype
        dtype = own if own in HALVES and precision.bits == 32 else precision.name
        parts, batch = 1 + (dtype in HALVES), range(len(a.layout.shape) - 2)
        z = draft.stand_in(others[-1], precision.name)
        a, sums = (_matrix(merged(draft, each, batch, -2, dtype)) for each in (a, z))
        a, rows = for_blas(draft, a, dtype), _matrix(b if self.is_transposed else transposed(b))
        a = a.viewed((parts, *a.layout.shape), (0, *a.layout.strides))
        total = input_at(0) + input_at(1) if parts > 1 else input_at(0)
        adding = Program(parts, draft.parameters, (total,))
        count, step = rows.layout.shape[0], max(_MOST_DECODED // form.padded // 8, 1) * 8
        for first in range(0, count, step):
            block = range(first, min(first + step, count))
            with planner.temporarily():
                values = planner.reserve(Layout.dense(dtype, (parts, len(block), form.padded)))
                gpu_coded.add_decoder(
                    planner, precision, draft.parameters, form, _cut(rows, 0, block), values
                )
                values = _cut(values, 2, range(form.inputs))
                left, right, target = a, transposed(values), _cut(sums, 1, block)
                if self.is_transposed:
                    left, right, target = _cut(a, 2, block), values, sums
                c = planner.reserve(Layout.dense(precision.name, (parts, *target.layout.shape)))
                left, right = (for_blas(draft, each, dtype) for each in (left, right))
                add_multiplication(draft, [left, right, c], is_scaled=False)
                terms = [_matrix(_cut(c, 0, range(part, part + 1))) for part in range(parts)]
                adds = self.is_transposed and first > 0
                planner.add(Loop(adding, precision, target.layout.shape, terms, [target], adds))
        epilogue.add_pass(draft, types.result, z, others)

    def add_gradient(
        self, draft: Draft, head: Epilogue, types: Types, place: int, buffers: Sequence[Buffer]
    ) -> None:
        _, b, dz, target = buffers
        other = replace(self, is_transposed=not self.is_transposed)
        other.add_steps(draft, head, types, [dz, transposed(b), target])

    def in_torch(self) -> Any:
        return _torch_sums()(self)

    def sharer(self, a: Array, b: Array, types: Types, ending: Ending) -> Sharer:
        raise TypeError("linear: a quantized weight lives on one device, and takes no devices=")


def _matrix(buffer: Buffer) -> Buffer:
    return buffer.viewed(buffer.layout.shape[-2:], buffer.layout.strides[-2:])


def _cut(buffer: Buffer, axis: int, part: range) -> Buffer:
    _, shape, strides = buffer.layout
    own = *shape[:axis], len(part), *shape[axis + 1 :]
    return buffer.viewed(own, strides, part.start * strides[axis])


@lazy
def _torch_sums() -> Callable[[Coded], Any]:
    from actop.ops.product.coded_tensors import TorchCoded

    return TorchCoded
