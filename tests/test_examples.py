import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import load

pytestmark = pytest.mark.slow


def run(name, **sizes):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"](**sizes)


def test_flax_model():
    assert run("flax_model", rows=500, folds=3, epochs=8).risk < 0.15  # Guessing gives 0.9.


def test_a_training_loop_stops_early_and_beats_its_first_epoch():
    stopping, gain = run("training_loop")
    assert 5 < stopping.best_epoch == stopping.epochs - 5 < 100
    assert gain.risk < 0.05 and gain.interval().high < 0


@pytest.mark.nnx
def test_nnx_cnn():
    assert run("nnx_cnn", rows=500, folds=2, epochs=15).risk < 0.1


@pytest.mark.nnx
def test_sequence_model():
    assert 1 < run("sequence_model", count=600, folds=2, epochs=6).risk < 2.75  # The letters' shares alone give 2.85.


def test_equinox_model():
    result = run("equinox_model", replicates=5, epochs=40)
    assert result.apparent < result.risk < 0.1


def test_existing_training_code():
    result = run("existing_training_code", replicates=10)
    assert result.apparent < result.risk < 0.7 * np.var(load("diabetes")[1])


def test_the_descent_flatters_learned_penalties():
    risks = run("feature_penalties", rows=120, steps=15, folds=3)
    assert risks["optimistic"] < risks["gradient"] < 1.3 * risks["grid"]


def test_attribution_and_gradients_find_mislabelled_rows():
    found = run("mislabelled_rows", rows=200, flips=10, repeats=1)
    assert min(found["value"], found["gradient"]) >= 5


def test_a_risk_trains_an_encoder():
    errors = run("training_step", steps=40, features=8, batch=100)
    assert errors["trained"] < errors["random"] - 0.1


def test_weight_decay_is_tuned_through_early_stopping():
    risks = run("weight_decay", rows=90, hidden=8, epochs=20, steps=6)
    assert risks["tuned"] < risks["start"]


def test_vae():
    result, independent = run("vae", epochs=40)
    assert 15 < result.risk < 0.92 * independent


def test_deep_kernel():
    risks = run("deep_kernel")
    assert risks["deep"] < risks["rbf"] / 4
