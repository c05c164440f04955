"""The command line: `actop bench`, `actop tune` and `actop info`."""

import errno
import os
import sys
from typing import Any

import click
from rich.console import Console

import actop
from actop.bench import baselines, machine, subjects, tables
from actop.bench.progress import progress
from actop.bench.tune import measure
from actop.cli import options
from actop.cli.bench import bench
from actop.launch import cache
from actop.launch.cpu import tuning


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Runs a command, and reports an OSError, such as a full disk, in one line."""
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


@click.group(cls=_Commands, commands=[bench])
@click.version_option(actop.__version__)
def main() -> None:
    """Fast activations, and the layers that end in them."""


@main.command()
@options.operators
def tune(operators: tuple[str, ...]) -> None:
    """Measure this machine again, and show where each operator goes parallel."""
    if problem := cache.problem():
        raise click.ClickException(f"the measurements could not be kept: {problem}")
    tuning.measure_afresh()
    names = operators or [name for name in subjects.benchable() if actop.get(name).__name__ == name]
    title = f"ns per element, and the size from which {actop.get_num_threads()} threads pay off"
    table = tables.table(
        title, ["operator", "float32", "parallel from", "float64", "parallel from"]
    )
    for name in progress(names, "Measuring"):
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
