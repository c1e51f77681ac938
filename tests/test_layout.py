import ast
import inspect
from graphlib import TopologicalSorter
from pathlib import Path
from typing import get_args

import jaxrisk
import jaxrisk.plot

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
    {"selection", "streams"},
    {"explain"},
    {"plot", "_stored"},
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
        (name, name) for name in ("adapters", "linear", "kernel", "neural", "objectives", "steps", "trees")
    }


def imports():
    """For each module, the names of all that it imports, also inside functions."""
    package = Path(jaxrisk.__file__).parent
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        yield name, {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}


def test_there_is_no_circle_of_imports():
    found = dict(imports())
    modules = {
        own: {name if name in found else name.rpartition(".")[0] for name in names} for own, names in found.items()
    }
    order = list(TopologicalSorter(modules).static_order())
    assert order.index("jaxrisk.learners._protocol") < order.index("jaxrisk.learners._boundary")


def test_few_modules_read_traced_programs():
    readers = {
        own for own, names in imports() if any(name.startswith(("jax.extend", "jax.interpreters")) for name in names)
    }
    tricks = {"caching", "compiling", "derivatives", "integers", "jaxprs"}
    assert readers == {f"jaxrisk._numerics.{name}" for name in tricks} | {
        "jaxrisk.engine._fingerprint",
        "jaxrisk.engine._checkpoint",
    }
    assert not any(name.startswith("jax._src") for _, names in imports() for name in names)


def test_the_types_take_a_seed_and_name_each_choice():
    modules = jaxrisk, jaxrisk.learners, jaxrisk.plot
    calls = [call for module in modules for name in module.__all__ if inspect.isfunction(call := getattr(module, name))]
    hints = [(name, hint) for call in calls for name, hint in inspect.get_annotations(inspect.unwrap(call)).items()]
    assert all(int in get_args(hint) for name, hint in hints if name == "key")
    assert {name for name, hint in hints if str in (hint, *get_args(hint))} <= {
        "against",
        "return",
    }  # One names a user's setting.
