"""`actop bench` and its tables."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console

import actop
from actop.bench import (
    baselines,
    charts,
    convolutions,
    devices,
    embedding,
    files,
    machine,
    products,
    sweep,
    tables,
)
from actop.bench.progress import progress
from actop.cli import options
from actop.codegen.storage import FLOATS

T = TypeVar("T")
_GIVEN = click.core.ParameterSource.COMMANDLINE


def _measured(jobs: Sequence[Callable[[], T]], title: str, if_too_large: str = "") -> list[T]:
    try:
        return [job() for job in progress(jobs, title)]
    except sweep.WrongResultError as error:
        raise click.ClickException(str(error)) from None
    except MemoryError as error:
        raise click.ClickException(if_too_large or str(error)) from None


def _gpu_for(device: str | None) -> devices.GpuArrays | None:
    """The arrays of a GPU, if there is one and `--device` allows it."""
    if device == "cpu":
        return None
    if (problem := devices.gpu_problem()) and device:
        raise click.ClickException(f"no GPU: {problem}")
    return None if problem else devices.gpu_arrays()


def _conclude(
    rows: Sequence[files.Row], json_file: Path | None, gpu: devices.GpuArrays | None = None
) -> None:
    """Names the machine under a table, and writes the JSON."""
    facts = {"actop": actop.__version__, **machine.describe()}
    if gpu:
        facts["GPU"] += f", on {gpu.library} arrays"
    for name in ("processor", "threads", "GPU"):
        click.echo(f"{name}: {facts[name]}")
    if json_file:
        files.write_json(rows, facts, json_file)


@click.group(invoke_without_command=True, subcommand_metavar="[TABLE [OPTIONS]]")
@options.operators
@options.shapes
@click.option("--dtype", type=click.Choice(list(FLOATS)), default="float32", show_default=True)
@options.device
@options.json
@options.plot
def bench(
    operators: tuple[str, ...],
    shapes: list[tuple[int, ...]],
    dtype: str,
    device: str | None,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Time the shape sweep against NumPy, checking every result.

    With --op, inputs without a default are drawn from -1 to 1, and parameters keep their defaults.
    Beyond relu, sigmoid, tanh and softplus, the baseline is the operator's own formula in NumPy.
    Your formula may be ill-conditioned, so it passes if 99% of its results are within 8 times the
    error that NumPy makes with it.
    """
    if name := (context := click.get_current_context()).invoked_subcommand:
        if any(context.get_parameter_source(each) is _GIVEN for each in context.params):
            raise click.UsageError(f"the options of `bench {name}` come after its name")
        return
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
    rows = _measured(jobs, "Timing", "not enough memory for that --shape")
    for table in tables.sweep(rows):
        Console().print(table)
    _conclude(rows, json_file, gpu)
    if plot_file:
        charts.sweep(rows, plot_file)


def _host_entries(device: str | None, entries: Any) -> tuple[Any, bool]:
    """The `devices=` for a layer of host arrays, and whether they include a GPU."""
    names_gpu = entries == "all" or any(entry != "cpu" for entry in entries or ())
    if device and entries and names_gpu == (device == "cpu"):
        raise click.UsageError("--device and --devices disagree")
    if not entries and device != "cpu":
        problem = None if device else devices.entries_problem()
        if problem:
            click.echo(f"Sizes that suit the CPU, since {problem}", err=True)
        entries, names_gpu = (None, False) if problem else ("all", True)
    if names_gpu and (problem := devices.entries_problem(entries)):
        raise click.ClickException(problem)
    return entries, names_gpu


@bench.command()
@options.device
@options.devices
@options.json
@options.plot
def matmul(
    device: str | None, entries: Any, json_file: Path | None, plot_file: Path | None
) -> None:
    """Time products of host arrays through the GPUs, or smaller ones on the CPU."""
    entries, names_gpu = _host_entries(device, entries)
    shapes = products.FOR_GPUS if names_gpu else products.FOR_THE_CPU
    cases = [(shape, dtype) for shape in shapes for dtype in products.DTYPES]
    rows = _measured([partial(products.measure, *case, entries) for case in cases], "Multiplying")
    Console().print(tables.rates(rows))
    _conclude(rows, json_file)
    if plot_file:
        charts.rates(rows, plot_file)


@bench.command()
@options.device
@options.devices
@options.json
@options.plot
def conv(device: str | None, entries: Any, json_file: Path | None, plot_file: Path | None) -> None:
    """Rerun a published log of convolutions of host arrays, on the GPUs or in part on the CPU."""
    entries, names_gpu = _host_entries(device, entries)
    most = math.inf if names_gpu else convolutions.MOST_FOR_THE_CPU
    cases = [case for case in convolutions.LOG if case.operations <= most]
    rows = _measured([partial(convolutions.measure, case, entries) for case in cases], "Convolving")
    Console().print(tables.reruns(rows))
    for row in rows:
        if row.refusal:
            click.echo(f"Refused {row.title}: {row.refusal.removeprefix('conv2d: ')}")
    if left_out := [case.title for case in convolutions.LOG if case not in cases]:
        click.echo("Left out, as too long for a CPU:\n  " + "\n  ".join(left_out))
    _conclude(rows, json_file)
    if plot_file:
        charts.reruns(rows, plot_file)


@bench.command("embedding")
@options.device
@options.json
@options.plot
def bags(device: str | None, json_file: Path | None, plot_file: Path | None) -> None:
    """Time FBGEMM's benchmark of quantized embedding bags, checking the results."""
    gpu = _gpu_for(device)
    on_cpu = embedding.CASES if device in (None, "cpu") else ()
    jobs = [partial(embedding.measure, case, None) for case in on_cpu]
    jobs += [partial(embedding.measure, case, gpu) for case in embedding.FOR_GPUS if gpu]
    rows = _measured(jobs, "Looking up")
    Console().print(tables.bandwidths(rows))
    _conclude(rows, json_file, gpu)
    if plot_file:
        charts.bandwidths(rows, plot_file)
