import runpy
from pathlib import Path

import numpy as np

from tests.helpers import load
from tests.unoptimized import unoptimized  # noqa: F401


def run(name, **sizes):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"](**sizes)


def test_flax_model():
    assert run("flax_model", rows=500, folds=3, epochs=8).risk < 0.15  # Guessing gives 0.9.


def test_equinox_model():
    result = run("equinox_model", replicates=5, epochs=40)
    assert result.apparent < result.risk < 0.1


def test_existing_training_code():
    result = run("existing_training_code", replicates=10)
    assert result.apparent < result.risk < 0.7 * np.var(load("diabetes")[1])
