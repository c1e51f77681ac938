import re
import runpy
from pathlib import Path

import pytest

import jaxrisk
from jaxrisk import learners, losses, plans, plot, statistics

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in PAGES}
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    names = [name for module in (jaxrisk, learners, losses, plans, plot, statistics) for name in module.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_demo_finds_an_error_rate_near_two_per_cent(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"](200)
    found = dict(re.findall(r"^  (risk|e632_plus) +(\S+)", capsys.readouterr().out, re.MULTILINE))
    assert len(found) == 2 and all(0.015 < float(value) < 0.03 for value in found.values())
