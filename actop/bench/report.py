"""A benchmark's rows as tables, as JSON and as a chart."""

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from actop.bench.convolutions import Rerun
from actop.bench.embedding import Bandwidth
from actop.bench.products import Rate
from actop.bench.sweep import Timing

Row = Timing | Rate | Rerun | Bandwidth
JSON_FORMAT = 1
_HEADINGS = {
    "numpy": "NumPy",
    "one_thread": "1 thread",
    "all_threads": "all threads",
    "tuned": "tuned",
}


def _own_time(row: Timing) -> float:
    return row.microseconds["tuned" if row.device == "cpu" else "actop"]


def _groups(rows: Sequence[Timing]) -> dict[tuple[str, str, str], list[Timing]]:
    groups: dict[tuple[str, str, str], list[Timing]] = {}
    for row in rows:
        groups.setdefault((row.device, row.operator, row.method), []).append(row)
    return groups


def table(title: str, headings: Sequence[str]) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for place, heading in enumerate(headings):
        result.add_column(heading, justify="right" if place else "left", overflow="fold")
    return result


def tables(rows: Sequence[Timing]) -> Iterator[Table]:
    for (device, operator, method), group in _groups(rows).items():
        times = [_HEADINGS.get(name, name) for name in group[0].microseconds]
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


def _sizes(row: Rate) -> str:
    return " × ".join(map(str, row.shape))


def _heading(layer: str, devices: object) -> str:
    where = "on the CPU" if devices is None else f"with devices={devices!r}"
    return f"{layer} of host arrays {where}, each result checked"


def rates(rows: Sequence[Rate]) -> Table:
    headings = ["M × K × N", "dtype", "first call, ms", "later calls, ms", "GFLOPS"]
    result = table(_heading("matmul", rows[0].devices), headings)
    for row in rows:
        times = f"{row.first_milliseconds:.1f}", f"{row.milliseconds:.1f}"
        result.add_row(_sizes(row), row.dtype, *times, f"{row.gflops:,.0f}")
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


def _bags(row: Bandwidth) -> str:
    return "{}, INT{bits}, B = {batch}, bags of {bag}".format(row.device, **row.case)


def bandwidths(rows: Sequence[Bandwidth]) -> Table:
    title = "{tables} tables of {rows:,} × {width}, summed to float16".format(**rows[0].case)
    result = table(title, ["bags", "µs per call", "GB/s, by FBGEMM's count"])
    for row in rows:
        result.add_row(_bags(row), f"{row.microseconds:,.1f}", f"{row.gigabytes_per_second:,.1f}")
    return result


def _write(path: Path, content: bytes) -> None:
    """If the disk is full, the file stays as it was."""
    target = path.resolve()
    draft = target.with_name(f".actop-{os.getpid()}")
    try:
        if path.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
        else:
            draft.write_bytes(content)
            draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(rows: Sequence[Row], machine: dict[str, str], path: Path) -> None:
    results = [dataclasses.asdict(row) for row in rows]
    document = {"format_version": JSON_FORMAT, "machine": machine, "results": results}
    _write(path, (json.dumps(document, indent=1) + "\n").encode())


def write_plot(rows: Sequence[Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    operators = list(dict.fromkeys(row.operator for row in rows))
    figure = Figure(figsize=(1 + 3.2 * len(operators), 6), layout="constrained")
    panels = figure.subplots(2, len(operators), squeeze=False, sharex=True, sharey=True)
    for (_, operator, method), group in _groups(rows).items():
        panel = panels[int(method != "forward"), operators.index(operator)]
        ordered = sorted(group, key=lambda row: math.prod(row.shape))
        for name in group[0].microseconds:
            points = [(math.prod(row.shape), row.microseconds[name]) for row in ordered]
            panel.loglog(*zip(*points, strict=True), marker="o", label=_HEADINGS.get(name, "GPU"))
        panel.set_title(f"{operator} {method}", fontsize=10)
    panels[0, 0].legend()
    figure.supxlabel("elements")
    figure.supylabel("µs per call")
    _save(figure, path)


def write_rates_plot(rows: Sequence[Rate], path: Path) -> None:
    bars = {f"{_sizes(row)}, {row.dtype}": row.gflops for row in rows}
    _write_bars(bars, "GFLOPS, after the first call", path)


def write_reruns_plot(rows: Sequence[Rerun], path: Path) -> None:
    bars = {row.title: row.gflops for row in rows if row.gflops is not None}
    _write_bars(bars, "GFLOPS, after the first call", path)


def write_bandwidths_plot(rows: Sequence[Bandwidth], path: Path) -> None:
    bars = {_bags(row): row.gigabytes_per_second for row in rows}
    _write_bars(bars, "GB/s, by FBGEMM's count", path)


def _write_bars(bars: dict[str, float], unit: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.4 * len(bars)), layout="constrained")
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(bars), list(bars.values())), fmt="{:,.1f}", padding=2)
    panel.invert_yaxis()
    panel.margins(x=0.1)
    panel.set_xlabel(unit)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    _write(path, picture.getvalue())
