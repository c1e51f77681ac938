"""Each method that refits gives one answer: for a JAX learner and a host estimator, directly and under `jit`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxrisk
from jaxrisk import Run, learners, losses, plans
from tests.helpers import KEY, messy_table, regression

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The values differ by little")]  # Few replicates.

IDS = {"groups": np.arange(120) // 2, "strata": np.arange(120) // 60}
FOLDS, SAMPLES, SQUARED = plans.KFold(3, **IDS), plans.Bootstrap(6, **IDS), {"loss": losses.squared}
# The method's arguments, and the numbers to take from its result and `x`.
METHODS = {
    "validate": (
        {"plan": SAMPLES, **SQUARED},
        lambda r, x: (r["squared"].low, r.calibration.corrected, r.stability.mape),
    ),
    "risk_interval": ({"method": "two_stage", "repeats": 3, **IDS, **SQUARED}, lambda r, x: (r.low, r.high)),
    "stability": ({"plan": SAMPLES, "seeds": 2, **SQUARED}, lambda r, x: (r.spread, r.data_variance)),
    "permutation_test": ({"plan": FOLDS, "permutations": 4, **SQUARED}, lambda r, x: r.null),
    "importance": ({"plan": FOLDS, **SQUARED}, lambda r, x: r.interval()),
    "importance by dropping": ({"plan": FOLDS, "method": "drop", **SQUARED}, lambda r, x: r.interval()),
    "attribution": ({"plan": plans.KFold(3, 2, **IDS), **SQUARED}, lambda r, x: (r.value, r.memorization)),
    "conformal": ({"plan": FOLDS}, lambda r, x: r.interval(x[:5])),
    "compare": ({"plan": plans.TimeSeries(3, groups=IDS["groups"]), **SQUARED}, lambda r, x: r.interval()),
    "confidence_set": ({**IDS, **SQUARED}, lambda r, x: (r.risks, r.p_values)),
}


def numbers(name, learner, x, y, run=Run()):
    (options, take), other = METHODS[name], learners.tabular(learners.constant())
    first = {"compare": (learner, other), "confidence_set": ({"a": learner, "b": other},)}.get(name, (learner,))
    result = getattr(jaxrisk, name.split()[0])(KEY, *first, x, y, weight=1.0 + np.arange(120) % 3, run=run, **options)
    return jax.tree.leaves(take(result, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_host_estimator_on_a_table_with_groups_strata_and_weights(name):
    frame, y = messy_table()
    frame = frame[["income", "city"]].assign(income=np.log(frame.income))
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]), remainder="passthrough")
    ours, theirs = learners.pipeline(learners.one_hot(), learners.ridge()), make_pipeline(encoder, Ridge())
    found, expected = numbers(name, ours, frame, y), numbers(name, theirs, frame, y, Run(jobs=1))
    assert_allclose(np.hstack(found), np.hstack(expected), 2e-3, 2e-3, equal_nan=False)


@pytest.mark.parametrize("name", METHODS)
def test_under_jit(name):
    x, y = map(np.float32, regression(120))
    traced = jax.jit(lambda alpha, x, y: numbers(name, learners.ridge(alpha), x, y))(1.0, x, y)
    assert_allclose(np.hstack(traced), np.hstack(numbers(name, learners.ridge(), x, y)), 1e-3, 1e-4, equal_nan=False)
