"""Draws the manual's pictures and writes its tables: python docs/figures.py"""

import inspect
import itertools
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import actop
from actop.functor.records import RECORDS
from actop.operator import functor_of

DOCS = Path(__file__).resolve().parent
sys.path.append(str(DOCS.parent))  # perf is not installed
from perf.runner import pages  # noqa: E402

NAMES = [name for name in actop.names() if actop.get(name).__name__ == name]
BLUE, ORANGE, GREY = "#1f5fa8", "#d9741a", "#777777"
# What to draw with, for arguments that have no default.
EXAMPLES = {
    "weight": 0.25,
    "alpha": 2.0,
    "up": 1.5,
    "threshold": 1.0,
    "value": -1.0,
    "scale": 1.5,
    "input_low": -1.0,
    "input_range": 3.5,
    "bits": 3,
}
TABLE = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def arguments(name):
    return list(inspect.signature(actop.get(name)).parameters.values())[:-2]


def operator_table():
    lines = ["| Operator | Definition | From output |", "| --- | --- | --- |"]
    for name in NAMES:
        operator = actop.get(name)
        from_output = "yes" if functor_of(operator).has_backward_from_output else ""
        definition = operator.__doc__.replace("|", r"\|").replace("*", r"\*")
        lines.append(
            f"| `{name}{inspect.Signature(arguments(name))}` | {definition} | {from_output} |"
        )
    return "\n".join(lines) + "\n"


def function_table():
    lines = ["| Library | Functions |", "| --- | --- |"]
    for library, title in (("numpy", "NumPy"), ("scipy", "`scipy.special`"), ("torch", "PyTorch")):
        names = " ".join(getattr(record, library) for record in RECORDS.values()).split()
        lines.append(f"| {title} | `{' '.join(sorted(names))}` |")
    return "\n".join(lines) + "\n"


TABLES = {"operators.md": operator_table, "custom.md": function_table}
TABLES["../README.md"] = partial(pages.render, "headline.md.jinja")


def draw_operators(columns=5):
    names = [name for name in NAMES if "axis" not in functor_of(actop.get(name)).signature.kinds]
    rows = -(-len(names) // columns)
    figure, x = Figure(figsize=(12, 2 * rows), layout="constrained"), np.linspace(-4, 4, 1601)
    panels = figure.subplots(rows, columns).ravel()
    for name, panel in zip(names, panels, strict=False):
        needed = (a for a in arguments(name)[1:] if a.default is a.empty or a.name == "bits")
        given, operator = {a.name: EXAMPLES[a.name] for a in needed}, actop.get(name)
        slopes = operator.backward(np.ones_like(x), x, **given)
        panel.plot(x, operator(x, **given), color=BLUE, label="value")
        panel.plot(
            x, slopes[0] if isinstance(slopes, tuple) else slopes, color=ORANGE, label="slope"
        )
        panel.set_title(name, fontsize=11)
        panel.set_xlabel(" ".join(f"{k}={v:g}" for k, v in given.items()), color=GREY, fontsize=8)
        panel.grid(alpha=0.3)
    for panel in panels[len(names) :]:
        panel.remove()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(DOCS / "operators.png", dpi=80)


def draw_speed(sizes=(784, 2352, 28800, 86400, 983040)):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, machine, cores in zip(panels, ("zen4", "sapphire"), (2, 16), strict=True):
        sweep = pages.Machine(machine)["sweep"]
        rows = itertools.product(("relu", "sigmoid", "tanh", "softplus"), ("forward", "backward"))
        for place, (name, method) in enumerate(rows):
            ratios = [sweep.figure(f"{name} {method}, {size}").value for size in sizes]
            style, label = ("o-", name) if method == "forward" else ("o--", None)
            panel.loglog(sizes, ratios, style, color=f"C{place // 2}", label=label, markersize=4)
        panel.axhline(1, color="black", linewidth=1)
        panel.set(title=f"float32, {cores} cores", xlabel="elements")
        panel.set_yticks([0.8, 1, 1.5, 2, 3, 5, 8], ["0.8×", "1×", "1.5×", "2×", "3×", "5×", "8×"])
        panel.minorticks_off()
    panels[0].set_ylabel("actop's speed over the fastest peer")
    panels[0].plot([], [], "-", color=GREY, label="forward")
    panels[0].plot([], [], "--", color=GREY, label="backward")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    for name, table in TABLES.items():
        before, after = TABLE.split((DOCS / name).read_text("utf-8"))
        (DOCS / name).write_text(before + table() + after, "utf-8")
    (DOCS / "performance.md").write_text(pages.render("performance.md.jinja"), "utf-8")
    draw_operators()
    draw_speed()
