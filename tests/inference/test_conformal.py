import pickle

import jax
import numpy as np
import pytest
from mapie.classification import CrossConformalClassifier
from mapie.regression import CrossConformalRegressor, SplitConformalRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, LeaveOneOut

import jaxrisk
from jaxrisk import conformal, learners, plans
from tests.helpers import KEY, classification, regression, sklearn_fits

X, Y = regression(60)
NEW = regression(25, seed=1)[0]


@pytest.mark.parametrize(
    ("plan", "cv"), [(plans.KFold(5, shuffle=False), KFold(5)), (plans.LeaveOneOut(), LeaveOneOut())]
)
def test_cv_plus_and_jackknife_plus_are_mapies(plan, cv):
    expected = CrossConformalRegressor(Ridge(), 0.8, cv=cv).fit_conformalize(X, Y).predict_interval(NEW)[1]
    result = pickle.loads(pickle.dumps(conformal(KEY, learners.ridge(), X, Y, plan=plan)))
    assert_allclose(result.interval(NEW, 0.8), expected[..., 0].T, atol=1e-4)


def test_split_conformal_is_mapies():
    plan = plans.HoldOut(0.5)
    test = np.asarray(plan.splits(KEY, 60).test[0]) > 0
    theirs = SplitConformalRegressor(Ridge().fit(X[~test], Y[~test]), 0.9).conformalize(X[test], Y[test])
    result = conformal(KEY, learners.ridge(), X, Y, plan=plan)
    assert_allclose(result.interval(NEW), theirs.predict_interval(NEW)[1][..., 0].T, atol=1e-4)
    with pytest.warns(jaxrisk.RiskWarning, match="Too few rows"):
        assert np.isinf(result.interval(NEW, 0.99)).all()


def test_after_the_bootstrap_each_row_has_the_mean_of_the_models_that_lack_it():
    plan = plans.Bootstrap(70)
    fits, out = list(sklearn_fits(Ridge(), X, Y, plan.splits(KEY, 60))), np.asarray(plan.splits(KEY, 60).test)
    errors = abs(Y - np.average([fit.predict(X) for fit in fits], weights=out, axis=0))
    centres = np.array([fit.predict(NEW) for fit in fits]).T @ (out / out.sum(axis=0))
    expected = np.sort(centres - errors)[:, 5], np.sort(centres + errors)[:, 54]  # The 55th of 60, as 0.9 × 61 is 54.9.
    assert_allclose(conformal(KEY, learners.ridge(), X, Y, plan=plan).interval(NEW), expected, atol=1e-4)


@pytest.mark.slow
def test_sets_are_mapies():
    x, y = classification(60, classes=3)
    theirs = CrossConformalClassifier(LogisticRegression(tol=1e-8), 0.8, cv=KFold(5)).fit_conformalize(x, y)
    result = conformal(
        KEY, learners.logistic(classes=3), x, np.array(list("abc"))[y], plan=plans.KFold(5, shuffle=False)
    )
    assert_array_equal(result.sets(NEW, 0.8), theirs.predict_set(NEW, agg_scores="crossval")[1][..., 0])
    assert result.labels == ("a", "b", "c")
    with pytest.raises(ValueError, match=r"Use \.sets"):
        result.interval(NEW)


def test_a_group_counts_once_however_many_rows_it_has():
    rows = np.repeat(np.arange(60), 1 + np.arange(60) % 4)
    nothing = jaxrisk.Learner(lambda *_: (), lambda model, x: 0 * x[:, 0])
    result = conformal(KEY, nothing, X[rows], Y[rows], plan=plans.KFold(5, groups=rows))
    assert_allclose(result.interval(NEW).high, np.sort(abs(Y))[54], 1e-6)


def test_the_coverage_of_a_hold_out_is_exact():
    def covers(key, y):
        low, high = conformal(key, learners.constant(), X[:39], y[:39], plan=plans.HoldOut(19 / 39)).interval(
            X[39:], 0.8
        )
        return np.mean((low <= y[39:]) & (y[39:] <= high))

    skewed = np.random.default_rng(0).lognormal(size=(2000, 60))
    assert_allclose(
        jax.lax.map(lambda data: covers(*data), (jax.random.split(KEY, 2000), skewed)).mean(), 0.8, atol=0.01
    )


@pytest.mark.parametrize("scale", [10.0, 1e4])
def test_tiny_probabilities_keep_their_order(scale):
    """At the second scale they are all 0 in float32, and in float64 too."""
    sure = jaxrisk.Learner(lambda *_: (), lambda model, x: scale * x)
    y = np.arange(60) % 3
    plan = plans.HoldOut(0.5)
    test = np.asarray(plan.splits(KEY, 60).test[0]) > 0
    limit = np.sort(log_softmax(scale * X, axis=1)[np.arange(60), y][test])[30 - 25]  # 0.8 × 31 is 24.8.
    expected = log_softmax(scale * NEW, axis=1) >= limit
    assert_array_equal(conformal(KEY, sure, X, y, plan=plan).sets(NEW, 0.8), expected)
    assert limit < -15 and not expected.all()
