"""How a GPU cuts a lookup into blocks, and the launches that it takes."""

import threading
from typing import Any

import numpy as np

from actop.functor.precision import SINGLE
from actop.kernels.embedding import gpu_bags
from actop.kernels.embedding.steps import Cut, Steps
from actop.kernels.embedding.work import NOTHING_FOUND, Bags, Report
from actop.launch.cuda.backend import Cuda
from actop.launch.job import ceil_div, to_bytes
from actop.launch.kernel import BLOCK

UNIT = 16  # columns. A table's rows are padded to a multiple, and start at one.
MOST_ROWS = 2**32  # of a table
_WIDE_UNIT = 32  # fills a 16-byte load with 4-bit codes
_DEPTHS = {16: (4, 7), 32: (4, 5)}  # rows in flight and blocks, by the registers of a unit's sums
_BLOCK_INDICES = 2048  # a block takes fewer bags if they hold more than this, on average


class GpuSteps(Steps):
    def __init__(self, backend: Cuda, *args: Any, checks: bool) -> None:
        super().__init__(*args, checks=checks)
        features, tables, self._backend = self.features, self.features.tables, backend
        forms = tuple(sorted({table.form for table in tables}))
        # A captured graph holds this address, so the words outlive any plan.
        if "words" not in features.kept:
            words = np.array(features.words([forms.index(t.form) for t in tables]), np.int64)
            memory = backend.allocate(words.nbytes)
            memory.write(words)
            features.kept.setdefault("words", memory)
        self.address = features.kept["words"].address
        is_wide = all(t.form.bits == 4 and t.width % _WIDE_UNIT == 0 for t in tables)
        unit = _WIDE_UNIT if is_wide and self.kernel.precision is SINGLE else UNIT
        in_flight, blocks = _DEPTHS[unit * self.kernel.precision.bits // SINGLE.bits]
        in_flight = 1 if self.pooling.mode == "none" else in_flight
        scheme = gpu_bags.Scheme(self.pooling, forms, unit, in_flight, blocks)
        self._main = backend.launch_of(gpu_bags.pooling_source(self.kernel, scheme), BLOCK)
        self._most_bags = max(1, BLOCK // ceil_div(features.mean_width, unit))
        if checks:
            self._scan = backend.launch_of(gpu_bags.scan_source(self.kernel), 1)
            self._found = np.empty(len(Report._fields), np.int64)
            self._report, self._lock = backend.allocate(self._found.nbytes), threading.Lock()

    def _cut(self, bags: Bags) -> Cut:
        if self.pooling.mode == "none":
            per_task = self._most_bags
            blocks = ceil_div(bags.index_count, per_task)
        else:
            fitting = _BLOCK_INDICES * bags.batch * bags.feature_count // max(bags.index_count, 1)
            per_task = max(1, min(self._most_bags, fitting))
            blocks = ceil_div(bags.batch, per_task) * bags.feature_count
        if blocks and not self.checks:
            return Cut(per_task, blocks, self._main)

        def launch(words: bytes, tasks: int) -> None:
            if self.checks and (listed := max(bags.index_count, bags.offset_count)):
                self._check(words, listed)
            if tasks:
                self._main(words, tasks)

        return Cut(per_task, blocks, launch)

    def _check(self, words: bytes, threads: int) -> None:
        stream = self._backend.stream()
        if self._backend.is_capturing(stream):
            raise RuntimeError("a CUDA graph cannot wait for a check of indices: pass check=False")
        with self._lock:
            self._report.fill(NOTHING_FOUND & 0xFF, stream)
            self._scan(words + to_bytes([self._report.address]), threads)
            self._report.read(self._found, stream=stream)
            self._raise_if_bad(Report._make(self._found.tolist()))
