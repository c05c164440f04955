"""The manual's code runs, its links lead somewhere, and its tables are current."""

import re
import runpy

import pytest

from perf.runner import pages
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_code_runs(page):
    exec(compile("\n".join(code_of(page)), page.name, "exec"), {"__name__": "manual"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_generated_tables_are_current():
    for name, table in runpy.run_path(str(ROOT / "docs/figures.py"))["TABLES"].items():
        assert table() in (ROOT / "docs" / name).read_text()


def test_the_performance_page_is_what_its_template_and_results_give():
    """If it fails, edit docs/performance.md.jinja and not the page, and run docs/figures.py."""
    assert (ROOT / "docs/performance.md").read_text() == pages.render("performance.md.jinja")
