"""A benchmark's rows as a picture. matplotlib is an extra."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from actop.bench.convolutions import Rerun
from actop.bench.embedding import Bandwidth
from actop.bench.files import write
from actop.bench.products import Rate
from actop.bench.sweep import Timing
from actop.bench.tables import HEADINGS, bags_of, by_operator, sizes_of


def sweep(rows: Sequence[Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    operators = list(dict.fromkeys(row.operator for row in rows))
    figure = Figure(figsize=(1 + 3.2 * len(operators), 6), layout="constrained")
    panels = figure.subplots(2, len(operators), squeeze=False, sharex=True, sharey=True)
    for (_, operator, method), group in by_operator(rows).items():
        panel = panels[int(method != "forward"), operators.index(operator)]
        ordered = sorted(group, key=lambda row: math.prod(row.shape))
        for name in group[0].microseconds:
            points = [(math.prod(row.shape), row.microseconds[name]) for row in ordered]
            panel.loglog(*zip(*points, strict=True), marker="o", label=HEADINGS.get(name, "GPU"))
        panel.set_title(f"{operator} {method}", fontsize=10)
    panels[0, 0].legend()
    figure.supxlabel("elements")
    figure.supylabel("µs per call")
    _save(figure, path)


def rates(rows: Sequence[Rate], path: Path) -> None:
    bars = {f"{sizes_of(row)}, {row.dtype}": row.gflops for row in rows}
    _bars(bars, "GFLOPS, after the first call", path)


def reruns(rows: Sequence[Rerun], path: Path) -> None:
    bars = {row.title: row.gflops for row in rows if row.gflops is not None}
    _bars(bars, "GFLOPS, after the first call", path)


def bandwidths(rows: Sequence[Bandwidth], path: Path) -> None:
    bars = {bags_of(row): row.gigabytes_per_second for row in rows}
    _bars(bars, "GB/s, by FBGEMM's count", path)


def _bars(bars: dict[str, float], unit: str, path: Path) -> None:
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
    write(path, picture.getvalue())
