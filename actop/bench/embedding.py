"""The table of `actop bench embedding`: FBGEMM's benchmark of table-batched bags, checked."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import actop
from actop.bench.devices import GpuArrays
from actop.bench.sweep import WrongResultError
from actop.bench.timing import race

_LOOKUPS = 2**22  # in all the requests that take turns: more rows than a cache can keep
_CHECKED_SAMPLES = 32


class Case(NamedTuple):
    """Summed bags of uniformly random int32 indices, with a float16 result."""

    bits: int
    batch: int = 512
    bag: int = 20  # indices
    tables: int = 32
    rows: int = 100_000
    width: int = 128

    @property
    def counted_bytes(self) -> int:
        """FBGEMM's count: the codes that are read, and the result."""
        return self.batch * self.tables * self.width * (16 + self.bag * self.bits) // 8

    def packed(self) -> list[NDArray[np.uint8]]:
        """Random tables in FBGEMM's layout, whose values lie within about ±1."""
        rng, size = np.random.default_rng(0), 4 + self.width * self.bits // 8
        tables = [rng.integers(0, 256, (self.rows, size), np.uint8) for _ in range(self.tables)]
        for table in tables:
            affine = rng.uniform(0.5, 1, (self.rows, 2)) * [2 / 2**self.bits, -1]
            table[:, :4] = affine.astype(np.float16).view(np.uint8)
        return tables

    def requests(self) -> tuple[list[NDArray[np.int32]], NDArray[np.int32]]:
        """The indices for each of several calls, and the offsets that they share."""
        count = self.tables * self.batch * self.bag
        shape = min(max(_LOOKUPS // count, 4), 1024), count
        indices = np.random.default_rng(1).integers(0, self.rows, shape, np.int32)
        return list(indices), np.arange(0, count + 1, self.bag, dtype=np.int32)

    def check(self, packed: Sequence[Any], indices: NDArray[np.int32], y: Any) -> None:
        """Checks a result against NumPy's, on samples spread over the batch."""
        samples = np.unique(np.linspace(0, self.batch - 1, _CHECKED_SAMPLES).astype(int))
        bags = indices.reshape(self.tables, self.batch, self.bag)[:, samples]
        rows = np.stack([table[own] for table, own in zip(packed, bags, strict=True)], axis=1)
        affine, codes = rows[..., :4].copy().view(np.float16).astype(float), rows[..., 4:]
        if self.bits == 4:
            codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(*rows.shape[:3], -1)
        exact = (codes * affine[..., :1] + affine[..., 1:]).sum(axis=2).reshape(len(samples), -1)
        if not np.allclose(np.asarray(y)[samples], exact, rtol=1e-3, atol=1e-6 * self.bag):
            raise WrongResultError(f"the bags of {self} are wrong")


CASES = tuple(Case(bits, *sizes) for bits in (4, 8) for sizes in ((512, 20), (512, 3), (16, 20)))
FOR_GPUS = tuple(Case(bits, batch) for bits in (4, 8) for batch in (512, 8192))


@dataclass(frozen=True)
class Bandwidth:
    device: str
    case: dict[str, int]
    microseconds: float
    gigabytes_per_second: float


def in_turn(call: Callable[[Any], Any], requests: Sequence[Any]) -> Callable[[], Any]:
    """A function that calls `call` on each request in turn, so that no rows stay cached."""
    return map(call, itertools.cycle(requests)).__next__


def measure(case: Case, gpu: GpuArrays | None) -> Bandwidth:
    """Times a case. Only the CPU checks indices, since a GPU would be waited for at each call."""
    packed, (requests, offsets) = case.packed(), case.requests()
    tables, first = actop.EmbeddingTables.from_packed(packed, case.bits), requests[0]
    if gpu:
        tables = tables.to("cuda:0")
        requests = [*map(gpu.send, requests)]
        offsets = gpu.send(offsets)
    call = in_turn(lambda own: tables(own, offsets, dtype="float16", check=not gpu), requests)
    case.check(packed, first, gpu.fetch(call()) if gpu else call())
    seconds = race({"actop": call}, duration=0.05, wait=gpu.wait if gpu else bool)["actop"]
    rate = case.counted_bytes / seconds / 1e9
    return Bandwidth("cuda" if gpu else "cpu", case._asdict(), seconds * 1e6, rate)
