import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from jaxrisk import learners
from tests.helpers import classification, load
from tests.learners import oracles

X, Y = load("wine")
LDA = learners.lda(3)


def textbook(x, y, weight):
    """Scores from the weighted moments. A singular covariance is inverted as a correlation matrix."""
    member = np.eye(y.max() + 1)[y]
    prior = weight @ member / weight.sum()
    means = (member.T * weight) @ x / (weight @ member)[:, None]
    covariance = np.cov((x - means[y]).T, aweights=weight, ddof=0)
    scale = np.outer(*[np.sqrt(np.diag(covariance))] * 2)
    x, means = x - prior @ means, means - prior @ means
    coef = np.linalg.pinv(covariance / scale, 1e-10) / scale @ means.T
    return x @ coef - np.sum(means.T * coef, axis=0) / 2 + np.log(prior)


@pytest.mark.parametrize(
    "column",
    [X[:, 0], X[:, 1] - 2 * X[:, 2], np.full(len(Y), 0.5), X[:, 1] + Y, np.arange(len(Y)) == 5],
    ids=["unscaled", "collinear", "constant", "collinear within classes", "one row"],
)
def test_equals_scikit_learn(column):
    x = np.column_stack([column, X[:, 1:]])

    def expected(weight):
        return LinearDiscriminantAnalysis().fit(*oracles.repeated(x, Y, weight)).decision_function(x)

    oracles.assert_both_paths(LDA, x, Y, oracles.counts(len(Y)), expected, atol=2e-3)


def test_the_scale_of_the_weights_does_not_matter():
    weights = oracles.fractions(len(Y))
    oracles.assert_both_paths(LDA, X, Y, weights / 1000, lambda weight: textbook(X, Y, weight), atol=1e-3)


def test_more_features_than_rows():
    x, y = classification(20, 30, classes=3)
    weight = oracles.counts(20)[0]
    expected = LinearDiscriminantAnalysis().fit(*oracles.repeated(x, y, weight)).decision_function(x)
    assert_allclose(oracles.shared_fits(LDA, x, y, weight[None]).prediction[0], expected, atol=1e-3)


def test_an_absent_class_is_finite_and_never_wins():
    x, weights = X + 100 * np.eye(13)[0] * Y[:, None], oracles.counts(len(Y)) * (Y != 1)
    scores = np.asarray(oracles.shared_fits(LDA, x, Y, weights).prediction)
    assert np.isfinite(scores).all() and not (scores.argmax(axis=2) == 1).any()
    expected = LinearDiscriminantAnalysis().fit(*oracles.repeated(x, Y, weights[0])).decision_function(x)
    assert_allclose(np.diff(log_softmax(scores[0], axis=1)[:, ::2])[:, 0], expected, rtol=1e-4, atol=0.1)


def test_held_out_row():
    oracles.assert_ignores_held_out_row(LDA, X, Y, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 3), (20, 30)])
def test_gradient(shape):
    x, y = classification(*shape)
    oracles.assert_gradient(lambda _: learners.lda(), x, y, lambda _, x, weight: textbook(x, y, weight))


def test_ipred_on_wine():
    figures = {"out_of_bag": 0.0198642513, "e632_plus": 0.0126951766, "monte_carlo_error": 0.0015960951}
    oracles.assert_ipred(LDA, X, Y, 1, apparent=0, **figures)


def test_ipred_on_breast_cancer():
    figures = {"out_of_bag": 0.0487269031, "e632_plus": 0.043832407, "monte_carlo_error": 0.0008408156}
    oracles.assert_ipred(learners.lda(), *load("breast_cancer"), 2, apparent=0.0351493849, **figures)
