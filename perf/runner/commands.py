"""The command line: `run` measures this checkout, and `compare` judges one side against another."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from perf.runner import catalogue, printing
from perf.runner.checkout import CannotRun, Checkout
from perf.runner.records import Results, differences
from perf.runner.turns import take_turns
from perf.runner.verdict import TOLERANCE, Verdict

SLOW, INTERRUPTED = 1, 130  # exit codes, beside click's 2 and that of `CannotRun`

_names = click.argument(
    "names", nargs=-1, type=click.Choice(list(catalogue.BENCHMARKS)), metavar="[BENCHMARK]..."
)
_device = click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Only this one.")
_quick = click.option(
    "--quick", is_flag=True, help="Check only that they work; the figures mean nothing."
)


class _ListsBenchmarks(click.Command):
    def format_epilog(self, ctx, formatter):
        with formatter.section("Benchmarks"):
            formatter.write_dl([(name, catalogue.summary(name)) for name in catalogue.BENCHMARKS])


def _keys(names, device, checkout):
    checkout.start()
    if device == "cuda" and not checkout.has_gpu:
        raise CannotRun("--device cuda needs a GPU, and torch finds none")
    devices = (device,) if device else ("cpu", "cuda")[: 1 + checkout.has_gpu]
    for name in names:
        if not catalogue.keys([name], devices):
            raise CannotRun(f"{name} does not run on {' or '.join(devices)}")
    return catalogue.keys(names, devices)


def _read(path):
    try:
        return Results.read(path)
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from None


def _refuse(reasons, force):
    if reasons := "; ".join(dict.fromkeys(reasons)):
        if not force:
            raise click.UsageError(f"{reasons}. Pass --force to go on regardless.")
        click.echo(f"Warning: {reasons}.", err=True)


def _other_machines(key, first, second):
    return [f"the machines differ: {each}" for each in differences(key, first, second)]


@click.command(cls=_ListsBenchmarks)
@_names
@_device
@_quick
@click.option(
    "--json",
    "path",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    help="Write the figures to this file, which keeps those of other benchmarks.",
)
@click.option("--force", is_flag=True, help="Write even over another machine's or full results.")
def run(names, device, quick, path, force):
    """Runs the named benchmarks, or all that this machine can. See also: compare --help

    With --json, a run replaces only the entries that it measures. Without --force it refuses
    another machine's file, and refuses to put quick figures over full ones. The file's format is in
    perf/runner/records.py.

    The exit code is 1 if a target is missed, or else 3 if a benchmark fails; the others still run.
    It is 2 if the arguments or the file are refused, and 130 after an interrupt, when the file has
    every figure so far.
    """
    results, missed, failed = _read(path) if path and path.exists() else None, [], []

    def keep(key, entry, name=None):
        results.entries[key] = entry
        if path:
            results.write(path)
        if name:
            is_missed = entry.figures[name].is_missed and not quick
            missed.extend([f"{key}: {name}"] * is_missed)
            click.echo(printing.figure_line(name, entry.figures[name], is_missed))

    with Checkout(catalogue.ROOT) as checkout:
        keys = _keys(names, device, checkout)
        results, reasons = results or Results(checkout.machine), []
        for key in keys:
            reasons += _other_machines(key, results.machine, checkout.machine)
            if quick and key in results.entries and not results.entries[key].quick:
                reasons.append(f"a quick run would replace the full figures of {key}")
        _refuse(reasons, force)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for key in keys:
                click.echo(f"\n== {key}: {catalogue.summary(key.split(':')[0])}")
                entry = checkout.measure(key, quick=quick, report=partial(keep, key))
                keep(key, entry)
                if entry.error:
                    failed.append(f"{key}: {entry.error}")
        except KeyboardInterrupt:
            raise SystemExit(INTERRUPTED) from None
        finally:
            click.echo()
            for line in [f"MISSED {each}" for each in missed] + [f"FAILED {f}" for f in failed]:
                click.echo(line)
    raise SystemExit(SLOW if missed else CannotRun.exit_code if failed else 0)


def _of_files(paths, names, device, tolerance, force):
    old, new = (_read(path).entries for path in paths)
    devices = (device,) if device else ("cpu", "cuda")
    keys = [key for key in old | new if key.split(":")[1] in devices]
    if names:
        keys = [key for key in keys if key.split(":")[0] in names]
        keys += [name for name in names if not any(key.startswith(f"{name}:") for key in keys)]
    reasons = []
    for key in (key for key in keys if key in old and key in new):
        reasons += _other_machines(key, old[key].machine, new[key].machine)
        if old[key].quick or new[key].quick:
            reasons.append("the figures of a quick run mean nothing")
    _refuse(reasons, force)
    return {key: Verdict(old.get(key), new.get(key), tolerance) for key in keys}


def _of_checkouts(sources, names, device, folder, **options):
    """(the verdicts, whether it was interrupted)"""
    with ExitStack() as stack:
        checkouts = [stack.enter_context(Checkout(source)) for source in sources]
        keys = _keys(names, device, checkouts[1])
        verdicts = dict.fromkeys(keys, Verdict(None, None))
        results = {side: Results(checkouts[1].machine) for side in ("old", "new")}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        try:
            for number, key, verdict in take_turns(checkouts, keys, **options):
                verdicts[key] = verdict
                click.echo(f"round {number}: {printing.verdict_line(key, verdict)}")
                for side, kept in results.items() if folder else ():
                    kept.entries[key] = getattr(verdict, side)
                    kept.write(folder / f"{side}.json")
        except KeyboardInterrupt:
            return verdicts, True
    return verdicts, False


@click.command(context_settings={"show_default": True})
@click.argument("old")
@click.argument("new")
@_names
@_device
@_quick
@click.option("--rounds", type=click.IntRange(1), default=1, help="Turns for each side.")
@click.option("--retries", type=click.IntRange(0), default=3, help="Further rounds for a suspect.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=TOLERANCE,
    help="The share by which one figure may grow. A mean of n may grow by this over "
    "sqrt(min(n, 25)).",
)
@click.option("--peers", is_flag=True, help="Time the peers too, though they decide nothing.")
@click.option(
    "--json",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the checkouts' best figures to old.json and new.json in this folder.",
)
@click.option(
    "--force", is_flag=True, help="Compare even the files of other machines or quick runs."
)
def compare(old, new, names, device, tolerance, force, **options):
    """Sets NEW beside OLD: two JSON files, or two commits or directories, such as `v1 .`

    Commits and directories give only their `actop` package, on which this checkout's benchmarks
    run in turns, in separate processes. Files from quick runs, or from another processor, count of
    threads or GPU, are refused without --force.

    A figure's slowdown is actop's own time or memory on the new side over that on the old, each the
    best of --rounds. Memory under 1 MB counts as 1 MB. If a file has only a ratio to a peer, the
    ratios are compared. A figure on one side only does not count, and means and ranges count only
    if the sides share nothing else.

    A benchmark of n figures has regressed if one slowdown is over 1.5, or if their geometric mean
    is over 1 + 0.5 / sqrt(min(n, 25)). In that mean no slowdown counts as less than 1 / 1.5, so
    that one stalled timing cannot hide the rest. --tolerance replaces the 0.5 throughout. Before a
    commit is blamed, both sides get up to --retries more rounds in new processes.

    The exit code is 1 for a regression, or else 3 if a benchmark failed, is absent on one side or
    has no figure on both. It is 2 if the arguments are refused, and 130 after an interrupt.
    """
    are_files = [Path(side).is_file() or side.endswith(".json") for side in (old, new)]
    if all(are_files):
        verdicts = _of_files([Path(old), Path(new)], names, device, tolerance, force)
        is_interrupted = False
    elif any(are_files):
        raise click.UsageError("give two JSON files, or two commits or directories")
    else:
        if options["quick"]:
            click.echo("Warning: the figures of a quick run mean nothing.", err=True)
        verdicts, is_interrupted = _of_checkouts(
            (old, new), names, device, tolerance=tolerance, **options
        )
    if not verdicts:
        raise CannotRun("there is no benchmark to compare")
    for key, verdict in verdicts.items():
        if verdict.old and verdict.new:
            click.echo("\n".join(printing.comparison_lines(key, verdict)))
    click.echo("\n" + "\n".join(printing.verdict_line(*each) for each in verdicts.items()))
    if is_interrupted:
        click.echo("Interrupted, so a suspect may not have been measured again.")
        raise SystemExit(INTERRUPTED)
    if any(each.has_regressed for each in verdicts.values()):
        raise SystemExit(SLOW)
    raise SystemExit(CannotRun.exit_code if any(each.problem for each in verdicts.values()) else 0)
