import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

from jaxrisk import learners
from jaxrisk.learners._sample import Sample
from tests.helpers import KEY, load, regression
from tests.learners import oracles

X, Y = load("diabetes")


def reference(alpha, x, y, weight):
    return Lasso(alpha, tol=1e-13, max_iter=10**6).fit(x, y, weight)


@pytest.mark.parametrize("alpha", [0.01, 1, 50, 1e4])
@pytest.mark.parametrize(
    "column",
    [X[:, 0], X[:, 2], np.full(len(Y), 0.1), np.arange(len(Y)) == 5],
    ids=["age", "copy", "constant", "one row"],
)
def test_equals_scikit_learn(alpha, column):
    x, weights = np.column_stack([column, X[:, 1:]]), oracles.fractions(len(Y))

    def expected(weight):
        return reference(alpha, x, Y, weight).predict(x)

    oracles.assert_both_paths(learners.lasso(alpha), x, Y, weights, expected, atol=0.02)


def test_wide_data_with_two_targets_and_a_penalty_for_each_feature():
    x, y = regression(30, 60)
    y, alpha, weight = np.column_stack([y, 1e-3 * x[:, 0] + y / 20]), np.linspace(0.1, 0.4, 60), oracles.counts(30)[0]
    model, expected = learners.lasso(alpha).fit(KEY, x, y, weight), reference(1, x / alpha, y, weight)
    assert_allclose(model.coef, (expected.coef_ / alpha).T, atol=1e-3)
    assert_allclose(model.intercept, expected.intercept_, atol=1e-3)
    assert np.array_equal(model.coef != 0, expected.coef_.T != 0)


@pytest.mark.slow
def test_standardising_through_the_penalty():
    weights = oracles.counts(len(Y))
    fits = oracles.shared_fits(learners.pipeline(learners.standardize(), learners.lasso(2)), X, Y, weights)
    x = StandardScaler().fit(X, sample_weight=weights[0]).transform(X)
    expected = reference(2, x, Y, weights[0])
    assert_allclose(fits.prediction[0], expected.predict(x), atol=0.02)
    assert_allclose(fits.model[1].coef[0], expected.coef_, atol=0.01)


def test_held_out_row():
    oracles.assert_ignores_held_out_row(learners.lasso(), X, Y, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 6), (20, 30)])
def test_gradient(shape):
    x, y = regression(*shape)

    def expected(alpha, x, weight):
        return reference(0.3 * alpha, x, y, weight).predict(x)

    oracles.assert_gradient(lambda alpha: learners.lasso(0.3 * alpha), x, y, expected)


def test_likelihood_counts_the_non_zero_coefficients():
    sample = Sample(*(jax.numpy.asarray(a) for a in (X, Y, np.ones(len(Y)))))
    likelihood = jax.jit(lambda learner: learner._likelihood(learner._fit(KEY, sample), sample))
    assert_allclose(likelihood(learners.lasso(0)), [sm.OLS(Y, sm.add_constant(X)).fit().llf, 12], rtol=1e-5)
    assert likelihood(learners.lasso(50))[1] == np.count_nonzero(reference(50, X, Y, None).coef_) + 2


def test_bad_input():
    with pytest.raises(ValueError, match="alpha must be 0 or more"):
        learners.lasso(-1)
    with pytest.raises(ValueError, match="2 penalties, but x has 10 features"):
        learners.lasso([1, 2]).fit(KEY, X, Y)
