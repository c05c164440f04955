"""python -m perf.accuracy: every float32, every half, and a float64 sample, as a Markdown table."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import click
import torch

from perf.accuracy.contract import bit_patterns, cases, float64_sample, worst
from perf.accuracy.functions import FUNCTIONS
from perf.accuracy.reference import REFERENCES
from perf.accuracy.sweep import judge_float64, sweep_float32

ONE_INPUT = [name for name, reference in REFERENCES.items() if reference.inputs == 1]


def is_tabled(case):
    """Each method at the default parameters, and in each compiled variant."""
    is_variant = all(isinstance(value, str) for value in case.parameters.values())
    usual = case.parameters == REFERENCES[case.name].required
    return usual or is_variant


def text(error, at=None):
    figure = f"{error:.2f}" if error < 1000 else f"{error:.0e}" if error < float("inf") else "NaN"
    return figure if at is None or not error else f"{figure} at {at:.9g}"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*ONE_INPUT, *FUNCTIONS]), metavar="[NAME]...")
@click.option(
    "--device", "devices", multiple=True, type=click.Choice(["cpu", "cuda"]), help="Default: all."
)
@click.option("--step", default=1, type=click.IntRange(1), help="Take every so-manyth float32.")
@click.option(
    "--samples", default=100_000, type=click.IntRange(5), help="float64 inputs.", show_default=True
)
@click.option("--peers/--no-peers", default=importlib.util.find_spec("jax") is not None)
@click.option("--functions", is_flag=True, help="The functions of formulas, not the catalogue.")
def main(names, devices, step, samples, peers, functions):
    """Prints the worst errors in ULP, and fails if one is beyond its bound."""
    if "cuda" in devices and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU")
    devices = sorted(set(devices) or ("cpu", "cuda")[: 1 + torch.cuda.is_available()], reverse=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    names = names or (FUNCTIONS if functions else ONE_INPUT)
    operators = [name for name in names if name in ONE_INPUT and not functions]
    tabled = [case for name in operators for case in cases(name) if is_tabled(case)]
    others = [name for name in names if name not in operators]
    peers = peers and not others
    sample, failures = float64_sample(samples), []
    headings = ["Function", "Bound", *(f"float32, {d}" for d in devices), "float64", "Halves"]
    headings += ["PyTorch", "JAX"] * peers
    print("| " + " | ".join(headings) + " |\n|" + " --- |" * len(headings))
    with ProcessPoolExecutor(
        max(1, os.cpu_count() // 2), multiprocessing.get_context("spawn")
    ) as pool:
        judges = [pool.submit(judge_float64, case, sample) for case in (*tabled, *others)]
        for case, judge in zip((*tabled, *map(FUNCTIONS.get, others)), judges, strict=True):
            singles, bound = sweep_float32(case, devices, step, peers), case.bound(torch.float32)
            doubles = (case.actual(*(x.to(d) for x in case.operands(sample))) for d in devices)
            double = max(judge.result()(y.cpu()).max().item() for y in doubles)
            halves = (
                bit_patterns(t, 0, 2**16, device=d)
                for t in (torch.float16, torch.bfloat16)
                for d in devices
            )
            half = max(worst(case, *case.operands(x))[0] for x in halves)
            if half > 1 or max(double, *(singles[d][0] for d in devices)) > bound.ulp:
                failures.append(str(case))
            cells = [str(case), f"{bound.ulp}{', mixed' * bound.is_mixed}"]
            cells += [*(text(*singles[d]) for d in devices), text(double), text(half)]
            cells += [
                text(singles[p][0]) if p in singles else "" for p in ("PyTorch", "JAX") * peers
            ]
            print("| " + " | ".join(cells) + " |", flush=True)
    if failures:
        raise click.ClickException(f"beyond the bound: {', '.join(failures)}")


if __name__ == "__main__":
    main()
