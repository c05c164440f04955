"""How a CPU cuts a lookup into tasks, and the launches that it takes."""

import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from actop.kernels.cpu import Cpu
from actop.kernels.embedding import cpu_bags, cpu_scan, cpu_sums
from actop.kernels.embedding.steps import NO_CHUNKS, Steps
from actop.kernels.embedding.work import INDICES, NOTHING_FOUND, WEIGHTS, Bags, Report
from actop.launch.cpu.processor import CACHE_LINE
from actop.launch.job import ceil_div, to_bytes
from actop.launch.plan import Launch

_PER_TASK = 32  # indices' worth of work. A thread takes many tasks in one call.
_LEAST_CHUNK_SHIFT, _MOST_CHUNKS = 10, 256
_ROW_SECONDS, _COLUMN_SECONDS = 3e-9, 7e-11  # for a row that is looked up, and each of its columns
_OPERATION_SECONDS = 3e-11  # of the epilogue, on one element
_SCAN_SECONDS = 4e-10
_ReportWords = ctypes.c_int64 * len(Report._fields)
_EMPTY_REPORT = to_bytes([NOTHING_FOUND] * len(Report._fields))


class CpuSteps(Steps):
    def __init__(self, backend: Cpu, *args: Any, checks: bool) -> None:
        super().__init__(*args, checks=checks)
        kernel, pooling = self.kernel, self.pooling
        fixed = kernel.precision, kernel.operands[INDICES], kernel.operands[WEIGHTS], pooling
        own = [cpu_sums.Reader(table.coding, table.width, *fixed) for table in self.features.tables]
        readers = list(map(cache(cpu_sums.address), own))
        self._words = np.array(self.features.words(readers), np.int64)
        self.address = self._words.ctypes.data
        self._is_pooled = pooling.mode != "none"
        main = cpu_bags.Pool if self._is_pooled else cpu_bags.Unpool
        self._main = main.address(kernel, pooling)
        self._scan = cpu_scan.ScanThread.address(kernel, checks)
        width = self.features.mean_width
        self._row_seconds = _ROW_SECONDS + width * _COLUMN_SECONDS
        self._epilogue_seconds = width * len(kernel.program.nodes()) * _OPERATION_SECONDS
        self._launch_of: Callable[[int, float], Launch] = cache(backend.launch_of)

    @cached_property
    def _sum_chunks(self) -> int:
        return cpu_bags.SumChunks.address(self.kernel, self.pooling)

    def _launch(self, function: int, seconds: float) -> Launch:
        """Calls of about one size share a launch, and with it what it has learnt about threads."""
        return self._launch_of(function, float(f"{seconds:.0e}"))

    def _cut(self, bags: Bags, count: int) -> tuple[int, Launch]:
        is_pooled, checks = self._is_pooled, self.checks
        results = bags.batch * bags.feature_count if is_pooled else count
        overhead = results * cpu_bags.BAG_COST
        seconds = (count + overhead) * self._row_seconds + results * self._epilogue_seconds
        main = self._launch(self._main, seconds)
        scan = self._launch(self._scan, (count * checks + bags.offset_count) * _SCAN_SECONDS)

        def launch(words: bytes, count: int) -> None:
            tasks = ceil_div(count + overhead * is_pooled, _PER_TASK)
            extra = NO_CHUNKS
            if checks or (is_pooled and count >= cpu_scan.LONG):
                long = self._look_over(scan, words, max(count, bags.offset_count))
                if long and is_pooled:
                    extra, _scratch = self._sum_long_bags(words, count, min(long, count))
            main(words + extra, tasks)

        return _PER_TASK, launch

    def _sum_long_bags(self, words: bytes, count: int, long: int) -> tuple[bytes, object]:
        """Sums the chunks. Gives their `Chunks` as bytes, and the memory that holds the sums."""
        shift = max(_LEAST_CHUNK_SHIFT, (count // _MOST_CHUNKS).bit_length())
        chunks, size = count >> shift, CACHE_LINE + cpu_bags.sums_bytes(self.features.widest)
        scratch = np.empty(chunks * size + CACHE_LINE, np.uint8)
        extra = to_bytes([shift, scratch.ctypes.data + CACHE_LINE & -CACHE_LINE])
        self._launch(self._sum_chunks, long * self._row_seconds)(words + extra, chunks)
        return extra, scratch

    def _look_over(self, scan: Launch, words: bytes, positions: int) -> int:
        """Scans the input, and gives the count of indices that are in long bags."""
        found = _ReportWords.from_buffer_copy(_EMPTY_REPORT)
        scan(words + to_bytes([ctypes.addressof(found)]), ceil_div(positions, cpu_scan.PER_TASK))
        report = Report._make(found[:])
        self._raise_if_bad(report)
        return NOTHING_FOUND - report.long_bags
