"""Ridge and logistic regression against scikit-learn in float64, on the same resamples."""

import warnings

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, pipeline, preprocessing
from statsmodels.datasets import longley

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, load, regression, sklearn_fits

# Its Newton solver complains once it has reached rounding error.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
PLAN = plans.Bootstrap(6)


def run(learner, x, y, loss=losses.squared, plan=PLAN, **options):
    return jaxrisk.cross_validate(KEY, learner, x, y, loss=loss, plan=plan, keep="models", **options)


def assert_like(result, estimator, x, y, plan=PLAN):
    splits = plan.splits(KEY, len(y))
    fits = sklearn_fits(estimator, x, y, splits)
    if y.dtype.kind == "i":
        scores = np.array([fit.decision_function(x) for fit in fits])
        scores = np.stack([0 * scores, scores], axis=2) if scores.ndim == 2 else scores
        table = -special.log_softmax(scores, axis=2)[:, np.arange(len(y)), y]
    else:
        table = np.array([((fit.predict(x) - y) ** 2).reshape(len(y), -1).mean(axis=1) for fit in fits])
    test = np.asarray(splits.test)
    np.testing.assert_allclose(result.replicates.test, (table * test).sum(axis=1) / test.sum(axis=1), rtol=1e-3)


def ridge(alpha):
    return linear_model.Ridge(alpha, solver="svd") if alpha else linear_model.LinearRegression(tol=1e-12)


def logistic(C):
    return linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-9, max_iter=500)


def awkward(kind):
    """60 rows and 6 features, so that all kinds share one compilation."""
    x, y = regression(60, 6)
    if kind == "scales":
        x = (x + 20) * 10.0 ** np.arange(-3, 3)
    elif kind == "powers":
        x = np.linspace(0, 3, 60)[:, None] ** np.arange(1, 7)
    elif kind == "dependent":
        x = x.astype(np.float32).astype(float) * [1e3, 1, 1e-2, 1, 1, 1]
        x[:, 3], x[:, 4], x[:, 5] = x[:, 0], 2 * x[:, 1], 7.3
    elif kind == "rare":
        x[:, 3:] = np.eye(3)[np.minimum(np.arange(60), 2)]
    elif kind == "sentinel":
        x[:3, 1] = [99999, 0.5, 0.1]
    return x.astype(np.float32).astype(float), y


KINDS = ["scales", "powers", "dependent", "rare", "sentinel"]


@pytest.mark.parametrize("alpha", [0.0, 1.0])
@pytest.mark.parametrize("kind", KINDS)
def test_ridge_on_awkward_data(kind, alpha):
    x, y = awkward(kind)
    assert_like(run(learners.ridge(alpha), x, y), ridge(alpha), x, y)


@pytest.mark.parametrize("C", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("kind", KINDS)
def test_logistic_on_awkward_data(kind, C):
    x, y = awkward(kind)
    y = (y > 0).astype(int)
    assert_like(run(learners.logistic(C), x, y, losses.log_loss), logistic(C), x, y)


@pytest.mark.parametrize("kind", KINDS)
def test_standardised_ridge_and_its_models(kind):
    x, y = awkward(kind)
    learner = learners.pipeline(learners.standardize(), learners.ridge(3.0))
    theirs = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge(3.0))
    result = run(learner, x, y)
    assert_like(result, theirs, x, y)
    for b, fit in enumerate(sklearn_fits(theirs, x, y, PLAN.splits(KEY, 60))):
        np.testing.assert_allclose(result.models[0].scale[b], fit[0].scale_, rtol=1e-4)
        np.testing.assert_allclose(result.models[1].coef[b], fit[1].coef_, rtol=1e-3, atol=1e-4)


def test_least_squares_on_longley():
    data = longley.load()
    x, y = np.asarray(data.exog), np.asarray(data.endog)
    assert_like(run(learners.ridge(0.0), x, y, plan=plans.KFold(8)), ridge(0), x, y, plans.KFold(8))


@pytest.mark.parametrize("alpha", [0.0, 0.1, 100.0])
def test_ridge_with_more_features_than_rows_and_two_targets(alpha):
    x, y = regression(20, 50)
    x, y = x * np.linspace(0.1, 10, 50) + 5, np.stack([y, y**2], axis=1)
    x[-1] = x[0]
    result = run(learners.ridge(alpha), x, y)
    assert_like(result, ridge(alpha) if alpha else linear_model.LinearRegression(), x, y)


def test_logistic_with_more_features_than_rows():
    x, y = classification(20, 50)
    assert_like(run(learners.logistic(), x, y, losses.log_loss), logistic(1.0), x, y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["breast_cancer", "wine"])
def test_logistic_on_unscaled_data(name):
    x, y = load(name)
    for C in (1.0, 100.0):
        assert_like(run(learners.logistic(C, classes=y.max() + 1), x, y, losses.log_loss), logistic(C), x, y)


@pytest.mark.slow
def test_standardised_logistic():
    x, y = load("breast_cancer")
    result = run(learners.pipeline(learners.standardize(), learners.logistic()), x, y, losses.log_loss)
    assert_like(result, pipeline.make_pipeline(preprocessing.StandardScaler(), logistic(1.0)), x, y)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "pipeline"])
@pytest.mark.parametrize("value", [3.0, 99999.0, 1e9])
@pytest.mark.parametrize("columns", [1, slice(None)])
def test_a_held_out_row_does_not_move_the_fit(kind, value, columns):
    x, y = regression(60, 6)
    learner, loss = learners.ridge(), losses.squared
    if kind == "pipeline":
        learner = learners.pipeline(learners.standardize(), learner)
    elif kind == "logistic":
        learner, loss, y = learners.logistic(), losses.log_loss, (y > 0).astype(int)
    row = np.flatnonzero(PLAN.splits(KEY, 60).test[0])[0]
    before = run(learner, x, y, loss).models
    x[row, columns], y[row] = value, 1 - y[row] if kind == "logistic" else value
    with warnings.catch_warnings(
        action="ignore", category=jaxrisk.RiskWarning
    ):  # Replicates that train on such a row may well struggle.
        after = run(learner, x, y, loss).models
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        np.testing.assert_allclose(new[0], old[0], atol=3e-4)


def test_one_fit_with_weights_and_a_penalty_for_each_feature():
    (x, y), weight, alpha = regression(), np.random.default_rng(1).random(40), np.array([0.5, 4.0, 100.0])
    model = jaxrisk.fit(KEY, learners.ridge(alpha), x, y, weight)
    theirs = ridge(1.0).fit(x / np.sqrt(alpha), y, sample_weight=weight)
    np.testing.assert_allclose(learners.ridge(alpha).predict(model, x), theirs.predict(x / np.sqrt(alpha)), atol=1e-5)
    model = jaxrisk.fit(KEY, learners.logistic(np.inf), x, y > 0, weight)
    theirs = logistic(np.inf).fit(x, y > 0, sample_weight=weight)
    np.testing.assert_allclose(
        special.softmax(learners.logistic().predict(model, x), 1), theirs.predict_proba(x), atol=1e-4
    )
    assert model.labels == (False, True)


@pytest.mark.slow
def test_a_class_missing_from_a_fold():
    x, y = regression(10)[0], [1] * 5 + [2] * 4 + [3]
    result = run(learners.logistic(classes=3), x, y, losses.zero_one, plans.KFold(5))
    assert result.models.coef.shape == (5, 3, 3) and result.models.labels == (1, 2, 3)
    assert 0 < result.risk <= 1 and result.per_row[9] == 1
    fold = np.argmax(plans.KFold(5).splits(KEY, 10).test[:, 9])
    rows = np.asarray(plans.KFold(5).splits(KEY, 10).train[fold]) > 0
    # Two classes of a multinomial model bear half the penalty that scikit-learn puts on their difference.
    theirs = logistic(2.0).fit(x[rows], np.array(y)[rows]).predict_proba(x)
    ours = special.softmax(x @ result.models.coef[fold] + result.models.intercept[fold], axis=1)
    np.testing.assert_allclose(ours, np.c_[theirs, np.zeros(10)], atol=1e-4)


def test_the_gradient_by_wide_training_data_follows_their_span():
    (x, y), new = regression(6, 10), np.linspace(-1, 1, 10)[None]

    def plain(x):
        centred = x - x.mean(axis=0)
        return (
            (new[0] - x.mean(axis=0))
            @ centred.T
            @ jax.numpy.linalg.solve(centred @ centred.T + np.eye(6), y - y.mean())
        )

    def ours(x):
        return learners.ridge().predict(jaxrisk.fit(KEY, learners.ridge(), x, y), new)[0]

    np.testing.assert_allclose(jax.jit(jax.grad(ours))(x), jax.jit(jax.grad(plain))(x), atol=1e-4)


def test_a_constant_column_stays_constant_when_it_is_computed_under_a_trace():
    (x, y), weight = regression(30), np.array([2, 0, 1, 1, 0, 1] * 5)
    x[:, 2] = 0.3
    learner = learners.pipeline(learners.standardize(), learners.ridge(0.0))
    scaler, linear = jax.jit(lambda x, unit: jaxrisk.fit(KEY, learner, x * unit, y, weight))(x, 0.7)
    theirs = ridge(0).fit(x[:, :2] * 0.7, y, weight)
    np.testing.assert_allclose(linear.coef / scaler.scale, [*theirs.coef_, 0], atol=1e-5)


@pytest.mark.parametrize("rare", [False, True])
def test_least_squares_with_many_features_iterates_to_the_same_answer(rare):
    x, y = regression(800, 70)
    x = (x + x[:, :1] * 5) * np.logspace(-1, 1, 70)
    if rare:  # Without row 0, these two columns add up to a constant.
        x[:, 68], x[:, 69] = np.arange(800) % 2, 1 - np.arange(800) % 2
        x[0, 69] = 5
    assert_like(run(learners.ridge(0.0), x, y), linear_model.LinearRegression(), x, y)
