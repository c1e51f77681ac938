"""Rows that are walked in blocks give what scikit-learn gives on the same resamples."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, standardize
from tests.helpers import KEY, finite_difference, regression, sklearn_fits

N, PLAN = 17_011, plans.Bootstrap(23)  # The last block and the last batch are both short.
_x, _signal = regression(N, 35)
X = np.c_[_x[:, :-2] * np.logspace(-2, 3, 33), 2000 + 5 * _x[:, -2], np.arange(N) % 900 == 0]
VALUES = _signal + 50
TWO, THREE = (np.argsort(np.argsort(_signal + 4 * _x[::-1, 0])) * classes // N for classes in (2, 3))
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, N) * (np.arange(N) > 600)
LOGISTIC = linear_model.LogisticRegression(tol=1e-8, solver="newton-cholesky")


def table(fit, x, y):
    if y.dtype.kind == "f":
        return (fit.predict(x) - y) ** 2
    return -fit.predict_log_proba(x)[np.arange(len(y)), y]


def rare(x, row=5):
    """With a column that many replicates lack, and one that depends on others."""
    return np.c_[x, np.arange(N) == row, x[:, 0] * 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "estimator", "x", "y"),
    [
        (learners.ridge(), linear_model.Ridge(solver="svd"), X, VALUES),
        (learners.ridge(1e-4), linear_model.Ridge(1e-4, solver="svd"), rare(X[:, 20:]), VALUES),
        (learners.ridge(), linear_model.Ridge(solver="svd"), np.sign(_x[:, :16]) * 3 + 40, VALUES),
        (learners.ridge(1e-4), linear_model.Ridge(1e-4, solver="svd"), rare(regression(N, 66)[0], row=0), VALUES),
        (
            pipeline(standardize(), learners.lasso(0.05)),
            make_pipeline(StandardScaler(), linear_model.LassoLars(0.05)),
            X,
            VALUES,
        ),
        (pipeline(standardize(), learners.logistic()), make_pipeline(StandardScaler(), LOGISTIC), X, TWO),
        (learners.logistic(classes=3), LOGISTIC, _x[:, :8], THREE),
        (learners.logistic(classes=3), LOGISTIC, _x * 10, THREE),
        (learners.logistic(), LOGISTIC, np.c_[_x, _x[:, 0] * 2], TWO),
        (learners.lda(3), LinearDiscriminantAnalysis(), X[:, 25:], THREE),
    ],
    ids=[
        "ridge",
        "ridge with refits",
        "ridge of even leverages",
        "iterated ridge with refits",
        "lasso",
        "logistic",
        "three classes",
        "three classes and more features",
        "dependent features",
        "lda",
    ],
)
def test_the_bootstrap(learner, estimator, x, y):
    loss, splits = losses.squared if y.dtype.kind == "f" else losses.log_loss, PLAN.splits(KEY, N)
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=loss, plan=PLAN, test_weight=WEIGHT, run=jaxrisk.Run(5))
    each, (train, test) = (
        np.stack([table(fit, x, y) for fit in sklearn_fits(estimator, x, y, splits)]),
        map(np.asarray, splits),
    )
    for name, counts in {"train": train, "test": test, "full": np.ones_like(test)}.items():
        assert_allclose(getattr(result.replicates, name), np.average(each, 1, counts * WEIGHT), rtol=1e-4)

    def out_of_bag(kept):
        times = test[kept].sum(axis=0)
        return np.average((each * test)[kept].sum(axis=0) / np.maximum(times, 1), weights=WEIGHT * (times > 0))

    assert_allclose(result.out_of_bag, out_of_bag(slice(None)), rtol=1e-4)
    jackknife = [out_of_bag(np.arange(23) % 20 != bucket) for bucket in range(20)]
    assert_allclose(result.monte_carlo_error, np.std(jackknife) * 19**0.5, rtol=0.02)


@pytest.mark.slow
def test_folds_with_several_losses_and_targets_under_grad():
    x, y, plan = _x[:, :3], np.c_[VALUES, _x[:, 1] ** 2], plans.KFold(3)

    def results(alpha):
        named = {"squared": losses.squared, "absolute": losses.absolute}
        return jaxrisk.cross_validate(KEY, learners.ridge(alpha * 1e4), x, y, loss=named, plan=plan)

    splits = plan.splits(KEY, N)
    fits = sklearn_fits(linear_model.Ridge(1e4), x, y, splits)
    residual = sum(
        (fit.predict(x) - y) * test[:, None] for fit, test in zip(fits, np.asarray(splits.test), strict=True)
    )
    assert_allclose(results(1.0)["squared"].per_row, np.mean(residual**2, axis=1), rtol=1e-3, atol=1e-5)
    assert_allclose(results(1.0)["absolute"].risk, np.abs(residual).mean(), rtol=1e-5)

    def risk(alpha):
        return results(alpha)["squared"].risk

    assert_allclose(jax.grad(risk)(1.0), finite_difference(risk, 1.0, step=0.05), rtol=0.02)
