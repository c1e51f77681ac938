"""Approximate leave-one-out against the exact one, which other tests hold to scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, standardize
from tests.helpers import KEY, classification, load, regression

APPROXIMATE, EXACT, slow = plans.LeaveOneOut(approximate=True), plans.LeaveOneOut(), pytest.mark.slow
X, Y = regression(150, 6)
X[:, 5] = np.arange(150) < 2  # Two rows of great leverage.
RANKS = np.argsort(np.argsort(Y + np.random.default_rng(1).normal(size=150)))


def huber():
    def line(theta, x):
        return x @ theta[1:] + theta[0]

    return learners.minimize(lambda key, x: jnp.zeros(7), line, loss=lambda p, y: jnp.hypot(p - y, 1), convex=True)


CASES = {
    "standardize ridge": (pipeline(standardize(), learners.ridge(9.0)), np.c_[Y, RANKS / 50], losses.squared),
    "lasso": (learners.lasso(0.05), Y, losses.squared),
    "elastic_net": (learners.elastic_net(0.3), Y, losses.absolute),
    "three classes": (learners.logistic(classes=3), RANKS // 50, losses.log_loss),
    "three classes, l1": (learners.logistic(0.3, 3, 1.0), RANKS // 50, losses.brier),
    "tabular": (learners.tabular(learners.logistic()), RANKS // 75, losses.log_loss),
    "poisson": (learners.glm(alpha=0.1), RANKS // 30, losses.poisson_deviance),
    "lda": (learners.lda(3), RANKS // 50, losses.log_loss),
    "ordinal": (learners.ordinal(1.0, classes=3), RANKS // 50, losses.log_loss),
    "minimize": (huber(), Y, losses.squared),
}


@slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_close_to_the_exact_one_and_far_from_the_training_risk(name):
    learner, y, loss = CASES[name]
    weight = np.random.default_rng(0).uniform(0.5, 2, 150) * (np.arange(150) != 7)
    found, exact = (
        jaxrisk.cross_validate(KEY, learner, X, y, loss=loss, plan=plan, weight=weight) for plan in (APPROXIMATE, EXACT)
    )
    assert abs(found.risk - exact.risk) < 0.05 * (exact.risk - exact.train_risk)
    assert_allclose(found.per_row, exact.per_row, rtol=0.03, atol=0.03 * exact.risk)
    assert_allclose(found.train_risk, exact.train_risk, rtol=3e-3)


def test_logistic_equals_scikit_learns_refits():
    x, y = classification(120, 4)
    theirs = cross_val_predict(LogisticRegression(tol=1e-8), x, y, cv=LeaveOneOut(), method="decision_function")
    result = jaxrisk.cross_validate(
        KEY, learners.logistic(), x, y, loss=losses.brier, plan=APPROXIMATE, keep="predictions"
    )
    assert_allclose(np.diff(result.predictions).ravel(), theirs, atol=0.01)


@slow
def test_many_rows_need_no_refit(monkeypatch):
    monkeypatch.setattr("jaxrisk.engine._driver._refit_range", None)
    x, y = classification(200_000, 5)
    result = jaxrisk.cross_validate(KEY, learners.logistic(), x, y, loss=losses.log_loss, plan=APPROXIMATE)
    assert_allclose((result.risk - result.train_risk) * len(y), 6, rtol=0.15)  # Akaike's: the number of parameters.


@slow
def test_select_and_tune():
    x, y = load("breast_cancer", scaled=True)
    x, y, options = x[:200, :8], y[:200], {"loss": losses.log_loss}
    candidates = jaxrisk.grid(learners.logistic, C=[0.1, 1.0, 3.0, 10.0, 100.0])
    found, exact = (jaxrisk.select(KEY, candidates, x, y, plan=plan, **options) for plan in (APPROXIMATE, EXACT))
    assert_allclose(list(found.risks.values()), list(exact.risks.values()), rtol=0.005)
    tuned = jaxrisk.tune(KEY, lambda p: learners.logistic(jnp.exp(p)), -3.0, x, y, plan=APPROXIMATE, **options)
    assert tuned.history[-1] < 1.01 * min(exact.risks.values())


@slow
def test_conformal():
    x, y = regression(100, 3)
    found, exact = (
        jaxrisk.conformal(KEY, learners.lasso(0.02), x, y, plan=p).interval(x[:5]) for p in (APPROXIMATE, EXACT)
    )
    assert_allclose(found, exact, atol=5e-3)


@slow
def test_under_jit():
    def risk(y, plan=APPROXIMATE):
        return jaxrisk.cross_validate(KEY, learners.glm(alpha=0.1), X, y, loss=losses.squared, plan=plan).risk

    assert_allclose(jax.jit(risk)(RANKS / 30), risk(RANKS / 30), rtol=1e-4)


def test_what_it_cannot_do_is_refused():
    for learner, message in (
        (learners.knn(3), "not Knn"),
        (pipeline(learners.select_features(2), learners.ridge()), "would leak"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxrisk.cross_validate(KEY, learner, X, Y, loss=losses.squared, plan=APPROXIMATE)
    with pytest.raises(ValueError, match="single rows"):
        plans.LeaveOneOut([0, 0, 1], approximate=True)
