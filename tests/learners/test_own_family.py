"""`glm(family=fn)`: a user's loss gets all that a built-in family has."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxrisk
from jaxrisk import RiskWarning, learners, losses, plans
from tests.helpers import KEY, finite_difference, messy_table, regression

X, Y = regression(150, 3)
X = X * [1, 100, 0.01] + [0, 2000, 0]
EVENT = (Y + np.random.default_rng(1).normal(size=150) > 0).astype(float)


def probit(eta, y):
    return -jax.scipy.special.log_ndtr((2 * y - 1) * eta)


def poisson(eta, y):
    return jnp.exp(eta) - y * eta


def huber(delta, eta, y):
    return optax.huber_loss(eta, y, delta=delta)


def test_probit_regression_is_that_of_statsmodels_in_every_replicate():
    plan = plans.Bootstrap(5)
    result = jaxrisk.bootstrap_risk(KEY, learners.glm(probit, 0.0), X, EVENT, loss=probit, plan=plan, keep="models")
    family = sm.families.Binomial(sm.families.links.Probit())
    for coef, counts in zip(result.models.coef, np.asarray(plan.splits(KEY, 150).train), strict=True):
        assert_allclose(coef, sm.GLM(EVENT, sm.add_constant(X), family, freq_weights=counts).fit().params[1:], 2e-3)
    assert_allclose(result.apparent, -sm.Probit(EVENT, sm.add_constant(X)).fit(disp=0).llf / 150, 1e-4)
    assert result.replicates.info["converged"].all()


@pytest.mark.parametrize(("unit", "level", "delta"), [(1, 0, 1.0), (1e4, 1e6, 1.0), (1e-5, 0, 1.0), (1, 50, 0.1)])
def test_huber_regression_whatever_the_units(unit, level, delta):
    y = Y + 20 * (np.arange(150) % 15 == 0)
    design = sm.add_constant((X - X.mean(axis=0)) / X.std(axis=0))
    best = optimize.minimize(lambda coef: special.huber(delta, design @ coef - y).sum(), np.zeros(4), tol=1e-9).x
    learner = learners.glm(Partial(huber, delta * unit), 0.0)
    found = learner.predict(learner.fit(KEY, X, level + unit * y), X)
    assert_allclose((found - level) / unit, design @ best, atol=2e-3)


@pytest.mark.slow
def test_after_steps_it_equals_the_built_in_family_of_the_same_loss():
    frame, y = messy_table()
    counts = np.random.default_rng(0).poisson(200 * np.exp(y / 3)).astype(float)
    options = {"plan": plans.Bootstrap(30), "weight": np.linspace(0.5, 2, len(y))}
    own = jaxrisk.bootstrap_risk(
        KEY,
        learners.tabular(learners.glm(poisson, 3.0)),
        frame,
        counts,
        loss=lambda eta, y: losses.poisson_deviance(jnp.exp(eta), y),
        **options,
    )
    built_in = learners.tabular(learners.glm("poisson", 3.0))
    theirs = jaxrisk.bootstrap_risk(KEY, built_in, frame, counts, loss=losses.poisson_deviance, **options)
    assert_allclose(own.replicates.test, theirs.replicates.test, 1e-3)
    assert "city=Oslo" in repr(own.model)


@pytest.mark.slow
def test_the_values_of_a_partial_are_differentiated_and_batched():
    def risk(delta):
        learner = learners.glm(Partial(huber, delta), 0.01)
        return jaxrisk.cross_validate(KEY, learner, X, Y + Y**3 / 9, loss=losses.squared, plan=plans.KFold(3)).risk

    assert_allclose(jax.jit(jax.grad(risk))(1.0), finite_difference(risk, 1.0, step=0.01), rtol=0.05)
    candidates = {delta: learners.glm(Partial(huber, delta), 0.01) for delta in (0.5, 1.0)}
    chosen = jaxrisk.select(KEY, candidates, X, Y + Y**3 / 9, loss=losses.squared, plan=plans.KFold(3))
    assert_allclose(list(chosen.risks.values()), [risk(0.5), risk(1.0)], 1e-4)


def test_y_may_have_several_columns():
    trials = 1 + np.arange(150) % 5
    y = np.c_[np.random.default_rng(0).binomial(trials, special.expit(Y)), trials]
    learner = learners.glm(lambda eta, y: y[:, 1] * jax.nn.softplus(eta) - y[:, 0] * eta, 0.0)
    expected = sm.GLM(np.c_[y[:, 0], trials - y[:, 0]], sm.add_constant(X), sm.families.Binomial()).fit().params
    assert_allclose(learner.fit(KEY, X, y).coef, expected[1:], 1e-3)


def test_separation_is_reported():
    with pytest.warns(RiskWarning, match="separated"):
        learners.glm(probit, 0.0).fit(KEY, X, 1.0 * (X[:, 0] > 0))


@pytest.mark.parametrize("loss", [lambda eta, y: jnp.log1p((eta - y) ** 2), lambda eta, y: jnp.abs(eta - y)])
def test_a_loss_that_is_not_convex_or_not_smooth_is_reported(loss):
    with pytest.warns(RiskWarning, match="did not converge"):
        learners.glm(loss, 0.0).fit(KEY, X, Y)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda eta, y: jnp.mean((eta - y) ** 2), "one number for each row"),
        (lambda eta, y: (eta - eta.mean() - y) ** 2, "depends on other rows"),
        (lambda eta, y: np.abs(np.asarray(eta) - y), "jax.numpy"),
    ],
)
def test_what_is_no_loss_of_a_row_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        learners.glm(loss).fit(KEY, X, Y)


def test_it_pickles():
    learner = learners.glm(Partial(huber, 0.7), 0.1)
    assert_allclose(pickle.loads(pickle.dumps(learner)).fit(KEY, X, Y).coef, learner.fit(KEY, X, Y).coef)
