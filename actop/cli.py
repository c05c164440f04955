"""The command line: `actop bench`, `actop tune` and `actop info`."""

import errno
import importlib.util
import math
import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import track

import actop
from actop.bench import (
    baselines,
    convolutions,
    devices,
    embedding,
    machine,
    products,
    report,
    subjects,
    sweep,
)
from actop.bench.tune import measure
from actop.codegen.storage import FLOATS
from actop.launch import cache
from actop.launch.cpu import tuning

T = TypeVar("T")
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_GIVEN = click.core.ParameterSource.COMMANDLINE
_MOST_AXES = 63  # NumPy has 64, and the sweep draws its two arrays as one
_BYTES_PER_ELEMENT = 64  # the least that the sweep needs, with its float64 references


def _shapes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
    shapes = []
    for text in texts:
        extents = [extent.strip() for extent in text.strip("() ,").replace("x", ",").split(",")]
        if not all(extent.isdecimal() and float(extent) for extent in extents):
            raise _BadShape(f"--shape {text!r} is not positive integers, such as 50,3,18,32")
        if len(extents) > _MOST_AXES:
            raise _BadShape(f"--shape may have {_MOST_AXES} axes, not {len(extents)}")
        if math.prod(map(float, extents)) * _BYTES_PER_ELEMENT > machine.memory_bytes():
            raise click.ClickException("not enough memory for that --shape")
        shapes.append(tuple(map(int, extents)))
    return shapes or list(sweep.SHAPES)


class _BadShape(click.ClickException):
    exit_code = click.UsageError.exit_code  # but one line, without the usage


def _in_writable_folder(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"cannot write in {path.parent}")
    return path


def _check_plot(path: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: install actop with its extra [plot]")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise click.UsageError("--plot needs the name of a picture, such as sweep.png or sweep.svg")


def _found(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        try:
            subjects.at_defaults(name, "backward")
        except Exception as error:  # a user's module or formula may raise anything
            raise click.BadParameter(f"{name}: {error}") from None
    return names


_operators = click.option(
    "--op",
    "operators",
    multiple=True,
    callback=_found,
    metavar="NAME",
    help="A built-in operator, or your own as package.module:name; may be repeated.",
)


_device = click.option("--device", type=click.Choice(["cpu", "cuda", "gpu"]), help="Only this one.")
_json = click.option(
    "--json", "json_file", type=_FILE, callback=_in_writable_folder, help="Write the results here."
)
_plot = click.option(
    "--plot", "plot_file", type=_FILE, callback=_in_writable_folder, help="Draw the results here."
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A failure of the system, such as a full disk, ends in one line."""
        try:
            return super().invoke(ctx)
        except OSError as error:
            if error.errno == errno.EPIPE:  # click ends quietly
                raise
            try:
                sys.stdout.flush()
            except OSError:  # or Python would report that again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise click.ClickException(str(error)) from None


def _progress(steps: Sequence[T], title: str) -> Iterable[T]:
    # No refresh thread: it would compete with the kernels, and switch off the workqueue layer.
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(steps, title, auto_refresh=False, console=console, transient=True, disable=hidden)


def _gpu_for(device: str | None) -> devices.GpuArrays | None:
    """If there is one, and `--device` allows it."""
    if device == "cpu":
        return None
    if (problem := devices.gpu_problem()) and device:
        raise click.ClickException(f"no GPU: {problem}")
    return None if problem else devices.gpu_arrays()


def _conclude(
    rows: Sequence[report.Row], json_file: Path | None, gpu: devices.GpuArrays | None = None
) -> None:
    """Names the machine under a table, and writes the JSON."""
    facts = {"actop": actop.__version__, **machine.describe()}
    if gpu:
        facts["GPU"] += f", on {gpu.library} arrays"
    for name in ("processor", "threads", "GPU"):
        click.echo(f"{name}: {facts[name]}")
    if json_file:
        report.write_json(rows, facts, json_file)


@click.group(cls=_Commands)
@click.version_option(actop.__version__)
def main() -> None:
    """Fast activations, and the layers that end in them."""


@main.group(invoke_without_command=True, subcommand_metavar="[TABLE [OPTIONS]]")
@_operators
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    help="Such as 50,3,18,32; may be repeated.",
)
@click.option("--dtype", type=click.Choice(list(FLOATS)), default="float32", show_default=True)
@_device
@_json
@_plot
def bench(
    operators: tuple[str, ...],
    shapes: list[tuple[int, ...]],
    dtype: str,
    device: str | None,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Time the shape sweep against NumPy, checking every result."""
    if name := (context := click.get_current_context()).invoked_subcommand:
        if any(context.get_parameter_source(each) is _GIVEN for each in context.params):
            raise click.UsageError(f"the options of `bench {name}` come after its name")
        return
    if plot_file:
        _check_plot(plot_file)
    if dtype == "bfloat16" and not importlib.util.find_spec("ml_dtypes"):
        raise click.UsageError("bfloat16 needs the package ml_dtypes")
    gpu = _gpu_for(device)
    cells = [
        sweep.Cell(name, method, shape, dtype)
        for name in operators or sweep.OPERATORS
        for method in baselines.baselines(name)
        for shape in shapes
    ]
    jobs = [partial(sweep.on_cpu, cell) for cell in cells if device in (None, "cpu")]
    if gpu:
        jobs += [partial(sweep.on_gpu, cell, gpu) for cell in cells]
    try:
        rows = [job() for job in _progress(jobs, "Timing")]
    except sweep.WrongResultError as error:
        raise click.ClickException(str(error)) from None
    except MemoryError:
        raise click.ClickException("not enough memory for that --shape") from None
    for table in report.tables(rows):
        Console().print(table)
    _conclude(rows, json_file, gpu)
    if plot_file:
        report.write_plot(rows, plot_file)


def _entries(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text in (None, "all"):
        return text
    names = [name.strip() for name in str(text).split(",")]
    if not all(name == "cpu" or name.isdecimal() for name in names):
        raise click.BadParameter('expected "all", or GPU numbers and "cpu", such as 0,1,cpu')
    return [name if name == "cpu" else int(name) for name in names]


_devices = click.option(
    "--devices", "entries", callback=_entries, help='"all", or a list such as 0,1,cpu.'
)


def _host_entries(device: str | None, entries: Any) -> tuple[Any, bool]:
    """(`devices=` for a layer of host arrays, whether that names a GPU)"""
    names_gpu = entries == "all" or any(entry != "cpu" for entry in entries or ())
    if device and entries and names_gpu == (device == "cpu"):
        raise click.UsageError("--device and --devices disagree")
    if not entries and device != "cpu":
        problem = None if device else products.gpu_problem()
        if problem:
            click.echo(f"Sizes that suit the CPU, since {problem}", err=True)
        entries, names_gpu = (None, False) if problem else ("all", True)
    if names_gpu and (problem := products.gpu_problem(entries)):
        raise click.ClickException(problem)
    return entries, names_gpu


@bench.command()
@_device
@_devices
@_json
@_plot
def matmul(
    device: str | None, entries: Any, json_file: Path | None, plot_file: Path | None
) -> None:
    """Time products of host arrays through the GPUs, or smaller ones on the CPU."""
    if plot_file:
        _check_plot(plot_file)
    entries, names_gpu = _host_entries(device, entries)
    shapes = products.FOR_GPUS if names_gpu else products.FOR_THE_CPU
    cases = [(shape, dtype) for shape in shapes for dtype in products.DTYPES]
    try:
        rows = [products.measure(*case, entries) for case in _progress(cases, "Multiplying")]
    except (sweep.WrongResultError, MemoryError) as error:
        raise click.ClickException(str(error)) from None
    Console().print(report.rates(rows))
    _conclude(rows, json_file)
    if plot_file:
        report.write_rates_plot(rows, plot_file)


@bench.command()
@_device
@_devices
@_json
@_plot
def conv(device: str | None, entries: Any, json_file: Path | None, plot_file: Path | None) -> None:
    """Rerun a published log of convolutions of host arrays, on the GPUs or in part on the CPU."""
    if plot_file:
        _check_plot(plot_file)
    entries, names_gpu = _host_entries(device, entries)
    most = math.inf if names_gpu else convolutions.MOST_FOR_THE_CPU
    cases = [case for case in convolutions.LOG if case.operations <= most]
    try:
        rows = [convolutions.measure(case, entries) for case in _progress(cases, "Convolving")]
    except (sweep.WrongResultError, MemoryError) as error:
        raise click.ClickException(str(error)) from None
    Console().print(report.reruns(rows))
    for row in rows:
        if row.refusal:
            click.echo(f"Refused {row.title}: {row.refusal.removeprefix('conv2d: ')}")
    if left_out := [case.title for case in convolutions.LOG if case not in cases]:
        click.echo("Left out, as too long for a CPU:\n  " + "\n  ".join(left_out))
    _conclude(rows, json_file)
    if plot_file:
        report.write_reruns_plot(rows, plot_file)


@bench.command("embedding")
@_device
@_json
@_plot
def bags(device: str | None, json_file: Path | None, plot_file: Path | None) -> None:
    """Time FBGEMM's benchmark of quantized embedding bags, checking the results."""
    if plot_file:
        _check_plot(plot_file)
    gpu = _gpu_for(device)
    on_cpu = embedding.CASES if device in (None, "cpu") else ()
    jobs = [partial(embedding.measure, case, None) for case in on_cpu]
    jobs += [partial(embedding.measure, case, gpu) for case in embedding.FOR_GPUS if gpu]
    try:
        rows = [job() for job in _progress(jobs, "Looking up")]
    except (sweep.WrongResultError, MemoryError) as error:
        raise click.ClickException(str(error)) from None
    Console().print(report.bandwidths(rows))
    _conclude(rows, json_file, gpu)
    if plot_file:
        report.write_bandwidths_plot(rows, plot_file)


@main.command()
@_operators
def tune(operators: tuple[str, ...]) -> None:
    """Measure this machine again, and show where each operator goes parallel."""
    if problem := cache.problem():
        raise click.ClickException(f"the measurements could not be kept: {problem}")
    tuning.measure_afresh()
    names = operators or [name for name in subjects.benchable() if actop.get(name).__name__ == name]
    title = f"ns per element, and the size from which {actop.get_num_threads()} threads pay off"
    table = report.table(
        title, ["operator", "float32", "parallel from", "float64", "parallel from"]
    )
    for name in _progress(names, "Measuring"):
        for method in baselines.baselines(name):
            cells = [name if method == "forward" else "  backward"]
            for cost, size in measure(name, method):
                cells += [f"{cost * 1e9:.2f}", f"{size:,.0f}" if size else "never"]
            table.add_row(*cells)
    Console().print(table)


@main.command()
def info() -> None:
    """Show versions, vector width, threads, the GPU and the cache folder."""
    for name, value in {"actop": actop.__version__, **machine.describe()}.items():
        click.echo(f"{name + ':':17}{value}")
