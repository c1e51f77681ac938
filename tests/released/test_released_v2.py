"""What release 0.2.0 offered still holds. `v2` was recorded from 3e74352, with jax 0.10.2."""

import json
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrisk import Run
from tests.released import program_v2 as program
from tests.released.checks import assert_readings, assert_still_taken

pytestmark = pytest.mark.filterwarnings(
    "ignore:Trying to unpickle estimator",  # With a later scikit-learn.
    "ignore:The values differ by little more",  # These two are the price of a cheap program, with few replicates.
    "ignore:A limit rests on the most extreme",
)

RELEASE = Path(__file__).parent / "v2"
READINGS, SIGNATURES, SPLITS, VERSIONS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("readings", "signatures", "splits", "versions")
)
# Wrong results that have been corrected: for each outcome, the beginnings of the paths that the program now reads
# otherwise, with the reason.
CORRECTED = {
    # These sorted the levels of an ordered categorical anew.
    "ordered": (".labels", ".value", "predict"),
    "conformal_sets": ("[labels]",),
    **dict.fromkeys(("steps", "tabular"), (".value[2].names", ".value[3].coef")),
    "select_table": (".model.value[2].names", ".model.value[3].coef"),
    "select_hosts": (".learner",),  # It was the bare estimator, whose `predict` takes no model.
    "confidence_set": (
        ".p_values",
        ".to_dict[p_value]",
    ),  # The room for the overlap of training sets was the same for all learners.
}
# Likewise for what a stored pickle works out when it is read.
CORRECTED_IN_PICKLES = {}
# The default was BCa under every plan. It is now BCa only where rows or groups are independent.
SIGNATURES["jaxrisk.BootstrapStatistic.interval"][2][2] = "None"
SIGNATURES["jaxrisk.BootstrapStatistic.to_dict"][2][2] = "None"
SIGNATURES["jaxrisk.plot.distribution"][2][2] = "None"
for _readings in READINGS.values():  # The one-standard-error rule flagged such a list, and now reads it rightly.
    _readings.pop(".replicates.info[misordered]", None)


def test_every_name_takes_the_arguments_that_it_took():
    now = program.signatures()
    for name, recorded in SIGNATURES.items():
        assert_still_taken(now[name], recorded, name)
        assert all(default is not None for _, _, default in now[name][len(recorded) :]), name


def test_a_key_gives_the_splits_that_it_gave():
    assert program.splits() == SPLITS


@pytest.mark.slow
@pytest.mark.parametrize("name", [*program.LEARNERS, *program.RESULTS])
def test_the_program_gives_the_numbers_that_it_gave(name):
    # The flag of a warning that has gone: probabilities are now read as such.
    recorded = {path: value for path, value in READINGS[name].items() if not path.endswith("[probabilities]")}
    assert_readings(program.read(name, program.outcome(name)), recorded, CORRECTED.get(name, ()))


@pytest.mark.slow
@pytest.mark.parametrize("name", READINGS)
def test_a_stored_pickle_opens_whole(name):
    value = pickle.loads(pickle.loads((RELEASE / "outcomes.pickle").read_bytes())[name])
    # A rebuilt tree holds a winning estimator as a learner, and no longer as the user's own object.
    rebuilt = value if name == "select_hosts" else jax.tree.map(lambda leaf: leaf, value)
    for copy in (rebuilt, pickle.loads(pickle.dumps(value))):
        assert_readings(program.read(name, copy), READINGS[name], CORRECTED_IN_PICKLES.get(name, ()))
    if "host" not in name:  # A later scikit-learn may be unable to print the estimators of an earlier one.
        assert "object at" not in repr(value)


def test_stored_learners_losses_and_plans_equal_those_made_today():
    stored = pickle.loads((RELEASE / "parts.pickle").read_bytes())
    for name, today in program.parts().items():
        assert jax.tree.structure(stored[name]) == jax.tree.structure(today), name
        jax.tree.map(np.testing.assert_array_equal, stored[name], today)


@pytest.mark.slow
@pytest.mark.parametrize("name", program.CHECKPOINTS)
def test_a_stored_checkpoint_resumes(name, tmp_path, monkeypatch):
    if name.startswith("host") and program.versions() != VERSIONS:
        pytest.skip("0.2.0 knew such a job by pickles and reprs, which change with the libraries.")
    call, worked = program.CHECKPOINTS[name], []
    expected = program.readings(call(program.SAMPLES, Run(jobs=1)))
    monkeypatch.setattr("jaxrisk.engine._replicate.progress_bar", lambda *_: nullcontext(worked.append))
    resumed = call(program.SAMPLES, Run(checkpoint=shutil.copy(RELEASE / f"{name}.ckpt", tmp_path), jobs=1))
    again = program.SAVED if name == "validate" else 0  # For the coefficients, which it did not keep.
    assert sum(worked) == (0 if name == "assess" else program.SAMPLES.replicates - program.SAVED + again)
    assert_readings(program.readings(resumed), expected)
