import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, load, regression
from tests.learners import oracles

X, Y = regression(300, 13)  # More rows than the shared table has neighbours, in two blocks.
KNN = learners.knn(5)


def by_hand(x, y, weight, k=5):
    order = np.argsort(cdist(x, x, "sqeuclidean"), axis=1, kind="stable")
    shares = np.diff(np.minimum(np.cumsum(weight[order], axis=1), k), prepend=0)
    return np.sum(shares * y[order], axis=1) / shares.sum(axis=1)


@pytest.mark.parametrize("offset", [0, 4096])
def test_regression_equals_scikit_learn(offset):
    x = (X + offset).astype(np.float32).astype(float)

    def expected(weight):
        return KNeighborsRegressor(algorithm="kd_tree").fit(*oracles.repeated(x, Y, weight)).predict(x)

    oracles.assert_both_paths(KNN, x, Y, oracles.counts(len(Y)), expected, atol=1e-5)


@pytest.mark.slow
def test_class_shares_equal_scikit_learn():
    x, y = load("wine")

    def expected(weight):
        shares = KNeighborsClassifier(7).fit(*oracles.repeated(x, y, weight)).predict_proba(x)
        return np.log(np.maximum(shares, np.finfo(np.float32).eps))

    oracles.assert_both_paths(learners.knn(7, classes=3), x, y, oracles.counts(len(y)), expected, atol=1e-5)


@pytest.mark.parametrize("x", [X, np.round(X / 2)], ids=["distinct", "ties"])
def test_fractional_weights_beyond_the_table_and_short_of_k(x):
    """A plan's weights may be such, though `weight=` may not."""
    weights = oracles.fractions(len(Y)) * np.array([1, 0.1, 0.02, 0.001])[:, None]
    expected = [by_hand(x, Y, weight) for weight in weights]
    assert_allclose(oracles.shared_fits(KNN, x, Y, weights).prediction, expected, atol=1e-5)


def test_held_out_row():
    oracles.assert_ignores_held_out_row(KNN, X, Y, atol=1e-6)


def test_gradient_by_weights():
    x, y = regression()
    # Differences must not reorder the neighbours, and the true derivative by x is 0.
    oracles.assert_gradient(lambda _: KNN, x, y, lambda _, moved, weight: by_hand(x, y, weight))


def test_ipred_on_wine():
    figures = {"out_of_bag": 0.2698075902, "e632_plus": 0.2008044482, "monte_carlo_error": 0.004241626}
    oracles.assert_ipred(learners.knn(1, classes=3), *load("wine"), 1, apparent=0, **figures)


def test_one_neighbour_on_noise():
    """Efron and Tibshirani's example: the true risk is 0.5, and the optimism alone does not find it."""
    x, y = np.random.default_rng(0).normal(size=(2000, 4)), np.arange(2000) % 2
    learner, plan = learners.knn(1, classes=2), plans.Bootstrap(100)
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=losses.zero_one, plan=plan)
    assert result.apparent == 0
    found = [result.optimism, result.e632, result.out_of_bag, result.e632_plus, result.corrected]
    assert_allclose(found, [0.184, 0.316, 0.5, 0.5, 0.5], rtol=0.07)


def test_bad_input():
    with pytest.raises(ValueError, match="k must be a whole number"):
        learners.knn(0)
    with pytest.raises(ValueError, match="more neighbours than the 3 rows"):
        KNN.fit(KEY, X[:3], Y[:3])
    with pytest.raises(ValueError, match="2 features, but the model was fitted on 13"):
        KNN.predict(KNN.fit(KEY, X, Y), X[:, :2])


def test_vmap_over_targets():
    x, y = regression()
    weights = oracles.counts(len(y))
    found = jax.jit(jax.vmap(lambda y: oracles.replicated(KNN, x, y, weights).prediction[0]))(np.stack([y, -y]))
    assert_allclose(found, np.outer([1, -1], by_hand(x, y, weights[0])), atol=1e-5)
