"""The commands' options, each checked as it is read."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import click

from actop.bench import subjects, sweep
from actop.launch.system import system

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_MOST_AXES = 63  # NumPy has 64, and the sweep draws its two arrays as one
_BYTES_PER_ELEMENT = 64  # the least that the sweep needs, with its float64 references


def _shapes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
    found = []
    for text in texts:
        extents = [extent.strip() for extent in text.strip("() ,").replace("x", ",").split(",")]
        if not all(extent.isdecimal() and float(extent) for extent in extents):
            raise _BadShape(f"--shape {text!r} is not positive integers, such as 50,3,18,32")
        if len(extents) > _MOST_AXES:
            raise _BadShape(f"--shape may have {_MOST_AXES} axes, not {len(extents)}")
        if math.prod(map(float, extents)) * _BYTES_PER_ELEMENT > system.memory_bytes():
            raise click.ClickException("not enough memory for that --shape")
        found.append(tuple(map(int, extents)))
    return found or list(sweep.SHAPES)


class _BadShape(click.ClickException):
    exit_code = click.UsageError.exit_code  # but one line, without the usage


def _in_writable_folder(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"cannot write in {path.parent}")
    return path


def _picture(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    _in_writable_folder(context, option, path)
    if not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: install actop with its extra [plot]")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise click.UsageError("--plot needs the name of a picture, such as sweep.png or sweep.svg")
    return path


def _found(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        try:
            subjects.at_defaults(name, "backward")
        except Exception as error:  # a user's module or formula may raise anything
            raise click.BadParameter(f"{name}: {error}") from None
    return names


operators = click.option(
    "--op",
    "operators",
    multiple=True,
    callback=_found,
    metavar="NAME",
    help="A built-in operator, or your own as package.module:name; may be repeated.",
)


device = click.option("--device", type=click.Choice(["cpu", "cuda", "gpu"]), help="Only this one.")
json = click.option(
    "--json", "json_file", type=_FILE, callback=_in_writable_folder, help="Write the results here."
)
plot = click.option(
    "--plot", "plot_file", type=_FILE, callback=_picture, help="Draw the results here."
)


def _entries(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text in (None, "all"):
        return text
    names = [name.strip() for name in str(text).split(",")]
    if not all(name == "cpu" or name.isdecimal() for name in names):
        raise click.BadParameter('expected "all", or GPU numbers and "cpu", such as 0,1,cpu')
    return [name if name == "cpu" else int(name) for name in names]


devices = click.option(
    "--devices", "entries", callback=_entries, help='"all", or a list such as 0,1,cpu.'
)


shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    help="Such as 50,3,18,32; may be repeated.",
)
