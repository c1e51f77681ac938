import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score

import jaxrisk
from jaxrisk import RiskWarning, gradient_tuned, learners, losses, plans, tune
from tests.helpers import KEY, compilations, regression
from tests.selection.parts import column

SGD = optax.sgd(0.1)
FOLDS = plans.KFold(4, shuffle=False)


def penalised(params):
    return learners.ridge(jnp.exp(params["log_alpha"]))


def scaled(scale):
    return column(0, scale)


def descended(x, y, steps):
    """Gradient descent on the squared error of a multiple of the first feature."""
    scale = 0.0
    for _ in range(steps):
        scale -= 0.1 * 2 * np.mean((scale * x[:, 0] - y) * x[:, 0])
    return scale


@pytest.mark.slow
def test_finds_the_penalty_that_scikit_learn_scores_best():
    x, y = regression(40, 20)
    y += 3 * np.random.default_rng(1).normal(size=40)

    def risk(log_alpha):
        return -cross_val_score(Ridge(np.exp(log_alpha)), x, y, cv=KFold(4), scoring="neg_mean_squared_error").mean()

    best = scipy.optimize.minimize_scalar(risk, bounds=(-2, 6), options={"xatol": 1e-3})
    result = tune(KEY, penalised, {"log_alpha": 0}, x, y, loss=losses.squared, plan=FOLDS, steps=150)
    np.testing.assert_allclose(result.params["log_alpha"], best.x, atol=0.02)
    np.testing.assert_allclose(np.asarray(result.history)[[0, -1]], [risk(0), best.fun], rtol=1e-4)
    np.testing.assert_allclose(result.learner.alpha, np.exp(best.x), rtol=0.03)
    assert "optimistic" in repr(result)
    key = jax.random.key(1)
    with compilations() as seen:
        tune(key, penalised, {"log_alpha": 1.0}, x, -y, loss=losses.squared, plan=FOLDS, steps=150)
    assert not seen


def test_steps_are_the_same_eagerly_and_under_transformations():
    x, y = regression()

    def params(y):
        return tune(KEY, scaled, 0.0, x, y, loss=losses.squared, plan=FOLDS, optimizer=SGD, steps=3).params

    expected = descended(x, y, 3)
    np.testing.assert_allclose(params(y), expected, rtol=1e-4)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(params)))(np.stack([y, 2 * y]))
    np.testing.assert_allclose(values, [expected, 2 * expected], rtol=1e-4)
    np.testing.assert_allclose(slopes[0] @ y, expected, rtol=1e-4)  # The result is linear in y.


def test_a_score_is_climbed():
    x, y = regression()
    history = tune(KEY, scaled, -3.0, x, y, loss=losses.r2, plan=FOLDS, steps=3).history
    assert history[0] < history[1] < history[2] < 0


def test_stops_at_the_last_finite_parameters():
    x, y = regression()
    with pytest.warns(RiskWarning, match="not finite at step"):
        result = tune(KEY, scaled, 0.0, 1e3 * x, y, loss=losses.squared, plan=FOLDS, optimizer=SGD, steps=9)
    finite = 9 - int(result.failed)
    assert np.isfinite(result.history).tolist() == [True] * finite + [False] * (9 - finite)
    np.testing.assert_allclose(result.params, descended(1e3 * x, y, finite - 1), rtol=1e-3)
    with pytest.warns(RiskWarning, match="exactly 0"):
        tune(KEY, scaled, 0.0, 0 * x, y, loss=losses.squared, plan=FOLDS, optimizer=SGD, steps=9)


def test_gradient_tuned_descends_on_training_rows_only():
    x, y = regression()
    learner = gradient_tuned(scaled, 0.0, loss=losses.squared, plan=FOLDS, optimizer=SGD, steps=3)
    plan = plans.KFold(2, shuffle=False)
    result = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=plan, keep=("models", "predictions"))
    expected = [descended(x[20:], y[20:], 3), descended(x[:20], y[:20], 3)]
    np.testing.assert_allclose(result.models.params, expected, rtol=1e-4)
    np.testing.assert_allclose(result.predictions, np.repeat(expected, 20) * x[:, 0], rtol=1e-4)
    first = jax.tree.map(lambda leaf: leaf[0], result.models)
    np.testing.assert_allclose(learner.predict(first, x), expected[0] * x[:, 0], rtol=1e-4)


@pytest.mark.parametrize("loss", [losses.zero_one, losses.auc, lambda p, y: jnp.sign(p) != jnp.sign(y)])
def test_a_loss_without_a_gradient_is_refused(loss):
    with pytest.raises(ValueError, match="no gradient"):
        tune(KEY, scaled, 1.0, *regression(), loss=loss)
    with pytest.raises(ValueError, match="no gradient"):
        gradient_tuned(scaled, 1.0, loss=loss).fit(KEY, *regression())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"make_learner": learners.ridge()}, "must be a function"),
        ({"make_learner": jnp.exp}, "What make_learner returns"),
        ({"start": np.nan}, "finite numbers"),
        ({"optimizer": optax.adam}, "must come from optax"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_input(change, cause):
    with pytest.raises(ValueError, match=cause):
        gradient_tuned(**{"make_learner": scaled, "start": 1.0, "loss": losses.squared, **change})
