"""What a release offered still holds. `v1` was recorded from ee5875b, with jax 0.10.2."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.released import program
from tests.released.checks import assert_readings, assert_still_taken

RELEASE = Path(__file__).parent / "v1"
READINGS, SIGNATURES, SPLITS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("readings", "signatures", "splits")
)
# Wrong results that have been corrected. These limits were symmetric, and could leave the range of the loss.
CORRECTED = {
    "evaluate": ("[a].interval",),
    "holdout": (".interval",),
    **dict.fromkeys(
        ("nested_cv", "conservative_z", "corrected_t"), (".low", ".high", ".to_dict[value][1]", ".to_dict[value][2]")
    ),
}
SIGNATURES["jaxrisk.compare"][8][2] = "None"  # The default of 25 `repeats` left the answer to the key.
SIGNATURES["jaxrisk.plot.distribution"][2][2] = "None"  # BCa does not suit every plan.


def assert_reads_as_recorded(name, value, corrected=()):
    assert_readings(program.read(name, value), READINGS[name], corrected, loose=name == "svm")


def test_every_name_takes_the_arguments_that_it_took():
    now = program.signatures()
    for name, recorded in SIGNATURES.items():
        # A default Run prints all its settings, so a new one shows in the text.
        same = [[*p[:2], p[2] and p[2].replace(", checkpoint=None, jobs=None", "")] for p in now[name]]
        assert_still_taken(same, recorded, name)
        assert all(default is not None for _, _, default in same[len(recorded) :]), name


def test_a_key_gives_the_splits_that_it_gave():
    assert program.splits() == SPLITS


@pytest.mark.parametrize("name", READINGS)
def test_the_program_gives_the_numbers_that_it_gave(name):
    assert_reads_as_recorded(name, program.outcome(name), CORRECTED.get(name, ()))


@pytest.mark.parametrize("name", READINGS)
def test_a_stored_pickle_opens_whole(name):
    value = pickle.loads((RELEASE / "outcomes.pickle").read_bytes())[name]
    assert_reads_as_recorded(name, jax.tree.map(lambda leaf: leaf, value))
    assert_reads_as_recorded(name, pickle.loads(pickle.dumps(value)))
    assert "object at" not in repr(value)


def test_stored_learners_losses_and_plans_equal_those_made_today():
    stored = pickle.loads((RELEASE / "parts.pickle").read_bytes())
    for name, today in program.parts().items():
        assert jax.tree.structure(stored[name]) == jax.tree.structure(today), name
        jax.tree.map(np.testing.assert_array_equal, stored[name], today)
