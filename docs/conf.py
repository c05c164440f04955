"""Settings for the site, which `tox -e docs` builds.

Its source is the whole repository, so that the pages' relative links are the same as on GitHub.
"""

import inspect
import shutil
from pathlib import Path

from docutils.parsers.rst import directives
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import actop
import actop.nn

project, release = "actop", actop.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "examples/*.py"]
exclude_patterns = [".*", "build"]
source_suffix = {".md": "markdown", ".py": "markdown"}
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only: a docstring's quotes are Python's
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_title = f"actop {release}"
html_show_copyright = html_copy_source = False

NAVIGATION = {
    "Start here": ["docs/tutorial", "docs/examples"],
    "Guides": [
        f"docs/{page}"
        for pages in (
            ("operators", "custom", "axis", "fitting", "layers", "attention", "quantized"),
            ("embedding", "pytorch", "tools", "numpy", "runtime"),
        )
        for page in pages
    ],
    "Reference": ["docs/api", "docs/accuracy", "docs/performance", "CHANGELOG"],
    "Contributing": ["CONTRIBUTING", "docs/architecture"],
}
PUBLIC = {name: getattr(actop, name) for name in actop.__all__}
PUBLIC |= {f"nn.{name}": getattr(actop.nn, name) for name in actop.nn.__all__}
# These have no underscore, but only torch and actop's other modules use them.
INTERNAL = {"by_channel", "extra_repr", "fitted", "operator", "renamed"}


def members(value):
    """The public methods and properties that actop gives a class or a layer."""
    if isinstance(value, actop.Operator) or inspect.isfunction(value):
        return []
    kind = value if inspect.isclass(value) else type(value)
    own = [name for base in kind.__mro__ if "actop" in base.__module__ for name in vars(base)]
    shown = {"__call__"} if value is actop.EmbeddingTables else {"__getitem__"}
    hidden = INTERNAL | ({"forward"} if kind.__module__.startswith("actop.nn") else set())
    return [n for n in dict.fromkeys(own) if n in shown or not (n[0] == "_" or n in hidden)]


class Public(SphinxDirective):
    """Documents the public names in its content, or with `:operators:`, all the built-ins."""

    has_content = True
    option_spec = {"operators": directives.flag}  # noqa: RUF012

    def run(self):
        names = actop.names() if "operators" in self.options else " ".join(self.content).split()
        lines = [line for name in names for line in self.entry(name, PUBLIC[name])]
        return self.parse_text_to_nodes("\n".join(["```{eval-rst}", *lines, "```"]))

    def entry(self, name, value):
        if inspect.isclass(value):
            yield f".. autoclass:: actop.{name}"
            yield from ("", *(f"   .. {self.member(value, each)}" for each in members(value)), "")
            return
        for each in (name, *(f"{name}.{member}" for member in members(value))):
            yield from (f".. autofunction:: actop.{each}", "")

    def member(self, kind, name):
        is_property = isinstance(getattr(kind, name), property)
        return f"{'autoproperty' if is_property else 'automethod'}:: {name}"


def signature(app, what, name, value, options, arguments, returned):
    """Leaves out the arguments that all operators share, and those of private constructors."""
    if isinstance(value, actop.Operator):
        return str(inspect.Signature([*inspect.signature(value).parameters.values()][:-2])), None
    return ("", None) if arguments and arguments.startswith("(_") else None


def docstring(app, what, name, value, options, lines):
    if not any(lines):
        logging.getLogger(__name__).warning(f"{name} has no docstring")
    if isinstance(value, actop.Operator):
        lines[:] = [line.replace("|", r"\|") for line in lines]
        if not name.endswith(f".{value.__name__}"):
            lines[:] = [f"Another name for :func:`actop.{value.__name__}`.", ""]


def toctree(entries, *options):
    return "\n".join(["\n```{toctree}", ":hidden:", *options, "", *entries, "```\n"])


def complete(app, page, source):
    """Adds what GitHub would show as noise: the navigation, and a page around each example."""
    if page == root_doc:
        source[0] += "".join(toctree(v, f":caption: {k}") for k, v in NAVIGATION.items())
    elif page == "docs/examples":
        source[0] += toctree(["/examples/*"], ":glob:")
    elif page.startswith("examples/"):
        source[0] = f"# {Path(page).name}.py\n\n````python\n{source[0]}````\n"


def check_api(app, environment):
    documented = environment.domains["py"].objects
    for name, value in PUBLIC.items():
        for each in (name, *(f"{name}.{member}" for member in members(value))):
            if f"actop.{each}" not in documented:
                logging.getLogger(__name__).warning(f"docs/api.md lacks actop.{each}")


def write_index(app, error):
    if not error and app.builder.name == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.add_directive("public", Public)
    app.connect("autodoc-process-signature", signature)
    app.connect("autodoc-process-docstring", docstring)
    app.connect("source-read", complete)
    app.connect("env-check-consistency", check_api)
    app.connect("build-finished", write_index)
