import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score, permutation_test_score

import jaxrisk
from jaxrisk import learners, losses, permutation_test, plans
from jaxrisk.learners import pipeline
from tests.helpers import KEY, classification, regression

X, Y = regression(30)
HALVES = plans.KFold(2, shuffle=False)
ECHO = jaxrisk.Learner(lambda *_: (), lambda model, x: jnp.asarray(x))


def test_every_permutation_is_a_whole_cross_validation_and_all_are_equally_likely():
    x, y = X[:4], Y[:4]
    result = permutation_test(KEY, learners.ridge(), x, y, loss=losses.squared, plan=HALVES, permutations=2400)
    options = {"cv": KFold(2), "scoring": "neg_mean_squared_error"}
    risks = np.array([-cross_val_score(Ridge(), x, np.array(p), **options).mean() for p in itertools.permutations(y)])
    gaps = abs(np.asarray(result.null)[:, None] - risks)
    assert_allclose(result.risk, risks[0], 1e-5)
    assert gaps.min(axis=1).max() < 1e-4
    assert stats.chisquare(np.bincount(gaps.argmin(axis=1), minlength=24)).pvalue > 0.001
    assert_allclose(result.p_value, (1 + np.sum(result.null <= result.risk + 1e-6)) / 2401, 1e-5)


@pytest.mark.slow
def test_the_null_of_a_score_is_scikit_learns():
    x, y = classification(60)
    plan = plans.KFold(3, shuffle=False)
    result = permutation_test(KEY, learners.logistic(), x[:, 1:], y, loss=losses.auc, plan=plan)
    score, null, p_value = permutation_test_score(LogisticRegression(), x[:, 1:], y, cv=KFold(3), scoring="roc_auc")
    assert_allclose(result.risk, score, 1e-5)
    assert stats.ks_2samp(result.null, null).pvalue > 0.001
    assert_allclose(result.p_value, p_value, atol=0.02 + 3 * (p_value / 100) ** 0.5)


LEARNERS = {
    "screened": pipeline(learners.standardize(), learners.select_features(2), learners.logistic()),
    "lda": learners.lda(),
    "knn": learners.knn(3, classes=2),
    "svm": learners.svm(),
    "l1": learners.logistic(l1_ratio=1.0),
    "boosting": learners.boosting(3, classes=2, min_child_weight=0.0),
    "lasso": learners.lasso(0.01),
    "kernel_ridge": learners.kernel_ridge(),
    "glm": learners.glm(alpha=0.1),
    "tuned": jaxrisk.tuned(jaxrisk.grid(learners.ridge, alpha=[0.1, 10]), loss=losses.squared, plan=HALVES),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_no_shared_work_remembers_the_true_labels(name):
    """Pairs of rows are groups in which only the first two differ, so there are just four ways to shuffle."""
    learner, (x, y) = LEARNERS[name], classification(24)
    y, groups = np.r_[0, 1, 0, 1, np.repeat(np.arange(10) % 2, 2)], np.arange(24) // 2
    loss, plan = losses.hinge if learner._target.classes else losses.squared, plans.KFold(3, groups=groups)
    result = permutation_test(KEY, learner, x, y, loss=loss, plan=plan, permutations=40)
    null = result.null
    assert "moved within their groups" in repr(result)
    ways = [np.r_[a, 1 - a, b, 1 - b, y[4:]] for a in (0, 1) for b in (0, 1)]
    gaps = abs(
        null[:, None]
        - np.array([jaxrisk.cross_validate(KEY, learner, x, way, loss=loss, plan=plan).risk for way in ways])
    )
    assert gaps.min(axis=1).max() < 2e-3 and len(np.unique(gaps.argmin(axis=1))) > 1


def test_groups_with_one_label_trade_it_whole():
    """The loss spells out the labels as the digits of a number."""
    groups, y = np.repeat(np.arange(3), 2), np.repeat([0.0, 1.0, 2.0], 2)
    plan = plans.LeaveOneOut(groups=groups)
    result = permutation_test(KEY, ECHO, 10.0 ** np.arange(6), y, loss=lambda p, y: 6 * p * y, plan=plan)
    assert set(np.round(result.null).tolist()) == {
        11 * a + 1100 * b + 110000 * c for a, b, c in itertools.permutations(range(3))
    }


def test_strata_and_class_weights_move_with_the_labels():
    y = 1.0 * (np.arange(30) < 6)
    options = {"plan": plans.KFold(3, strata=y), "weight": 1 + 3 * y, "permutations": 20}
    result = permutation_test(KEY, ECHO, X[:, 0], y, loss=lambda p, y: y, **options)
    assert_allclose(result.replicates.test, 0.5, 1e-6)
    assert result.p_value == 1 and "shows nothing" in repr(result)


def test_exposures_stay_with_their_rates():
    exposure = np.random.default_rng(0).lognormal(2, 2, 30)
    rates = np.random.default_rng(1).poisson(0.2 * exposure) / exposure
    result = permutation_test(KEY, ECHO, X[:, 0], rates, loss=lambda p, y: y, weight=exposure, permutations=20)
    assert_allclose(result.null, np.average(rates, weights=exposure), 1e-5)


@pytest.mark.slow
def test_its_size_is_exact():
    def p_value(key, y):
        return permutation_test(key, learners.ridge(), X, y, loss=losses.squared, permutations=9).p_value

    noise = np.random.default_rng(0).normal(size=(1000, 30))
    found = jax.lax.map(lambda data: p_value(*data), (jax.random.split(KEY, 1000), noise))
    assert stats.chisquare(np.bincount(np.round(10 * found).astype(int))[1:]).pvalue > 0.001


def test_a_backtest_is_refused():
    with pytest.raises(ValueError, match="order in time"):
        permutation_test(KEY, learners.ridge(), X, Y, loss=losses.squared, plan=plans.TimeSeries(3))
