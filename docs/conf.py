"""Sphinx's settings, and the pages of the reference, which follow each module's `__all__`."""

import inspect
import re
from pathlib import Path

import jaxrisk
from jaxrisk import learners, losses, plans, plot, statistics

project, release = "jaxrisk", jaxrisk.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"jaxrisk {release}"
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints, autodoc_preserve_defaults, autodoc_member_order = "none", True, "bysource"
napoleon_use_ivar, toc_object_entries_show_parents = True, "hide"

MODULES = (learners, plans, losses, statistics, plot)
OWN = {name: getattr(jaxrisk, name) for name in jaxrisk.__all__}
FUNCTIONS, TYPES = ([name for name in OWN if kind(OWN[name])] for kind in (inspect.isfunction, inspect.isclass))


def write_reference(page, title, module, names):
    lines = [title, "=" * len(title), "", f".. currentmodule:: {module.__name__}", "", ".. autosummary::"]
    lines += ["   :nosignatures:", "", *(f"   {name}" for name in names)]
    for name in names:
        # A loss is an object that is called like a function.
        if inspect.isclass(getattr(module, name)):
            lines += ["", f".. autoclass:: {name}", "   :members:"]
        else:
            lines += ["", f".. autofunction:: {name}"]
    (folder := Path(__file__).parent / "reference").mkdir(exist_ok=True)
    (folder / f"{page}.rst").write_text("\n".join(lines) + "\n")


write_reference("functions", "Functions", jaxrisk, FUNCTIONS)
write_reference("types", "Results and other types", jaxrisk, TYPES)
for module in MODULES:
    write_reference(module.__name__.split(".")[1], module.__name__, module, module.__all__)


def link_types(app, what, name, thing, options, lines):
    lines[:] = [re.sub(rf"`({'|'.join(TYPES)})`", r":class:`~jaxrisk.\1`", line) for line in lines]


def hide_constructor(app, what, name, thing, options, signature, annotation):
    """Only the calls make a result."""
    return ("", None) if what == "class" and signature and "Args:" not in thing.__doc__ else None


def setup(app):
    app.connect("autodoc-process-docstring", link_types)
    app.connect("autodoc-process-signature", hide_constructor)
