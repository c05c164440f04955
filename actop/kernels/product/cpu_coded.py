"""The CPU's GEMM for a `b` that is a quantized weight.

Few rows multiply the weights as they are decoded, in registers. For more, each panel is decoded
once, as it is packed. The sum runs along a packed row, or across the rows for `Packing.ALONG_ROWS`.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

from llvmlite import ir

from actop.codegen.builder import WORD, Int, IntLike
from actop.kernels.product.cpu_tiles import A, B, Packing, Product
from actop.kernels.toolkit import cpu_codes
from actop.kernels.toolkit.coding import ALIGNMENT, LEAST_GROUP, STEP, values_of
from actop.kernels.toolkit.cpu_microkernel import Tile
from actop.kernels.toolkit.cpu_vectors import Simd, Vectors
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Field

MOST_KC = 4096  # for few rows
_MOST_ACROSS = 4  # rows of the weight that few rows of `a` meet together
_PAIRS = MOST_KC // LEAST_GROUP + 8  # room for the scales and biases of a block of K
Affine = Callable[[Int], list[ir.Value]]  # from a group to its scale and bias, in every lane


class CodedProduct(Product):
    def emit(self) -> None:
        assert self.scheme.coding
        self.coding, self.group = self.scheme.coding, self.scheme.group
        super().emit()

    def prepare(self) -> None:
        is_across = self.scheme.packing is Packing.ALONG_ROWS
        self.padded = ((self.job[Field.COLUMNS] if is_across else self.k) + (STEP - 1)) & -STEP
        self.code_bytes = self.padded * self.coding.bits >> 3
        if self.scheme.packing is Packing.DOTS:
            self.ordered = self.scratch(self.job[Field.PART_ROWS] * self.padded * self.size)
            room = _MOST_ACROSS * _PAIRS * 2 * self.size + CACHE_LINE
            self.pairs = self.code.stack(room // WORD) + (CACHE_LINE - 1) & -CACHE_LINE
            self.ordered_from = self.code.variable(0)

    def _group_of(self, column: Int) -> Int:
        return column // self.group if self.group else self.code.integer(0)

    def _stored_affine(self, row: Int, group: Int) -> list[ir.Value]:
        place = row + self.code_bytes + group * self.coding.pair_bytes
        pair = Simd(self.code, self.kernel.precision, 2).load(place, self.coding.affine)
        return list(map(self.math.spread, self.code.unpack(pair)))

    def _values(self, row: Int, first: Int, affine: Affine) -> Iterator[ir.Value]:
        """Yields a step of a row from column `first`, in the order of `cpu_codes.decoded`."""
        bits, lanes, unit = self.coding.bits, self.lanes, self.lanes * 8 // self.coding.bits
        even = LEAST_GROUP if self.group % STEP else STEP  # so many columns share their group
        pair_at = cache(lambda piece: affine(self._group_of(first + piece * even)))
        if lanes == 2**bits and even == STEP:  # a vector holds all the values of the group
            codes = [self.math.type(list(map(float, range(lanes))))]
            (table,) = values_of(self.math, codes, pair_at(0), self.coding.affine)
            yield from cpu_codes.looked_up(self.math, row + (first >> 1), table)
            return
        for at in range(0, STEP, unit):
            pair = pair_at(at // even)
            if unit > even:  # the upper lanes are in the next piece
                picks = [lane + lanes * (2 * lane >= lanes) for lane in range(lanes)]
                pair = list(map(partial(self.code.shuffle, lanes=picks), pair, pair_at(1)))
            codes = cpu_codes.decoded(self.math, row + ((first + at) * bits >> 3), lanes, bits)
            yield from values_of(self.math, codes, pair, self.coding.affine)

    def _columns(self) -> list[list[int]]:
        """Lists the columns of a step that each vector of `_values` holds."""
        stride = 8 // self.coding.bits
        units = range(0, STEP, self.lanes * stride)
        return [
            list(range(at + odd, at + units.step, stride)) for at in units for odd in range(stride)
        ]

    def pack_b(self, start: Int, count: Int) -> None:
        if self.scheme.packing is Packing.ALONG_ROWS:
            self._pack_across(start, count)
            return
        code, math = self.code, self.math
        with self.each_panel() as panel, code.range(0, self.width, self.lanes) as offset:
            rows = [self.column_of_b(panel.column + offset + lane) for lane in range(self.lanes)]
            with code.range(0, count, STEP) as k:
                corner = panel.packed + k * self.pitch + offset * self.size
                each = [
                    self._values(row, start + k, partial(self._stored_affine, row)) for row in rows
                ]
                for columns, *square in zip(self._columns(), *each, strict=True):
                    for column, vector in zip(columns, math.transposed(square), strict=True):
                        self.builder.store(vector, math.at(corner, column * self.pitch))

    def _pack_across(self, start: Int, count: Int) -> None:
        """Packs pieces of the weight's rows. A task starts at a whole step, as NR divides that."""
        code, math = self.code, self.math
        with code.range(0, count) as k, code.range(self.begin, self.end, STEP) as first:
            row = self.addresses[B] + (start + k) * self.b_stride
            code.prefetch(row + self.b_stride * 8 + (first * self.coding.bits >> 3))
            values = list(self._values(row, first, partial(self._stored_affine, row)))
            for place, vector in enumerate(cpu_codes.in_order(math, values, self.coding.bits)):
                column = first - self.begin + place * self.lanes
                within = (column & (self.width - 1)) * self.size + k * self.pitch
                self.builder.store(
                    vector, math.at(self.panels + column // self.width * self.panel_bytes, within)
                )

    def _order_a(self) -> None:
        """Copies the task's rows in the order of the decoded weights, with zeros past their end."""
        code, lanes, source = self.code, self.lanes, self.row_of_a(self.first)
        with (
            code.when(self.ordered_from.value != source),
            code.range(self.first, self.last) as row,
            code.range(0, self.padded, 2 * lanes) as k,
        ):
            self.ordered_from.value = source
            parts = (Vectors(self.lengthwise, k + at, self.k) for at in (0, lanes))
            pair = [part.load(A, self.row_of_a(row)) for part in parts]
            if self.coding.bits == 4:
                pair = [code.shuffle(pair[0], pair[1], range(odd, 2 * lanes, 2)) for odd in (0, 1)]
            for place, vector in enumerate(pair):
                self.builder.store(
                    vector, self.math.at(self._ordered(row), (k + place * lanes) * self.size)
                )

    def _ordered(self, row: Int) -> Int:
        return self.ordered + (row.min(self.last - 1) - self.first) * self.padded * self.size

    def dots(self) -> None:
        """Emits a task's dot products, by blocks of K whose part of `a` stays in the L1 cache."""
        code, height = self.code, self.scheme.rows
        across = min(_MOST_ACROSS, processor().registers // 2 // height, self.lanes)
        kind = ir.VectorType(self.math.element, across)
        self._order_a()
        with (
            code.range(0, self.padded, self.kc) as start,
            code.range(self.first, self.last, height) as row,
            code.range(0, self.end - self.begin, across) as offset,
        ):
            weights = [self.column_of_b(self.begin + offset + c) for c in range(across)]
            rows = [self._ordered(row + r) for r in range(height)]
            tile = self._coded_tile(rows, weights, start, (start + self.kc).min(self.padded))
            corner = self.sums + (row - self.first) * self.pitch + offset * self.size
            for r, sums in enumerate(tile.rows):
                before = code.load(corner, kind, r * self.pitch, align=self.size)
                before = self.builder.select((start > 0).ir, before, kind(None))
                total = self.builder.fadd(before, self.math.lane_sums(sums.get()))
                code.store(corner, total, r * self.pitch, align=self.size)
        self.finish(self.first, self.last, self.begin, self.sums)

    def _coded_tile(self, rows: list[Int], weights: list[Int], start: Int, end: Int) -> Tile:
        code, math, ahead = self.code, self.math, self.job.stride(B) * len(weights)
        affines = self._widened_affines(weights, start, end, ahead)
        tile = Tile(math, len(rows), len(weights))
        with code.range(start, end, STEP) as k:
            for each in weights:  # the next tile's rows, which are too short for the CPU to foresee
                code.prefetch(each + ahead + (k * self.coding.bits >> 3))
            steps = list(map(self._values, weights, [k] * len(weights), affines))
            offsets = [(k + at) * self.size for at in range(0, STEP, self.lanes)]

            def load(offset: Int) -> Iterator[list[ir.Value]]:
                return ([code.load(row, math.type, offset)] for row in rows)

            if len(rows) > 1:
                walk = zip(offsets, zip(*steps, strict=True), strict=True)
                tile.multiply(walk, load, lambda vectors: [list(vectors)])
            else:  # a lone row's step fits in registers, and then only one scale need be there
                for total, step in zip(tile.rows[0].each, steps, strict=True):
                    for offset, vector in zip(offsets, step, strict=True):
                        (x,) = next(load(offset))
                        total.set(
                            processor().pinned(code, math.multiply_add(x, vector, total.get()))
                        )
        return tile

    def _widened_affines(
        self, rows: list[Int], start: Int, end: Int, ahead: IntLike
    ) -> list[Affine]:
        """Converts a block's scales and biases together, so that each is then a plain load."""
        code, pair_bytes, room = self.code, self.coding.pair_bytes, 2 * self.size
        together = ALIGNMENT // pair_bytes
        first = self._group_of(start) & -together
        math = Simd(code, self.kernel.precision, 2 * together)
        owns = [self.pairs + index * _PAIRS * room for index in range(len(rows))]
        with code.range(first, self._group_of(end - 1) + 1, together) as group:
            for row, own in zip(rows, owns, strict=True):
                place = row + self.code_bytes + group * pair_bytes
                code.prefetch(place + ahead)
                code.store(own, math.load(place, self.coding.affine), (group - first) * room)

        def load(own: Int, group: Int) -> list[ir.Value]:
            places = ((group - first) * room + k * self.size for k in range(2))
            return [self.math.spread(code.load(own, self.math.element, at)) for at in places]

        return [partial(load, own) for own in owns]
