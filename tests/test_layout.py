import ast
from pathlib import Path

import jaxrisk

LAYERS = [
    {"_pytree", "_report", "_warnings"},
    {"_inputs", "_numerics"},
    {"plans", "losses", "statistics"},
    {"engine", "learners"},
    {"estimators"},
    {"selection"},
    {"plot"},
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
