"""A benchmark's rows as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from actop.bench.convolutions import Rerun
from actop.bench.embedding import Bandwidth
from actop.bench.products import Rate
from actop.bench.sweep import Timing

HEADINGS = {
    "numpy": "NumPy",
    "one_thread": "1 thread",
    "all_threads": "all threads",
    "tuned": "tuned",
}


def _own_time(row: Timing) -> float:
    return row.microseconds["tuned" if row.device == "cpu" else "actop"]


def by_operator(rows: Sequence[Timing]) -> dict[tuple[str, str, str], list[Timing]]:
    groups: dict[tuple[str, str, str], list[Timing]] = {}
    for row in rows:
        groups.setdefault((row.device, row.operator, row.method), []).append(row)
    return groups


def table(title: str, headings: Sequence[str]) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for place, heading in enumerate(headings):
        result.add_column(heading, justify="right" if place else "left", overflow="fold")
    return result


def sweep(rows: Sequence[Timing]) -> Iterator[Table]:
    for (device, operator, method), group in by_operator(rows).items():
        times = [HEADINGS.get(name, name) for name in group[0].microseconds]
        title = f"{operator} {method}, {group[0].dtype}, {device}: µs per call"
        result = table(title, ["shape", *times, *["speed-up"] * (device == "cpu"), "GB/s"])
        result.min_width = len(title)
        for row in group:
            own = _own_time(row)
            gain = [f"{row.microseconds['numpy'] / own:.1f}×"] if device == "cpu" else []
            cells = [f"{value:.2f}" for value in row.microseconds.values()]
            result.add_row(
                ",".join(map(str, row.shape)), *cells, *gain, f"{row.bytes_moved / own / 1e3:.1f}"
            )
        yield result


def sizes_of(row: Rate) -> str:
    return " × ".join(map(str, row.shape))


def _heading(layer: str, devices: object) -> str:
    where = "on the CPU" if devices is None else f"with devices={devices!r}"
    return f"{layer} of host arrays {where}, each result checked"


def rates(rows: Sequence[Rate]) -> Table:
    headings = ["M × K × N", "dtype", "first call, ms", "later calls, ms", "GFLOPS"]
    result = table(_heading("matmul", rows[0].devices), headings)
    for row in rows:
        times = f"{row.first_milliseconds:.1f}", f"{row.milliseconds:.1f}"
        result.add_row(sizes_of(row), row.dtype, *times, f"{row.gflops:,.0f}")
    return result


def reruns(rows: Sequence[Rerun]) -> Table:
    headings = ["N×C×H×W, K filters", "first call, ms", "later, ms", "GFLOPS", "the log's"]
    result = table(_heading("conv2d", rows[0].devices), headings)
    for row in rows:
        cells = ["refused", "", ""]
        if row.gflops is not None:
            rate = f"{row.gflops:,.0f}" if row.gflops >= 100 else f"{row.gflops:.3g}"
            cells = [f"{row.first_milliseconds:.1f}", f"{row.milliseconds:.2f}", rate]
        result.add_row(row.title, *cells, f"{row.case['logged']:g}")
    return result


def bags_of(row: Bandwidth) -> str:
    return "{}, INT{bits}, B = {batch}, bags of {bag}".format(row.device, **row.case)


def bandwidths(rows: Sequence[Bandwidth]) -> Table:
    title = "{tables} tables of {rows:,} × {width}, summed to float16".format(**rows[0].case)
    result = table(title, ["bags", "µs per call", "GB/s, by FBGEMM's count"])
    for row in rows:
        result.add_row(bags_of(row), f"{row.microseconds:,.1f}", f"{row.gigabytes_per_second:,.1f}")
    return result
