import ast
from pathlib import Path

import jaxrisk

LAYERS = [
    {"_backends"},
    {"_pytree", "_version"},
    {"_diagnostics"},
    {"_host_call"},
    {"_report", "data", "_numerics"},
    {"plans", "losses", "statistics"},
    {"learners", "engine"},
    {"resampling"},
    {"estimators", "inference"},
    {"selection"},
    {"explain"},
    {"plot", "_legacy"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_run_one_way():
    package, wrong = Path(jaxrisk.__file__).parent, []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrisk"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                wrong += [(path.name, part) for part in parts if part != own and LEVEL[part] >= LEVEL[own]]
    assert wrong == []


def test_no_family_of_learners_imports_from_another():
    folder = Path(jaxrisk.learners.__file__).parent
    families = {path.name for path in folder.iterdir() if (path / "__init__.py").exists()}
    imported = {
        (path.parent.name, node.module.split(".")[2])
        for path in folder.glob("*/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrisk.learners.")
    }
    assert {pair for pair in imported if pair[1] in families} == {
        (name, name) for name in ("adapters", "linear", "kernel", "neural", "steps", "trees")
    }
