"""Every route of the linear learners is taken where it should be, and gives scikit-learn's or statsmodels' fit."""

from typing import NamedTuple, get_args

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.engine._driver import Driver
from jaxrisk.learners import pipeline, standardize
from jaxrisk.learners.linear import _learner
from jaxrisk.learners.linear._route import Route, route
from tests.helpers import KEY, member, regression, sklearn_fits


class Cox(BaseEstimator):
    def fit(self, x, y):
        self.coef_ = sm.PHReg(y[:, 0], x, y[:, 1]).fit().params
        return self

    def predict(self, x):
        return x @ self.coef_


LOGISTIC = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-9)
L1 = {"l1_ratio": 0.7, "solver": "saga", "tol": 1e-7, "max_iter": 10**5}
FAMILIES = {
    "ridge": (learners.ridge(), linear_model.Ridge()),
    "logistic": (learners.logistic(), LOGISTIC),
    "three classes": (learners.logistic(classes=3), LOGISTIC),
    "poisson": (learners.glm(alpha=0.1), linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-9)),
    "own": (learners.glm(lambda eta, y: (eta - y) ** 2 / 2, 0.0), linear_model.LinearRegression()),
    "cox": (learners.cox(), Cox()),
    "lasso": (learners.lasso(0.05), linear_model.Lasso(0.05, tol=1e-9)),
    "elastic net": (learners.elastic_net(0.3), linear_model.ElasticNet(0.3, tol=1e-9, max_iter=10**5)),
    "sparse logistic": (learners.logistic(0.5, l1_ratio=0.7), linear_model.LogisticRegression(C=0.5, **L1)),
    "sparse three classes": (learners.logistic(0.5, 3, 0.7), linear_model.LogisticRegression(C=0.5, **L1)),
}
STEPS = {
    "": [],
    "standardize": [standardize()],
    "tabular": [learners.pca(4)],
    "screening": [learners.select_features(4)],
}


class Case(NamedTuple):
    route: Route
    family: str
    rows: int = 120
    features: int = 4
    steps: str = ""
    plan: plans.Plan = plans.Bootstrap(3)


CASES = [
    Case("plain", "three classes", 30, 40, "standardize"),
    Case("closed form", "ridge", steps="standardize"),
    *(Case("newton", family) for family in ("logistic", "three classes", "poisson", "own", "cox")),
    *(Case("conjugate", family, 400, 26) for family in ("logistic", "three classes", "poisson", "own", "cox")),
    Case("conjugate", "ridge", 700, 66),
    Case("secant", "logistic", 17_000),
    Case("secant", "ridge", 17_000, 17),
    *(Case("shared gram", family, steps="tabular") for family in ("three classes", "own", "cox")),
    *(Case("shared gram", family, plan=plans.KFold(3)) for family in ("ridge", "poisson")),
    *(Case("own columns", family, steps="screening") for family in ("ridge", "cox")),
    *(Case("dual", family, 30, 40) for family in ("ridge", "poisson")),
    *(Case("active set", family) for family in ("lasso", "elastic net", "sparse logistic")),
    Case("proximal", "elastic net", 30, 130),
    Case("proximal", "sparse three classes"),
]


def data(family, rows, features):
    x, y = regression(rows, features)
    rng = np.random.default_rng(1)
    y = y / y.std() + rng.normal(size=rows)
    ranks = np.argsort(np.argsort(y))
    if family == "cox":
        return x, np.c_[ranks // 3, rng.random(rows) < 0.8]
    if family == "poisson":
        return x, rng.poisson(np.exp(y / 2)).astype(float)
    return x, ranks * (3 if "three" in family else 2) // rows if "logistic" in family or "classes" in family else y


def scores(fit, x):
    if not hasattr(fit, "decision_function"):
        return fit.predict(x)
    found = fit.decision_function(x)
    return found - found.mean(axis=1, keepdims=True) if found.ndim == 2 else np.outer(found, [-0.5, 0.5])


def first_score(prediction, y):
    return prediction.reshape(len(prediction), -1)[:, 0] ** 2


def test_every_route_has_a_case():
    assert {case.route for case in CASES} == set(get_args(Route))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.route}, {case.family}")
def test_a_route_is_taken_and_right(case, monkeypatch):
    taken, inexact, scored = [], [], Driver._scored
    monkeypatch.setattr(_learner, "route", lambda *args, **options: taken.append(route(*args, **options)) or taken[-1])
    monkeypatch.setattr(Driver, "_scored", lambda *args: inexact.append(np.any(args[2].inexact)) or scored(*args))
    (ours, theirs), (x, y) = FAMILIES[case.family], data(case.family, case.rows, case.features)
    learner = pipeline(*STEPS[case.steps], ours)
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=first_score, plan=case.plan, keep="models")
    assert taken[0] == case.route and inexact and not any(inexact)
    theirs = make_pipeline(StandardScaler(), clone(theirs)) if case.steps == "standardize" else theirs
    splits = case.plan.splits(KEY, len(y))
    for b, fit in enumerate(sklearn_fits(theirs, x, y, splits)):
        expected, found = scores(fit, x), np.asarray(learner.predict(member(result.models, b), x))
        if case.family == "cox":  # It has no level.
            expected += (found - expected).mean()
        found = found - found.mean(axis=1, keepdims=True) if "sparse three" in case.family else found
        assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
        own = np.average(
            first_score(np.asarray(learner.predict(member(result.models, b), x)), y), weights=splits.test[b]
        )
        assert_allclose(result.replicates.test[b], own, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_fit_in_numpy_is_the_fit_under_jit(family):
    learner, (x, y) = FAMILIES[family][0], data(family, 120, 4)
    x = x * [1, 30, 0.1, 1] + [0, 500, 0, 0]
    weight = np.random.default_rng(2).uniform(0, 2, len(y))
    direct, traced = (fit(KEY, learner, x, y, weight) for fit in (jaxrisk.fit, jax.jit(jaxrisk.fit)))
    assert_allclose(direct.coef, traced.coef, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("family", ["logistic", "poisson", "cox"])
def test_a_replicate_that_lacks_a_rare_level_keeps_the_shared_work(family, monkeypatch):
    inexact, scored = [], Driver._scored
    monkeypatch.setattr(Driver, "_scored", lambda *args: inexact.append(np.any(args[2].inexact)) or scored(*args))
    x, y = data(family, 120, 4)
    rare = np.r_[np.argsort(y.reshape(120, -1)[:, 0])[[10, 50, 70, 110]]]
    x[:, 3] = np.isin(np.arange(120), rare)
    learner = {"logistic": learners.logistic(np.inf), "poisson": learners.glm(alpha=0.0), "cox": learners.cox()}[family]
    plan = plans.Explicit.from_indices([np.setdiff1d(np.arange(120), rare)] * 30)
    models = jaxrisk.cross_validate(KEY, learner, x, y, loss=first_score, plan=plan, keep="models").models
    kept = ~x[:, 3].astype(bool)
    assert not any(inexact)
    assert_allclose(models.coef[0], learner.fit(KEY, x[kept], y[kept]).coef, atol=1e-4)


@pytest.mark.parametrize("steps", [(), (learners.standardize(),)], ids=["bare", "standardize"])
def test_equal_rows_stay_tied(steps):
    x, y, plan = np.arange(60).reshape(30, 2) ** 2 % 17, np.arange(30) % 2, plans.Bootstrap(10)
    found = jaxrisk.bootstrap_risk(
        KEY, learners.pipeline(*steps, learners.logistic()), x, y, loss=losses.auc, plan=plan
    )
    theirs = make_pipeline(*[StandardScaler()] * len(steps), LogisticRegression(tol=1e-9))
    samples = [np.arange(30), *(np.repeat(np.arange(30), c) for c in np.asarray(plan.splits(KEY, 30).train, int))]
    expected = [roc_auc_score(y, theirs.fit(x[rows], y[rows]).decision_function(x)) for rows in samples]
    assert_allclose([found.apparent, *found.replicates.full], expected, atol=1e-6)
