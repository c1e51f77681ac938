"""The checks that every built-in learner and pipeline passes, through the real estimators. Add a new one to CASES."""

import pickle
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import pipeline, standardize
from tests.helpers import KEY, member, regression

pytestmark = pytest.mark.slow

N, PLAN = 36, plans.Bootstrap(6)
_x, VALUES = regression(N, 3)
X = (_x * [1, 3, 0.5] + [0, 5, -1]).astype(np.float32)
_ranks = np.argsort(np.argsort(VALUES))
TWO, THREE = _ranks * 2 // N, _ranks * 3 // N
WEIGHT = np.random.default_rng(1).uniform(0.7, 1.5, N)
TRAIN = np.asarray(PLAN.splits(KEY, N).train)


class Case(NamedTuple):
    learner: learners.BaseLearner
    y: np.ndarray = VALUES
    loss: object = losses.squared
    splits_rows: bool = False  # It draws splits of its own, which tell a weight of 2 from two copies.
    pickles: bool = True
    gaps: bool = False
    exposed: bool = False
    stratified: bool = False
    cross_fits: bool = False  # Its training rows are scored as it trained on them, and not as new rows would be.
    step: float = 0.01  # Of the finite difference, which must not reach across a change of a split.


def zeros(key, x):
    return jnp.zeros(x.shape[1])


def product(coef, x):
    return x @ coef


def softsign(z):
    return z / (1 + abs(z))


def log_cosh(eta, y):
    return jnp.logaddexp(eta - y, y - eta)


def squares(coef):
    return coef @ coef


def against_time(risk, y):
    return (risk + y[:, 0] / 4 - 1) ** 2


TIMES = np.c_[(N - _ranks) // 4, np.arange(N) % 4 > 0].astype(float)
RIDGES = jaxrisk.grid(learners.ridge, alpha=[0.3, 300.0])
CASES = {
    "constant": Case(learners.constant(3), THREE, losses.brier),
    "ridge": Case(learners.ridge()),
    "lasso": Case(learners.lasso(0.1)),
    "logistic": Case(learners.logistic(classes=3), THREE, losses.log_loss),
    "lda": Case(learners.lda(3), THREE, losses.brier),
    "knn": Case(learners.knn(3)),
    "kernel_ridge": Case(learners.kernel_ridge(gamma=0.1)),
    "svm": Case(learners.svm(gamma=0.1), TWO, losses.hinge),
    "mlp": Case(learners.mlp(4, activation=softsign, learning_rate=0.03, epochs=9)),
    "gradient_descent": Case(
        learners.gradient_descent(zeros, product, loss=losses.squared, optimizer=optax.sgd(0.01), epochs=9),
        pickles=False,  # An optax optimizer is a pair of closures.
    ),
    "standardize ridge": Case(pipeline(standardize(), learners.ridge(5.0))),
    "standardize lasso": Case(pipeline(standardize(), learners.lasso(0.1))),
    "standardize logistic": Case(pipeline(standardize(), learners.logistic()), TWO, losses.log_loss),
    "standardize lda": Case(pipeline(standardize(), learners.lda()), TWO, losses.brier),
    "standardize select_features knn": Case(pipeline(standardize(), learners.select_features(2), learners.knn(3))),
    "standardize tuned": Case(
        pipeline(standardize(), jaxrisk.tuned(RIDGES, loss=losses.squared, plan=plans.KFold(3))), splits_rows=True
    ),
    "impute one_hot tabular": Case(learners.tabular(learners.logistic()), TWO, losses.log_loss, gaps=True),
    "transform polynomial pca": Case(
        pipeline(learners.transform(softsign), learners.polynomial(), learners.pca(3), learners.ridge())
    ),
    "splines": Case(pipeline(learners.splines(3), learners.ridge())),
    "elastic_net": Case(learners.elastic_net(0.2)),
    "standardize logistic l1": Case(pipeline(standardize(), learners.logistic(l1_ratio=0.5)), TWO, losses.log_loss),
    "glm": Case(learners.glm(alpha=0.1), _ranks / 9, losses.poisson_deviance),
    "glm of a function": Case(learners.glm(log_cosh, 0.1)),
    "glm tweedie": Case(learners.glm("tweedie", 0.1, l1_ratio=0.2), _ranks / 9, losses.poisson_deviance),
    "standardize glm negative binomial": Case(
        pipeline(standardize(), learners.glm("negative_binomial", 0.1)), _ranks // 9.0, losses.poisson_deviance
    ),
    "standardize glm exposure": Case(
        pipeline(standardize(), learners.glm(alpha=0.1, exposure=3)),
        _ranks // 9.0,
        losses.poisson_deviance,
        exposed=True,
    ),
    "logistic with penalties": Case(learners.logistic([0.3, 1.0, 3.0]), TWO, losses.log_loss),
    "ordinal": Case(learners.ordinal(1.0, classes=3), THREE, losses.log_loss),
    "minimize": Case(learners.minimize(zeros, product, loss=log_cosh, penalty=squares, convex=True)),
    "standardize cox": Case(pipeline(standardize(), learners.cox(1.0)), TIMES, against_time),
    "standardize cox with ties and strata": Case(
        pipeline(standardize(), learners.cox(1.0, ties="efron", strata=3)), TIMES, against_time, stratified=True
    ),
    "interactions": Case(pipeline(learners.interactions(0, [1, 2]), learners.ridge())),
    "target_encode": Case(
        pipeline(learners.target_encode(), learners.impute(), learners.ridge()),
        splits_rows=True,
        gaps=True,
        cross_fits=True,
    ),
    "boosting": Case(learners.boosting(3, 1, 0.5), step=0.001),
    "bagged": Case(learners.bagged(learners.ridge(), plans.Bootstrap(3)), splits_rows=True),
    "averaged": Case(jaxrisk.averaged({"ridge": learners.ridge(), "mean": learners.constant()}, weights=[2, 1])),
}


# Every check of one learner runs before the next learner's, and reuses its programs.
@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


def table(case, x):
    """With gaps and a column of text, or an exposure, if the learner takes them."""
    if case.exposed:
        return np.c_[x, 2 + np.tanh(x[:, 0])]
    if case.stratified:
        return np.c_[x, x[:, 1] > 5]
    if not case.gaps:
        return x
    return {"a": np.where(np.arange(N) % 7 == 3, np.nan, x[:, 0]), "b": x[:, 2], "c": np.where(x[:, 1] > 5, "hi", "lo")}


def estimate(case, x=X, y=None, weight=WEIGHT):
    x, y = table(case, x), case.y if y is None else y
    return jaxrisk.bootstrap_risk(KEY, case.learner, x, y, loss=case.loss, plan=PLAN, weight=weight, keep="models")


def predictions(case, models):
    """Of each stacked model, for the rows of X."""
    stack = [member(models, b) for b in range(len(TRAIN))]
    return np.stack([case.learner.predict(model, table(case, X)) for model in stack])


def plain_model(learner, y, weight, key, split, x):
    return jaxrisk.fit(key, learner, x, y, weight * split.train)


def plain_models(case, x=X, y=None, weight=WEIGHT):
    """One `fit` for each replicate, with the key that the estimators give it."""
    data = case.y if y is None else y, weight.astype(np.float32)
    return jaxrisk.resample(KEY, Partial(partial(plain_model, x=table(case, x)), case.learner, *data), N, plan=PLAN)


def assert_same_predictions(ours, expected):
    assert np.isfinite(expected).all() and np.ptp(expected) > 0.1
    assert_allclose(ours, expected, rtol=1e-3, atol=3e-3)


def test_every_built_in_learner_is_covered():
    not_learners = {"BaseLearner", "EarlyStopping", "Stopping", "early_stop", "pipeline"}
    assert set(learners.__all__) - not_learners <= {word for name in CASES for word in name.split()}


@pytest.mark.parametrize("rare", [False, True], ids=["tidy", "rare column"])
def test_the_fast_path_equals_the_plain_one(case, rare):
    x = X.copy()
    if rare:  # Constant in the replicates that lack row 0, which no shared basis expects.
        x[:, 2] = np.where(np.arange(N) == 0, 3, -1)
    result, plain = estimate(case, x), plain_models(case, x)
    assert_same_predictions(predictions(case, result.models), predictions(case, plain))
    x = table(case, x)
    each = [case.loss(case.learner.predict(member(plain, b), x), case.y) for b in range(len(TRAIN))]
    assert_allclose(result.replicates.test, np.average(each, 1, (TRAIN == 0) * WEIGHT), rtol=3e-3)
    apparent = np.average(case.loss(case.learner.predict(result.model, x), case.y), weights=WEIGHT)
    assert np.isclose(result.apparent, apparent, 1e-3) != case.cross_fits


@pytest.mark.filterwarnings("ignore::jaxrisk.RiskWarning")  # Replicates that train on such rows may well struggle.
@pytest.mark.parametrize("value", [2.0, 99999.0])
def test_test_rows_do_not_leak_into_a_fit(case, value):
    x, y, held = X.copy(), case.y.copy(), np.flatnonzero(TRAIN[0] == 0)[:3]
    x[held] = value
    y[held] = [value, 1] if y.ndim == 2 else value if y.dtype.kind == "f" else (y[held] + 1) % (y.max() + 1)
    before, after = (predictions(case, result.models) for result in (estimate(case), estimate(case, x, y)))
    assert_same_predictions(after[0], before[0])
    assert not np.allclose(after[1:], before[1:], atol=1e-2)


def test_a_weight_counts_copies_of_a_row(case):
    """Row 1 is absent under weight 0, which frees its place for a copy of row 0."""
    samples = [np.r_[0, 1, np.arange(2 + b, N)] for b in range(len(TRAIN))]

    def models(rows, first_two):
        options = {"plan": plans.Explicit.from_indices(samples), "weight": np.r_[first_two, np.ones(N - 2)]}
        result = jaxrisk.cross_validate(
            KEY, case.learner, table(case, X[rows]), case.y[rows], loss=case.loss, keep="models", **options
        )
        return predictions(case, result.models)

    copied = np.r_[0, 0, 2:N]
    twice = models(np.arange(N), [2, 0])
    assert_same_predictions(twice, models(copied, [2, 0] if case.splits_rows else [1, 1]))
    assert not np.allclose(twice, models(np.arange(N), [1, 0]), atol=1e-3)


def test_jit_vmap_and_grad(case):
    direction, step = np.random.default_rng(2).normal(size=N), case.step

    def risk(distance):
        return estimate(case, weight=WEIGHT + distance * direction).corrected

    risks, slopes = jax.jit(jax.vmap(jax.value_and_grad(risk)))(jnp.linspace(-step, step, 21))
    assert_allclose(risks[10], risk(0.0), rtol=1e-3)
    secant = (float(risk(step)) - float(risk(-step))) / (2 * step)
    assert abs(secant) > 1e-3
    assert_allclose(np.trapezoid(slopes) / 20, secant, rtol=0.05)  # A kink may lie between the ends.


def test_results_models_and_learners_pickle(case):
    result = estimate(case)
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result)
    assert_array_equal(predictions(case, copy.models), predictions(case, result.models))
    if case.pickles:
        assert estimate(case._replace(learner=pickle.loads(pickle.dumps(case.learner)))).risk == result.risk
