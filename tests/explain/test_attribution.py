import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

from jaxrisk import RiskWarning, Run, attribution, learners, losses, plans
from tests.helpers import KEY, classification, regression, sklearn_fits

X, Y = regression(12, 2)


def gaps(values, out):
    """By row: the mean of `values` over the fits without it, less that over the fits with it, and its error."""
    sides = [np.ma.masked_array(values, mask) for mask in (~out, out)]
    error = sum(side.var(axis=0, ddof=1) / side.count(axis=0) for side in sides) ** 0.5
    return np.array([sides[0].mean(axis=0) - sides[1].mean(axis=0), error])


@pytest.mark.slow
def test_on_given_rows_against_a_loop():
    (x, y), (at, truth) = classification(30), classification(5, seed=1)
    plan, names = plans.MonteCarlo(250, 0.3), np.array(["a", "b"])
    options = {"loss": losses.brier, "plan": plan, "at": (at, names[truth]), "run": Run(batch_size=64)}
    result, splits = attribution(KEY, learners.logistic(), x, names[y], **options), plan.splits(KEY, 30)
    fits, out = list(sklearn_fits(LogisticRegression(tol=1e-8), x, y, splits)), np.asarray(splits.train) == 0
    own, there = (np.array([(fit.predict_proba(a)[:, 1] - b) ** 2 for fit in fits]) for a, b in ((x, y), (at, truth)))
    assert_allclose([result.memorization, result.memorization_error], gaps(own, out), atol=1e-4)
    assert_allclose(
        [result.value, result.value_error], gaps(there.mean(axis=1, keepdims=True) + 0 * own, out), atol=1e-4
    )
    assert_allclose(result.influence.T, [gaps(column[:, None] + 0 * own, out)[0] for column in there.T], atol=1e-4)
    assert pd.DataFrame(result.to_dict()).shape == (30, 5)
    assert int(repr(result).splitlines()[2].split()[0]) == result.value.argmin()


@pytest.mark.parametrize("copies", [1, 2])
def test_the_value_is_that_over_all_splits_and_its_error_is_honest(copies):
    out = np.array([np.isin(np.arange(12), test) for test in itertools.combinations(range(12), 3)])
    errors = np.array([(Ridge(1 / copies).fit(X[~test], Y[~test]).predict(X) - Y) ** 2 for test in out]) * out
    others = (errors.sum(axis=1, keepdims=True) - errors) / (3 - out)
    rows = np.repeat(np.arange(12), copies)
    plan = plans.MonteCarlo(50_000, 3, groups=rows if copies > 1 else None)
    result = attribution(KEY, learners.ridge(), X[rows], Y[rows], loss=losses.squared, plan=plan)
    assert 0.3 < np.std((result.value - gaps(others, out)[0][rows]) / result.value_error) < 2
    assert_allclose(result.value, gaps(others, out)[0][rows], atol=4 * result.value_error.max())
    uncentred = gaps(others, out)[1].mean() * (len(out) / 50_000) ** 0.5
    assert result.value_error.mean() < 0.8 * uncentred


def test_what_has_no_value_is_named():
    with pytest.warns(RiskWarning, match="12 rows were in every training set or in none"):
        attribution(KEY, learners.constant(), X, Y, loss=losses.squared, plan=plans.HoldOut())
    with pytest.warns(RiskWarning, match="mostly noise"):  # Every other row is like this one, so none has any value.
        ring = np.linspace(0, 2 * np.pi, 30, endpoint=False)
        y = np.stack([np.sin(ring), np.cos(ring)], 1)
        attribution(KEY, learners.constant(), ring, y, loss=losses.squared, plan=plans.MonteCarlo(500, 0.3))
    with pytest.raises(ValueError, match="not a score"):
        attribution(KEY, learners.constant(), X, Y, loss=losses.r2)
    with pytest.raises(ValueError, match=r"tuple \(x, y\)"):
        attribution(KEY, learners.constant(), X, Y, loss=losses.squared, at=X)
