import dataclasses
import inspect
import pydoc
import re
from importlib import metadata

import numpy as np
import pytest

import jaxrisk
from docs.pictures import DOCS, PAGES, blocks, run
from jaxrisk import learners, losses, plans, plot, statistics

README, NUMBER = PAGES[0], r"-?\d+\.\d+"
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxrisk, learners, losses, plans, plot, statistics)
    for name in module.__all__
    if callable(getattr(module, name))
}
CLASSES = {name: thing for name, thing in PUBLIC.items() if inspect.isclass(thing)}


def as_case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.nnx] if "import nnx" in page.read_text() else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if blocks(page, "python")])
@pytest.mark.slow
def test_the_code_of_a_page_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(page)
    if shown := "".join(blocks(page, "text")):
        found = [np.array(re.findall(NUMBER, text), float) for text in (capsys.readouterr().out, shown)]
        np.testing.assert_allclose(*found, atol=0.004)
    assert set(re.findall(r"images/(\S+)\)", page.read_text())) <= {path.name for path in tmp_path.iterdir()}


def test_the_demo_is_the_readmes_job():
    assert (DOCS.parent / "examples" / "demo.py").read_text().endswith(*blocks(README, "python"))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == ["index.md"]


def test_the_version_is_the_installed_one_and_heads_the_changelog():
    newest = re.search(r"^## (.*)", (DOCS / "changelog.md").read_text(), re.MULTILINE)[1]
    assert jaxrisk.__version__ == metadata.version("jaxrisk") == newest


def described(thing):
    return set(re.findall(r"^    \**(\w+): ", inspect.getdoc(thing), re.MULTILINE))


def test_every_call_documents_its_arguments_and_its_result():
    calls = {name: thing for name, thing in PUBLIC.items() if name not in CLASSES} | {
        f"{name}.{method}": getattr(kind, method)
        for name, kind in CLASSES.items()
        for method in vars(kind)
        if not method.startswith("_") and inspect.isfunction(getattr(kind, method))
    }
    for name, call in calls.items():
        arguments = set(inspect.signature(call).parameters) - {"self"}
        assert described(call) == arguments and (not arguments or "Returns:" in call.__doc__), name


def test_every_class_documents_its_fields():
    for name, kind in CLASSES.items():
        is_made = "Args:" in kind.__doc__
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        fields = inspect.signature(kind).parameters if is_made else getattr(kind, "_fields", fields)
        if kind is not plans.Explicit:  # Its two constructors have their own.
            assert described(kind) == {field for field in fields if not field.startswith("_")}, name


def test_help_on_a_measure_is_about_that_measure():
    assert "ROC curve" in pydoc.render_doc(losses.auc) and "Brier score" in pydoc.render_doc(losses.brier)
