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
napoleon_use_ivar, napoleon_attr_annotations = True, False
toc_object_entries_show_parents = "hide"

HEIRS = ("Calibration", "NetBenefit", "Validation", "ExternalValidation")  # Of methods that users call.
COLON = "<colon> "
MODULES = (learners, plans, losses, statistics, plot)
OWN = {name: getattr(jaxrisk, name) for name in jaxrisk.__all__}
FUNCTIONS, TYPES = ([name for name in OWN if kind(OWN[name])] for kind in (inspect.isfunction, inspect.isclass))


def write_reference(page, title, module, names):
    lines = [title, "=" * len(title), "", f".. currentmodule:: {module.__name__}", "", ".. autosummary::"]
    lines += ["   :nosignatures:", "", *(f"   {name}" for name in names)]
    for name in names:
        # A loss is an object that is called like a function.
        if inspect.isclass(getattr(module, name)):
            lines += ["", f".. autoclass:: {name}", "   :members:"] + ["   :inherited-members: Report"] * (
                name in HEIRS
            )
        else:
            lines += ["", f".. autofunction:: {name}"]
    (folder := Path(__file__).parent / "reference").mkdir(exist_ok=True)
    (folder / f"{page}.rst").write_text("\n".join(lines) + "\n")


write_reference("functions", "Functions", jaxrisk, FUNCTIONS)
write_reference("types", "Results and other types", jaxrisk, TYPES)
for module in MODULES:
    write_reference(module.__name__.split(".")[1], module.__name__, module, module.__all__)


def hide_colons(app, what, name, thing, options, lines):
    """Napoleon takes what stands before a colon in a summary or a result for a type."""
    lines[:] = [line if re.match(r"    \**\w+: ", line) else line.replace(": ", COLON) for line in lines]


def link_types(app, what, name, thing, options, lines):
    names = "|".join(TYPES)
    lines[:] = [re.sub(rf"`({names})`", r":class:`~jaxrisk.\1`", line.replace(COLON, ": ")) for line in lines]


def hide_private_arguments(app, what, name, thing, options, signature, annotation):
    """Only the calls make a result, so it shows none."""
    if what == "class" and signature:
        return re.sub(r", \*, _.*", ")", signature) if "Args:" in thing.__doc__ else "", None


def setup(app):
    app.connect("autodoc-process-docstring", hide_colons, priority=0)
    app.connect("autodoc-process-docstring", link_types)
    app.connect("autodoc-process-signature", hide_private_arguments)
