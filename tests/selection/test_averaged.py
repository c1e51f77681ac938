import jax
import numpy as np
import pytest
import scipy.optimize
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import jaxrisk
from jaxrisk import averaged, learners, losses, plans
from tests.helpers import KEY, classification, finite_difference, regression
from tests.selection.parts import column, columns


def on_simplex(risk, count):
    total = scipy.optimize.LinearConstraint(np.ones(count), 1, 1)
    start = np.full(count, 1 / count)
    return scipy.optimize.minimize(risk, start, method="SLSQP", bounds=[(0, 1)] * count, constraints=total, tol=1e-14).x


def stacked(predictions, y):
    return on_simplex(lambda w: np.mean((predictions @ w - y) ** 2), predictions.shape[1])


def test_given_weights_match_soft_voting():
    x, y = classification(classes=3)
    learner = averaged({"near": learners.knn(5, 3), "shares": learners.constant(3)}, weights={"shares": 1, "near": 3})
    theirs = VotingClassifier([("a", KNeighborsClassifier(5)), ("b", DummyClassifier())], voting="soft", weights=[3, 1])
    ours = learner.predict(learner.fit(KEY, x, y), x + 0.1)
    np.testing.assert_allclose(np.exp(ours), theirs.fit(x, y).predict_proba(x + 0.1), atol=1e-5)


def test_weights_come_from_each_replicates_held_out_predictions():
    x, y = regression()
    x, outer = x + y[:, None], plans.KFold(2, shuffle=False)
    candidates = {"mean": learners.constant(), "column": column(0)}
    learner = averaged(candidates, loss=losses.squared, plan=plans.KFold(4, shuffle=False))
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=outer, keep="predictions")
    for b, train in enumerate([np.arange(40) >= 20, np.arange(40) < 20]):
        held_out = cross_val_predict(DummyRegressor(), x[train], y[train], cv=KFold(4))
        weights = stacked(np.stack([held_out, x[train, 0]], axis=1), y[train])
        np.testing.assert_allclose(result.replicates.info["weights"][b], weights, atol=2e-3)
        expected = weights[0] * y[train].mean() + weights[1] * x[~train, 0]
        np.testing.assert_allclose(result.predictions[~train], expected, atol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_weights_minimise_the_risk(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=40)
    x = (y[:, None] + rng.normal(size=(40, 6)) @ rng.normal(size=(6, 6))) * 10.0 ** (seed - 2)
    weights = averaged(columns(6), loss=losses.squared).fit(KEY, x, y * 10.0 ** (seed - 2)).weights
    np.testing.assert_allclose(weights, stacked(x / 10.0 ** (seed - 2), y), atol=3e-3)


def test_a_failed_candidate_gets_no_weight():
    x, y = regression(40, 6)
    learner = averaged(columns(6) | {0: column(0, np.nan)}, loss=losses.squared)
    model = learner.fit(KEY, x, y)
    np.testing.assert_allclose(model.weights, [0, *stacked(x[:, 1:], y)], atol=3e-3)
    np.testing.assert_allclose(learner.predict(model, x), x @ model.weights, atol=1e-5)


def test_gradient_of_learned_weights():
    x, y = regression()
    noisy = x + y[:, None]
    slope = jax.grad(lambda s: averaged(columns(3), loss=losses.squared).fit(KEY, noisy, y + s * x[:, 0]).weights[0])
    expected = finite_difference(lambda s: stacked(noisy, y + s * x[:, 0])[0], 0.0)
    np.testing.assert_allclose(slope(0.0), expected, rtol=1e-2)


def _scores(j, model, x):
    return x[:, j, None] * np.array([0.0, 1.0])


def test_zero_one_learns_through_brier():
    x, y = classification()
    x = x + 2 * y[:, None] - 1
    own = {j: jaxrisk.Learner(lambda *_: 0.0, jax.tree_util.Partial(_scores, j)) for j in range(2)}
    weights = averaged(own, loss=losses.zero_one).fit(KEY, x, y).weights
    np.testing.assert_allclose(weights, stacked(1 / (1 + np.exp(-x[:, :2])), y), atol=3e-3)


@pytest.mark.parametrize(
    ("weights", "cause"), [(None, "needs weights"), ([1], "2 numbers"), ([2, -1], "0 or more"), ({0: 1}, "must name")]
)
def test_bad_weights(weights, cause):
    with pytest.raises(ValueError, match=cause):
        averaged(columns(2), weights=weights)
