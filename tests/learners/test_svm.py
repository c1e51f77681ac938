import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import jaxrisk
from jaxrisk import learners, losses
from jaxrisk.learners._boundary import checked_sample, fit_sample
from tests.helpers import KEY, classification, load
from tests.learners import oracles

X, Y = load("wine", scaled=True)
RAW = load("wine")[0]
TWO = (Y == 1).astype(int)


def reference(x, y, weight, **options):
    kept = weight > 0
    svc = SVC(**{"gamma": "auto", "tol": 1e-8, **options}).fit(x[kept], y[kept], weight[kept])
    scores = svc.decision_function(x)
    return scores if scores.ndim == 2 else np.outer(scores, [-0.5, 0.5])


@pytest.mark.parametrize(
    ("x", "C", "gamma"),
    [
        (X, 1, 0.1),
        (X, 1e-3, 0.1),
        (X, 1e4, 0.1),
        (X, 1, 10),
        (RAW, 1, 1e-4),
        (RAW + 1e3, 30, 1e-3),
        (X.round(), 1, 0.1),
    ],
)
@pytest.mark.parametrize("weights", [oracles.counts(len(Y)), oracles.fractions(len(Y))], ids=["counts", "fractions"])
def test_rbf_equals_scikit_learn(x, C, gamma, weights):
    def expected(weight):
        return reference(x, TWO, weight, C=C, gamma=gamma)

    oracles.assert_both_paths(learners.svm(C, gamma=gamma), x, TWO, weights, expected, atol=1e-3)


@pytest.mark.parametrize("x", [X, X + 100, X[:, [0, 0, *range(2, 13)]]], ids=["scaled", "shifted", "collinear"])
def test_linear_equals_scikit_learn(x):
    def expected(weight):
        return reference(x - x.mean(axis=0), TWO, weight, kernel="linear")

    oracles.assert_both_paths(learners.svm(kernel="linear"), x, TWO, oracles.counts(len(Y)), expected, atol=2e-3)


@pytest.mark.slow
def test_three_classes_with_a_polynomial_kernel():
    options = {"kernel": "poly", "degree": 4, "coef0": 0.5}
    learner, weights = learners.svm(classes=3, **options), oracles.counts(len(Y))
    oracles.assert_both_paths(learner, X, Y, weights, lambda w: reference(X, Y, w, **options), atol=1e-3)
    oracles.assert_ignores_held_out_row(learner, X, Y, atol=1e-3)  # The sentinel's kernel overflows.


def test_many_classes_and_absent_ones():
    x, y = classification(60, 3, classes=5)
    weights = oracles.counts(60, 3) * [y >= 0, y % 2, y == 2]
    scores = np.asarray(oracles.shared_fits(learners.svm(classes=5), x, y, weights).prediction)
    assert_allclose(scores[0], reference(x, y, weights[0]), atol=1e-3)
    assert np.array_equal(scores[1].argmax(axis=1), 1 + 2 * reference(x, y, weights[1]).argmax(axis=1))
    assert np.isfinite(scores).all() and (scores[2].argmax(axis=1) == 2).all()


@pytest.mark.parametrize("learner", [learners.svm(gamma=0.1), learners.svm(kernel="linear")])
def test_held_out_row(learner):
    oracles.assert_ignores_held_out_row(learner, X, TWO, atol=2e-3)


def test_the_warm_start_saves_steps():
    learner, weights = learners.svm(gamma=0.1), oracles.counts(len(Y))
    warm = oracles.shared_fits(learner, X, TWO, weights).info["steps"][0]
    cold = fit_sample(KEY, learner, checked_sample([learner], X, TWO, weights[0])[0])[1]["steps"]
    assert warm < 0.7 * cold


@pytest.mark.slow
def test_gradient():
    x, y = classification(24, 2)
    sign = 2.0 * y - 1

    def expected(setting, x, weight):
        """LIBSVM's float32 kernel is too coarse for differences, so solve its active set anew."""
        kernel, cap = rbf_kernel(x, gamma=0.5 * setting), 2 * setting * weight
        kept, a = np.flatnonzero(weight), np.zeros(len(y))
        svc = SVC(C=1, kernel="precomputed", tol=1e-8).fit(kernel[np.ix_(kept, kept)], y[kept], cap[kept])
        a[kept[svc.support_]] = svc.dual_coef_[0]
        free = (a != 0) & (np.abs(a) < cap - 1e-9)
        a[free], ones = 0, np.ones((free.sum(), 1))
        system = np.block([[kernel[np.ix_(free, free)], ones], [ones.T, 0]])
        *a[free], intercept = np.linalg.solve(system, np.append((sign - kernel @ a)[free], -a.sum()))
        return np.outer(kernel @ a + intercept, [-0.5, 0.5])

    oracles.assert_gradient(lambda s: learners.svm(2 * s, gamma=0.5 * s), x, y, expected)


def test_no_convergence_is_warned_of():
    with pytest.warns(jaxrisk.RiskWarning, match="did not converge"):
        learners.svm(1e3, kernel="linear").fit(KEY, RAW, np.arange(len(Y)) % 2, np.ones(len(Y)))


def test_bad_input():
    with pytest.raises(ValueError, match="kernel must be one of"):
        learners.svm(kernel="sigmoid")
    with pytest.raises(ValueError, match="gamma must be a number"):
        learners.svm(gamma="scale")
    with pytest.raises(ValueError, match="margins"):
        jaxrisk.cross_validate(KEY, learners.svm(), X, TWO, loss=losses.log_loss)
    with pytest.raises(ValueError, match=r"kernel matrix for 1,000,000 rows needs about [\d,.]+ GB"):
        jaxrisk.cross_validate(KEY, learners.svm(), np.zeros(10**6), np.arange(10**6) % 2, loss=losses.hinge)
