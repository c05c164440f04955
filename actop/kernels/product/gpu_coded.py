"""The GPU's kernels for a quantized weight: a product with few rows, and a plain decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, Int
from actop.codegen.ptx import word_type
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.cuda import Cuda
from actop.kernels.product.cpu_steps import Sizes
from actop.kernels.toolkit import gpu_codes
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.coding import LEAST_GROUP, STEP, Coding, Grouped, values_of
from actop.kernels.toolkit.epilogue import finish_element, product_kernel
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES, WARP_SHIFT, GpuThread
from actop.launch import job
from actop.launch.job import Field, Grid, Task, Tiling, moved
from actop.launch.kernel import BLOCK, WARP, Kernel, Operand, Sums
from actop.launch.layout import Axis
from actop.launch.planner import Buffer, Planner

FEW_ROWS = 8
_A, _B = 0, 1
_PIECE = 8  # columns: a thread of the decoder has so many, and the product takes them in turn


class Scheme(NamedTuple):
    coding: Coding
    group: int  # as `Grouped` has it
    rows: int = 1  # of `a`, rounded up
    across: int = 1  # the weight's rows that a team multiplies
    team: int = WARP  # the threads that share those


def add_product(
    planner: Planner,
    epilogue: Program,
    precision: Precision,
    form: Grouped,
    sizes: Sizes,
    buffers: Sequence[Buffer],
) -> None:
    """Adds the step. `buffers` are a, contiguous along K, b, epilogue inputs and the result."""
    grid, rows = (
        Grid(sizes.columns, sizes.batch, [sizes.rows]),
        1 << (sizes.rows.extent - 1).bit_length(),
    )
    kernel = replace(product_kernel(epilogue, precision, buffers, grid), sums=Sums.COLUMNS)
    team = BLOCK if form.inputs >= BLOCK * STEP * 3 // 4 else WARP
    scheme = Scheme(form.coding, form.group, rows, 4 if rows <= 2 else 2, team)
    words = [*job.pack(kernel, grid, Tiling(scheme.across, rows)), form.inputs]
    launch = planner.backend_as(Cuda).launch_of(_FewRows.source(kernel, scheme), team)
    planner.add_launch(launch, words, buffers)


def add_decoder(
    planner: Planner,
    precision: Precision,
    parameters: int,
    form: Grouped,
    rows: Buffer,
    values: Buffer,
) -> None:
    """Adds the step from packed rows to dense `values`, as (parts, rows, padded columns).

    A 16-bit dtype has two parts: the rounded value, and what rounding has left of it.
    """
    dtype, (_, count, _), (to_part, down, itemsize) = values.layout
    columns = Axis(form.padded // _PIECE, (0, _PIECE * itemsize))
    grid = Grid(columns, [Axis(count, (rows.layout.strides[0], down))])
    operands = Operand("uint8"), Operand(dtype)
    kernel = Kernel(Program.identity(1, parameters), precision, operands, Sums.NONE, *grid.room)
    words = [*job.pack(kernel, grid, Tiling(1), to_part), form.inputs]
    source = _Decoder.source(kernel, Scheme(form.coding, form.group))
    planner.add_launch(planner.backend_as(Cuda).launch_of(source, 1), words, [rows, values])


class _Reader(GpuThread[Scheme]):
    own_words = (int,)  # K

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.k, self.coding = next(self.words), self.scheme.coding
        self.code_bytes = ((self.k + (STEP - 1)) & -STEP) * self.coding.bits >> 3

    def load_words(
        self, start: Int, size: int, is_aligned: bool, kind: ir.Type = I32
    ) -> list[ir.Value]:
        each = min(size, LOAD_BYTES)
        vector, align = ir.VectorType(kind, each * 8 // kind.width), each if is_aligned else 1
        loads = (self.code.load(start, vector, at, align) for at in range(0, size, each))
        return [word for load in loads for word in self.code.unpack(load)]

    def affine(self, row: Int, column: Int, is_aligned: bool) -> list[ir.Value]:
        code, size, columns = self.code, self.coding.pair_bytes, self.scheme.group
        group = code.integer((code.narrow(column) // columns).ir) if columns else 0
        words = self.load_words(row + self.code_bytes + group * size, size, is_aligned)
        return self.math.from_words(words, self.coding.affine)

    def values(self, words: list[ir.Value], pair: list[ir.Value]) -> list[ir.Value]:
        codes = gpu_codes.decoded(self.math, words, self.coding.bits)
        return values_of(self.math, codes, pair, self.coding.affine)


class _Decoder(_Reader):
    def emit(self) -> None:
        code, math, bits = self.code, self.math, self.coding.bits
        index, dtype = self.block * BLOCK + self.thread, self.kernel.operands[1].dtype
        with code.when(index < self.job[Field.TASKS]):
            task = Task(self.job, index)
            (row, target), (piece, _) = task.addresses, task.columns()
            with code.either(row & LOAD_BYTES - 1 == 0) as branches:
                for branch, is_aligned in zip(branches, (True, False), strict=True):
                    with branch:
                        words = self.load_words(row + piece * bits, bits, is_aligned)
                        values = self.values(words, self.affine(row, piece * _PIECE, is_aligned))
                        place = target + piece * self.job.stride(1)
                        rounded = self._store(place, values, dtype)
                        if self.kernel.operands[1].itemsize == 2:
                            rests = map(self.builder.fsub, values, math.from_words(rounded, dtype))
                            self._store(place + self.job.partial_stride, list(rests), dtype)

    def _store(self, place: Int, values: list[ir.Value], dtype: str) -> list[ir.Value]:
        words = self.math.to_words(values, dtype)
        count = LOAD_BYTES * 8 // word_type(dtype).width
        for at in range(0, len(words), count):
            vector = self.code.pack(words[at : at + count])
            self.code.store(place, vector, at // count * LOAD_BYTES, LOAD_BYTES)
        return words


class _FewRows(_Reader):
    """A team's threads take the steps of K in turn, and then add up their sums."""

    def emit(self) -> None:
        code, job, (_, _, height, across, team) = self.code, self.job, self.scheme
        index, member = (self.block * BLOCK + self.thread) // team, self.thread & team - 1
        task = Task(job, index.min(job[Field.TASKS] - 1))
        (begin, end), strides, rows = task.columns(), job.summed[0][1:], job[Field.ROWS]
        a = [task.addresses[_A] + (rows - 1).min(r) * strides[_A] for r in range(height)]
        b = [task.addresses[_B] + (begin + c).min(end - 1) * job.stride(_B) for c in range(across)]
        self.is_shrunk = self.coding.affine == "float16" and self.kernel.precision.bits == 32
        self.totals = [Accumulators(self.math, across) for _ in range(height)]
        low_bits = a[0] | strides[_A] | b[0] | job.stride(_B)
        is_even = (low_bits & LOAD_BYTES - 1 == 0) & (self.k & STEP - 1 == 0)
        with code.either(is_even) as branches:
            for branch, is_aligned in zip(branches, (True, False), strict=True):
                with branch, code.range(member * STEP, self.k, team * STEP) as k:
                    self._step(a, b, k, is_aligned)
        count, warp = height * across, self.thread >> WARP_SHIFT
        shared = self.shared_array(self.math.type, count * BLOCK // WARP)
        for place, total in enumerate(each for row in self.totals for each in row.get()):
            for shift in range(WARP_SHIFT):
                total = self.builder.fadd(total, self.shuffle_xor(total, 1 << shift))
            with code.when(self.thread & WARP - 1 == 0):
                self.builder.store(total, shared(warp * count + place))
        self.barrier()
        row, column = member // across, begin + (member & across - 1)
        with code.when((index < job[Field.TASKS]) & (row < rows) & (column < end)):
            total = Accumulators(self.math, 1)
            for other in range(team // WARP):
                total.add([self.builder.load(shared((warp + other) * count + member))])
            factor = self.math.type(1 / gpu_codes.SHRINK if self.is_shrunk else 1)
            finish_element(
                self,
                self.builder.fmul(total.get()[0], factor),
                moved(task.addresses, strides, row),
                column,
            )

    def _step(self, a: list[Int], b: list[Int], k: Int, is_aligned: bool) -> None:
        bits, even = self.coding.bits, LEAST_GROUP if self.scheme.group % STEP else STEP
        codes = [self.load_words(row + (k * bits >> 3), STEP * bits // 8, is_aligned) for row in b]
        pairs = [[self.affine(row, k + at, is_aligned) for at in range(0, STEP, even)] for row in b]
        for at in range(0, STEP, _PIECE):
            own = slice(at * bits // 32, (at + _PIECE) * bits // 32)
            weights = [
                self._weights(c[own], p[at // even]) for c, p in zip(codes, pairs, strict=True)
            ]
            for totals, row in zip(self.totals, a, strict=True):
                for x, *column in zip(self._piece(row, k + at, is_aligned), *weights, strict=True):
                    totals.add_products([x], column)

    def _weights(self, words: list[ir.Value], pair: list[ir.Value]) -> list[ir.Value]:
        if self.is_shrunk:
            return gpu_codes.shrunk_values(self.math, words, self.coding.bits, pair)
        return self.values(words, pair)

    def _piece(self, row: Int, k: Int, is_aligned: bool) -> list[ir.Value]:
        """Loads a piece of a row of `a`, with zeros past its end."""
        dtype, size = self.kernel.operands[_A].dtype, self.kernel.operands[_A].itemsize
        if is_aligned:
            words = self.load_words(row + k * size, _PIECE * size, True, word_type(dtype))
            return self.math.from_words(words, dtype)
        columns = [k + each for each in range(_PIECE)]
        loaded = (self.math.load(row + column.min(self.k - 1) * size, dtype) for column in columns)
        pairs = zip(columns, loaded, strict=True)
        return [self.builder.select((c < self.k).ir, x, self.math.type(0)) for c, x in pairs]
