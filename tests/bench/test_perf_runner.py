"""Results files, the rule for a regression, and exit codes, on made-up figures."""

import json
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from perf.runner import checkout as checkouts
from perf.runner import commands, pages
from perf.runner.records import Entry, Figure, Results
from tests.support import ROOT

MACHINE = {"processor": "znver4, 512-bit vectors", "threads": "2", "GPU": "none"}


def timed(*microseconds):
    return {
        f"cell {place}": Figure(100 / each, "higher", actop=each, peer=100, unit="us")
        for place, each in enumerate(microseconds)
    }


def invoke(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def compare(tmp_path):
    """Compares two files. A side is the figures of `sweep`, its entry, or whole results."""

    def compare(old, new, *options):
        paths = tmp_path / "old.json", tmp_path / "new.json"
        for path, side in zip(paths, (old, new), strict=True):
            side = Entry(figures=side) if isinstance(side, dict) else side
            (Results(MACHINE, {"sweep:cpu": side}) if isinstance(side, Entry) else side).write(path)
        return invoke(commands.compare, *paths, *options)

    return compare


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ([14], 0),
        ([16], 1),
        ([12] * 4, 0),
        ([13] * 4, 1),
        ([10.9] * 100, 0),
        ([11.1] * 25, 1),
        ([14] + [10] * 24, 0),
        ([16] + [5] * 24, 1),
        ([0.01] + [12] * 24, 1),
    ],
)
def test_the_rule(compare, new, code):
    done = compare(timed(*[10] * len(new)), timed(*new))
    assert (done.exit_code, "REGRESSED" in done.output) == (code, bool(code))


def test_the_tolerance(compare):
    assert compare(timed(10), timed(12), "--tolerance", 0.1).exit_code == 1


def test_a_quicker_peer_is_no_regression(compare):
    new = {"cell 0": Figure(1, "higher", actop=10, peer=10, unit="us")}
    assert compare(timed(10), new).exit_code == 0


@pytest.mark.parametrize(("better", "code"), [("higher", 1), ("lower", 0)])
def test_without_times_the_values_decide(compare, better, code):
    assert compare({"a": Figure(2, better)}, {"a": Figure(1, better)}).exit_code == code


def test_a_summary_counts_only_without_cells(compare):
    old, new = ({"all: lowest": Figure(value, "higher", derived=True)} for value in (2, 1))
    assert compare(old | timed(10), new | timed(10)).exit_code == 0
    assert compare(old, new | timed(10)).exit_code == 1


@pytest.mark.parametrize(("size", "code"), [(2**19, 0), (2**21, 1)])
def test_memory_counts_from_a_megabyte(compare, size, code):
    old, new = ({"a": Figure(n / 2**20, "lower", actop=n, unit="bytes")} for n in (0, size))
    assert compare(old, new).exit_code == code


def test_a_figure_on_one_side_is_shown(compare):
    done = compare(timed(10, 20), timed(10))
    assert done.exit_code == 0
    assert ["cell", "1", "20.00", "us", "missing"] in map(str.split, done.output.splitlines())
    assert "1 of 2 figures on one side only" in done.output


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (Entry(error="ImportError: no", figures=timed(10)), "failed on the old side: ImportError"),
        (Results(MACHINE), "the old side does not have it"),
        ({"other": Figure(1, "higher")}, "no figure in common"),
    ],
)
def test_what_cannot_be_compared_does_not_pass(compare, old, reason):
    done = compare(old, timed(10))
    assert done.exit_code == 3
    assert reason in done.output


def test_benchmarks_are_chosen_by_name(compare):
    both = Results(MACHINE, {key: Entry(figures=timed(10)) for key in ("sweep:cpu", "rows:cpu")})
    codes = [compare(both, timed(10), *names).exit_code for names in (["sweep"], [], ["conv"])]
    assert codes == [0, 3, 3]


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (Entry(quick=True, figures=timed(10)), "quick run"),
        (Entry(machine={"threads": "16"}, figures=timed(10)), "threads 2 against 16"),
    ],
)
def test_unlike_runs_need_force(compare, new, reason):
    for options, code in (([], 2), (["--force"], 0)):
        done = compare(timed(10), new, *options)
        assert done.exit_code == code
        assert reason in done.output


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format_version": 2, "machine": {}, "benchmarks": {}}']
)
def test_another_kind_of_file_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    assert invoke(commands.compare, path, path).exit_code == 2
    assert invoke(commands.run, "sweep", "--json", path).exit_code == 2
    assert path.read_text() == text


@pytest.fixture
def answers(monkeypatch):
    """Stands in for the processes: for each source, a list of what its next benchmarks give.

    Each is figures, or (figures, the exception that follows them).
    """
    answers = {"turns": []}

    class Scripted:
        machine, has_gpu = MACHINE | {"torch": "9"}, False

        def __init__(self, source):
            self.source = source

        def __enter__(self):
            return self

        def stop(self, *_):
            pass

        start = __exit__ = stop

        def measure(self, key, *, quick, peers=True, report=lambda *_: None):
            answers["turns"].append(f"{self.source} {key}")
            answer = answers[self.source].pop(0)
            figures, error = answer if isinstance(answer, tuple) else (answer, None)
            entry = Entry("abc", "2000-01-01", quick, None, "interrupted", self.machine)
            for name, entry.figures[name] in figures.items():
                report(entry, name)
            if isinstance(error, KeyboardInterrupt):
                raise error
            entry.error = error and str(error)
            return entry

    monkeypatch.setattr(commands, "Checkout", Scripted)
    return answers


@pytest.mark.parametrize(
    ("figure", "options", "code"),
    [
        (Figure(2, "higher", 2), [], 0),
        (Figure(1, "higher", 2), [], 1),
        (Figure(3, "lower", 2), [], 1),
        (Figure(3, "lower", 2), ["--quick"], 0),
    ],
)
def test_targets(answers, figure, options, code):
    answers[checkouts.ROOT] = [{"a": figure}]
    done = invoke(commands.run, "sweep", *options)
    assert (done.exit_code, "MISSED sweep:cpu: a" in done.output) == (code, bool(code))


def test_a_failure_stops_no_other_benchmark(answers, tmp_path):
    answers[checkouts.ROOT] = [(timed(1), ValueError("wrong")), timed(2)]
    done = invoke(commands.run, "sweep", "rows", "--quick", "--json", tmp_path / "a.json")
    assert done.exit_code == 3
    assert "FAILED sweep:cpu: wrong" in done.output
    kept = Results.read(tmp_path / "a.json").entries.values()
    assert [(each.error, each.figures) for each in kept] == [("wrong", timed(1)), (None, timed(2))]


def test_an_interrupted_run_keeps_its_figures(answers, tmp_path):
    answers[checkouts.ROOT] = [timed(1), (timed(2), KeyboardInterrupt())]
    assert invoke(commands.run, "sweep", "rows", "--json", tmp_path / "a.json").exit_code == 130
    kept = Results.read(tmp_path / "a.json").entries
    assert (kept["sweep:cpu"].error, kept["rows:cpu"].error) == (None, "interrupted")
    assert kept["rows:cpu"].figures == timed(2)


@pytest.fixture
def published(tmp_path):
    return shutil.copytree(ROOT / "perf/results", tmp_path / "results")


def test_a_rerun_changes_only_its_own_entry_and_figures(answers, published):
    path, page = published / "zen4.json", pages.render("performance.md.jinja", published)
    before = json.loads(path.read_bytes())
    answers[checkouts.ROOT] = [{"LSTM cell": Figure(77.777, "higher")}]
    assert invoke(commands.run, "lstm", "--json", path).exit_code == 0
    after = json.loads(path.read_bytes())
    entry, _ = (each["benchmarks"].pop("lstm:cpu") for each in (after, before))
    assert (entry["commit"], entry["date"], entry["machine"]["torch"]) == ("abc", "2000-01-01", "9")
    assert after == before
    new_page = pages.render("performance.md.jinja", published)
    (changed,) = set(new_page.splitlines()) - set(page.splitlines())
    assert changed.startswith("| `lstm` |")
    assert "| 77.78 |" in changed


@pytest.mark.parametrize(("file", "options"), [("zen4.json", ["--quick"]), ("sapphire.json", [])])
def test_published_figures_are_not_replaced_by_unlike_ones(answers, published, file, options):
    assert invoke(commands.run, "sweep", "--json", published / file, *options).exit_code == 2
    assert (published / file).read_bytes() == (ROOT / "perf/results" / file).read_bytes()


def test_the_manual_takes_no_unfinished_run(answers, published):
    answers[checkouts.ROOT] = [({"LSTM cell": Figure(1, "higher")}, ValueError("wrong"))]
    invoke(commands.run, "lstm", "--json", published / "zen4.json")
    with pytest.raises(ValueError, match=r"lstm:cpu in zen4\.json"):
        pages.render("performance.md.jinja", published)


def test_sides_take_turns_and_keep_their_best(answers, tmp_path):
    answers["a"], answers["b"] = [timed(10, 30), timed(20, 20)], [timed(50, 21), timed(11, 50)]
    done = invoke(commands.compare, "a", "b", "sweep", "--rounds", 2, "--json", tmp_path)
    assert done.exit_code == 0
    assert [turn[0] for turn in answers["turns"]] == list("abba")
    old, new = (Results.read(tmp_path / f"{side}.json").entries for side in ("old", "new"))
    assert (old["sweep:cpu"].figures, new["sweep:cpu"].figures) == (timed(10, 20), timed(11, 21))


@pytest.mark.parametrize(("later", "code"), [([20, 10], 0), ([20, 20, 20], 1)])
def test_only_a_suspect_is_measured_again(answers, later, code):
    answers["a"], answers["b"] = [timed(10)] * 9, list(map(timed, [10, 20, *later]))
    assert invoke(commands.compare, "a", "b", "rows", "sweep").exit_code == code
    assert answers["turns"].count("b rows:cpu") == 1
    assert answers["turns"].count("b sweep:cpu") == 1 + len(later)


def test_an_interrupted_comparison_shows_what_it_has(answers):
    answers["a"], answers["b"] = [timed(10), ({}, KeyboardInterrupt())], [timed(12)]
    done = invoke(commands.compare, "a", "b", "rows", "sweep")
    assert done.exit_code == 130
    assert "12.00 us" in done.output


def test_a_directory_whose_actop_fails_or_dies(tmp_path):
    """The real processes. They must take that directory's actop, and not the installed one."""
    shutil.copytree(ROOT / "actop", tmp_path / "actop")
    with (tmp_path / "actop/__init__.py").open("a") as file:
        file.write("import os\ndel prelu\ntanh = lambda *_: os._exit(7)\n")
    with checkouts.Checkout(tmp_path) as checkout:
        assert checkout.commit is None
        died = checkout.measure("memory:cpu", quick=True)
        assert died.error == "its process ended with status 7"
        assert "no attribute 'prelu'" in checkout.measure("ordinary:cpu", quick=True).error


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_commit_gives_its_own_package(tmp_path, monkeypatch, capfd):
    def git(*arguments):
        identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    (tmp_path / "actop").mkdir()
    (tmp_path / "actop/__init__.py").write_text("raise ValueError('as committed')")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        git(*command)
    (tmp_path / "actop/__init__.py").write_text("")
    shutil.copytree(ROOT / "perf", tmp_path / "perf")
    (tmp_path / "torch.py").touch()  # which imports at once
    monkeypatch.setattr(checkouts, "ROOT", tmp_path)
    commit = git("rev-parse", "--short", "HEAD").strip()
    with checkouts.Checkout("HEAD") as old, checkouts.Checkout(tmp_path) as new:
        assert (old.commit, new.commit) == (commit, f"{commit}-dirty")
        with pytest.raises(checkouts.CannotRun, match="could not be imported"):
            old.start()
    assert "as committed" in capfd.readouterr().err
    assert invoke(commands.compare, "HEAD", "no-such-commit").exit_code == 2
