"""Wide data, pipelines and many classes: the fast path is taken, and agrees with scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, select_features, standardize
from tests.helpers import KEY, classification, load, regression, sklearn_fits
from tests.learners import oracles


def wide(correlation=0.0, classes=None):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(30, 200)) + correlation * rng.normal(size=(30, 1))) * rng.uniform(0.3, 3, 200) + 20
    y = x[:, :4] @ rng.normal(size=4) + rng.normal(size=30)
    return x, y if classes is None else np.argsort(np.argsort(y)) * classes // 30


def two_targets():
    x, y = wide()
    return x, np.c_[y, x[:, 9] + 1000]


def rare_columns():
    x, y = classification(90, 6, classes=3)
    return np.c_[x, np.eye(90)[:, :2] * 3, 7 - (np.arange(90) % 45 == 9)], y


def skewed(d):
    """Scales that differ much between replicates, and a column that some lack."""
    x, y = regression(300, d)
    return np.c_[np.exp(x), np.arange(300) == 0], y


def dusty(x, y):
    """Where a median was subtracted, rounding leaves values such as these in place of 0."""
    x = x - np.sort(x, axis=0)[len(x) // 2]
    x[::7, :2] = 0, 1e-20
    x[::5, 0] = -1e-25
    x[1::7, 1] = 0
    return x, y


def scaled(*steps):
    return make_pipeline(StandardScaler(), *steps)


LOGISTIC = linear_model.LogisticRegression(tol=1e-9, solver="newton-cholesky")
LASSO, BEST = linear_model.Lasso(0.1, tol=1e-10, max_iter=10**5), SelectKBest(f_regression, k=5)
CASES = {
    "wide ridge": (learners.ridge(), linear_model.Ridge(), two_targets()),
    "wide least squares": (learners.ridge(0.0), linear_model.LinearRegression(), wide()),
    "wide collinear ridge": (pipeline(standardize(), learners.ridge(0.1)), scaled(linear_model.Ridge(0.1)), wide(30)),
    "wide logistic": (learners.logistic(), LOGISTIC, wide(classes=2)),
    "wide scaled logistic": (pipeline(standardize(), learners.logistic()), scaled(LOGISTIC), wide(2, classes=2)),
    "wide lasso": (pipeline(standardize(), learners.lasso(0.1)), scaled(LASSO), wide(1)),
    "lasso of many features": (learners.lasso(0.1), LASSO, regression(600, 140)),
    "screened ridge": (
        pipeline(select_features(5), learners.ridge()),
        make_pipeline(BEST, linear_model.Ridge()),
        wide(),
    ),
    "screened lasso": (pipeline(standardize(), select_features(5), learners.lasso(0.1)), scaled(BEST, LASSO), wide()),
    "rounding dust": (
        pipeline(standardize(), select_features(5), learners.lasso(0.1)),
        scaled(BEST, LASSO),
        dusty(*regression(60, 8)),
    ),
    "dust under a lasso": (learners.lasso(0.1), LASSO, dusty(*regression(60, 8))),
    "screened logistic": (
        pipeline(standardize(), select_features(10), learners.logistic()),
        scaled(SelectKBest(k=10), LOGISTIC),
        load("breast_cancer"),
    ),
    "screened classes": (
        pipeline(select_features(4), standardize(), learners.logistic(classes=3)),
        make_pipeline(SelectKBest(k=4), StandardScaler(), LOGISTIC),
        load("wine"),
    ),
    "lda with rare columns": (learners.lda(3), LinearDiscriminantAnalysis(), rare_columns()),
    "kernel ridge": (learners.kernel_ridge(0.5), KernelRidge(0.5, kernel="rbf"), load("diabetes", scaled=True)),
    "weak kernel ridge": (learners.kernel_ridge(5e-3), KernelRidge(5e-3, kernel="rbf"), load("diabetes", scaled=True)),
    "scaled knn": (pipeline(standardize(), learners.knn(3)), scaled(KNeighborsRegressor(3)), skewed(12)),
}


def last(models):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[-1], models)


def expected(estimator, x, y, weight):
    fit = clone(estimator).fit(*oracles.repeated(x, y, weight))
    if y.dtype.kind == "f":
        return fit.predict(x)
    scores = fit.decision_function(x)
    return scores - scores.mean(axis=1, keepdims=True) if scores.ndim == 2 else np.outer(scores, [-0.5, 0.5])


@pytest.mark.parametrize("name", CASES)
def test_the_fast_path_is_taken_and_right(name):
    learner, estimator, (x, y) = CASES[name]
    weights = oracles.counts(len(y), 6)
    fits, wanted = oracles.fast_fits(learner, x, y, weights), np.stack([expected(estimator, x, y, w) for w in weights])
    found = np.asarray(fits.prediction)
    assert fits.exact is None or np.all(fits.exact)
    assert_allclose(
        found if y.dtype.kind == "f" else found - found.mean(2, keepdims=True),
        wanted,
        atol=5e-4 * wanted.std(axis=1).max(),
    )
    assert_allclose(learner.predict(last(fits.model), x), found[-1], atol=1e-3 * wanted.std(axis=1).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide collinear ridge", "wide logistic", "wide lasso", "screened ridge"])
def test_a_wild_test_row_changes_no_fit(name):
    learner, _, (x, y) = CASES[name]
    oracles.assert_ignores_held_out_row(learner, x, y, atol=2e-3 * y.std())


@pytest.mark.slow
def test_the_gradient_of_wide_ridge_after_scaling():
    x, y = regression(8, 20)

    def oracle(setting, x, weight):
        z = StandardScaler().fit(x, sample_weight=weight).transform(x)
        return linear_model.Ridge(2 * setting).fit(z, y, weight).predict(z)

    oracles.assert_gradient(lambda setting: pipeline(standardize(), learners.ridge(2 * setting)), x, y, oracle)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "d"), [((), 30), ((select_features(3),), 3)], ids=["wide", "screened"])
def test_the_gradient_of_logistic_by_newton(steps, d):
    x, y = classification(20, d)

    def oracle(setting, x, weight):
        return np.outer(clone(LOGISTIC).set_params(C=setting).fit(x, y, weight).decision_function(x), [-0.5, 0.5])

    oracles.assert_gradient(lambda setting: pipeline(*steps, learners.logistic(setting)), x, y, oracle)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_search_among_many_rows_is_exact(offset):
    x, y = regression(1500, 12)
    x[::2] += offset  # Two far clusters leave a product no digits for the distances within each.
    x, learner = x.astype(np.float32), learners.knn(4)
    wanted = KNeighborsRegressor(4, algorithm="kd_tree").fit(x[100:], y[100:]).predict(x)
    assert_allclose(learner.predict(learner.fit(KEY, x[100:], y[100:]), x), wanted, atol=1e-5)


def test_scaled_neighbours_at_equal_distances_go_by_row():
    x, y = np.tile(regression(40, 3)[0], (5, 1)), regression(200)[1]
    learner, weights = pipeline(standardize(), learners.knn(2)), oracles.fractions(200) + oracles.counts(200)
    fits = oracles.fast_fits(learner, x, y, weights)
    assert np.all(fits.exact)
    assert_allclose(fits.prediction, oracles.plain_predictions(learner, x, y, weights), atol=1e-5)


@pytest.mark.slow
def test_an_svm_of_unequal_classes_solves_each_pair_on_its_own_rows():
    x, _ = regression(200, 4)
    y, plan = np.digitize(x[:, 0] + x[:, 1] ** 2, [-0.7, 0, 0.5, 1, 2, 3.5]), plans.Bootstrap(4)
    learner = learners.svm(classes=7)
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.hinge, plan=plan, keep="models")
    splits = plan.splits(KEY, 200)
    scores = np.stack([fit.decision_function(x) for fit in sklearn_fits(SVC(gamma="auto", tol=1e-7), x, y, splits)])
    wanted = np.average([losses.hinge(each, y) for each in scores], 1, np.asarray(splits.test))
    assert_allclose(result.replicates.test, wanted, atol=1e-3)
    assert np.mean(np.abs(learner.predict(last(result.models), x) - scores[-1]) < 1e-3) > 0.99  # A vote may tie.
