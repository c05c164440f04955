"""How a GPU cuts a lookup into blocks, and the launches that it takes."""

import threading
from functools import cached_property
from typing import Any

import numpy as np

from actop.functor.precision import SINGLE
from actop.kernels.cuda import Cuda
from actop.kernels.embedding import gpu_bags
from actop.kernels.embedding.gpu_sums import Scheme
from actop.kernels.embedding.steps import NO_CHUNKS, Steps
from actop.kernels.embedding.work import NOTHING_FOUND, Bags, Report
from actop.launch.job import ceil_div, to_bytes
from actop.launch.kernel import BLOCK
from actop.launch.plan import Launch

UNIT = 16  # columns. A table's rows are padded to a multiple, and start at one.
MOST_ROWS = 2**32  # of a table
_WIDE_UNIT = 32  # fills a 16-byte load with 4-bit codes
_DEPTHS = {16: (4, 8), 32: (3, 6)}  # rows in flight and blocks, by the registers of a unit's sums
_BLOCK_INDICES = 2048  # a block takes fewer bags if they hold more than this, on average
_LEAST_CHUNK_SHIFT, _MOST_CHUNKS, _MOST_SCRATCH = 8, 4096, 2**23
_MOST_KEPT = 256  # lists of features whose words stay on the GPU, even if no graph needs them


class GpuSteps(Steps):
    def __init__(self, backend: Cuda, *args: Any, checks: bool) -> None:
        super().__init__(*args, checks=checks)
        features, tables, self._backend = self.features, self.features.tables, backend
        codings = tuple(sorted({table.coding for table in tables}))
        self._place_words(features.words([codings.index(t.coding) for t in tables]))
        is_wide = all(t.coding.bits == 4 and t.width % _WIDE_UNIT == 0 for t in tables)
        unit = _WIDE_UNIT if is_wide and self.kernel.precision is SINGLE else UNIT
        in_flight, blocks = _DEPTHS[unit * self.kernel.precision.bits // SINGLE.bits]
        in_flight = 1 if self.pooling.mode == "none" else in_flight
        self._scheme = Scheme(self.pooling, codings, unit, in_flight, blocks)
        self._main = self._launch(gpu_bags.Unpool if self.pooling.mode == "none" else gpu_bags.Pool)
        self._chunk_bytes = gpu_bags.chunk_bytes(features.widest, unit, self.kernel.precision)
        self._most_chunks = min(_MOST_CHUNKS, _MOST_SCRATCH // self._chunk_bytes)
        self._most_bags = max(1, BLOCK // ceil_div(features.mean_width, unit))
        if checks:
            self._scan = backend.launch_of(gpu_bags.ScanThread.source(self.kernel, None), 1)
            self._found = np.empty(len(Report._fields), np.int64)
            self._report, self._lock = backend.allocate(self._found.nbytes), threading.Lock()

    def _place_words(self, words: list[int]) -> None:
        """Copies the features' words to the GPU.

        A captured graph holds their address, so they must then outlive any plan. Asking whether a
        stream is capturing slows a launch, so the first lists of features are kept without asking.
        """
        kept, key = self.features.kept, to_bytes(words)
        if (memory := kept.get(key)) is None:
            memory = self._backend.allocate(len(key))
            memory.write(np.frombuffer(key, np.int64))
            if len(kept) < _MOST_KEPT:
                memory = kept.setdefault(key, memory)
        self._words, self.address, self._is_kept = memory, memory.address, kept.get(key) is memory

    def _launch(self, kind: type[gpu_bags.BagThread]) -> Launch:
        source = kind.source(self.kernel, self._scheme, blocks=self._scheme.blocks)
        return self._backend.launch_of(source, BLOCK)

    @cached_property
    def _sum_chunks(self) -> Launch:
        return self._launch(gpu_bags.SumChunks)

    def _cut(self, bags: Bags, count: int) -> tuple[int, Launch]:
        is_pooled, per_task = self.pooling.mode != "none", self._most_bags
        if is_pooled:
            fitting = _BLOCK_INDICES * bags.batch * bags.feature_count // max(count, 1)
            per_task = max(1, min(per_task, fitting))
        for_bags = ceil_div(bags.batch, per_task) * bags.feature_count

        def launch(words: bytes, count: int) -> None:
            if self.checks and (positions := max(count, bags.offset_count)):
                self._check(words, positions)
            if not self._is_kept and self._backend.is_capturing(self._backend.stream()):
                self.features.kept[self.address], self._is_kept = self._words, True
            blocks = for_bags if is_pooled else ceil_div(count, per_task)
            if blocks and is_pooled and count > _BLOCK_INDICES:
                self._with_chunks(words, count, blocks)
            elif blocks:
                self._main(words + NO_CHUNKS, blocks)

        return per_task, launch

    def _with_chunks(self, words: bytes, count: int, blocks: int) -> None:
        """Sums chunks and then pools, since the host cannot see whether a bag is long."""
        shift = max(_LEAST_CHUNK_SHIFT, (count // self._most_chunks).bit_length())
        chunks = count >> shift
        with self._backend.scratch(chunks * self._chunk_bytes) as address:
            words += to_bytes([shift, address])
            self._sum_chunks(words, min(chunks, gpu_bags.CHUNK_BLOCKS))
            self._main(words, blocks)

    def _check(self, words: bytes, threads: int) -> None:
        stream = self._backend.stream()
        if self._backend.is_capturing(stream):
            raise RuntimeError("a CUDA graph cannot wait for a check of indices: pass check=False")
        with self._lock:
            self._report.fill(NOTHING_FOUND & 0xFF, stream)
            self._scan(words + to_bytes([self._report.address]), threads)
            self._report.read(self._found, stream=stream)
            self._raise_if_bad(Report._make(self._found.tolist()))
