"""The manual's code runs, its links lead somewhere, and its tables are current."""

import re
import runpy

import numpy as np
import pytest

import actop
from perf.runner import pages
from tests.support import ROOT

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
TUTORIAL = ROOT / "docs/tutorial.md"


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page != TUTORIAL], ids=lambda p: p.name
)
def test_code_runs(page):
    exec(compile("\n".join(code_of(page)), page.name, "exec"), {"__name__": "manual"})


def test_the_tutorial_prints_what_it_shows_and_its_network_learns(capsys):
    names = {"__name__": "tutorial"}
    blocks = re.findall(
        r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", TUTORIAL.read_text("utf-8"), re.S
    )
    for code, shown in blocks:
        exec(compile(code, TUTORIAL.name, "exec"), names)
        assert capsys.readouterr().out == shown
    points, labels = names["spirals"](1000)
    hidden = points @ names["w1"].T + names["b1"]
    logits = (hidden + np.sin(hidden) ** 2) @ names["w2"].T + names["b2"]
    assert (logits.argmax(axis=1) == labels).mean() > 0.98


def test_the_index_lists_every_example():
    listed = re.findall(r"^\| \[?`(\w+\.py)`", (ROOT / "docs/examples.md").read_text("utf-8"), re.M)
    assert {path.name for path in (ROOT / "examples").glob("*.py")} <= set(listed)


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert not [
        page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme
    ]


def test_the_changelog_has_this_version():
    assert f"\n## {actop.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_generated_tables_are_current():
    for name, table in runpy.run_path(str(ROOT / "docs/figures.py"))["TABLES"].items():
        assert table() in (ROOT / "docs" / name).read_text("utf-8")


def test_the_performance_page_is_what_its_template_and_results_give():
    """If it fails, edit docs/performance.md.jinja and not the page, and run docs/figures.py."""
    assert (ROOT / "docs/performance.md").read_text("utf-8") == pages.render("performance.md.jinja")
