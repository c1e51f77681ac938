"""Draw the manual's pictures by running the code of the pages that show them. It prints what those print."""

import contextlib
import re
from pathlib import Path

import matplotlib

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


if __name__ == "__main__":
    matplotlib.use("agg")
    matplotlib.rcParams["savefig.dpi"] = 80
    with contextlib.chdir(DOCS / "images"):
        for page in PAGES:
            if "images/" in page.read_text():
                run(page)
