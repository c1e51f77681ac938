"""Gradients at weight 0, and beside a NaN that plays no part in the risk."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, regression
from tests.learners.test_gradient_descent import linear

X, Y = regression(30)
FOLDS, slow = plans.KFold(3, shuffle=False), pytest.mark.slow
LEARNERS = {
    "gradient_descent": linear(),
    "kernel_ridge": learners.kernel_ridge(),
    "svm": learners.svm(),
    "lasso": learners.lasso(0.1),
}


@pytest.mark.slow
@slow
@pytest.mark.parametrize("name", LEARNERS)
def test_the_derivative_by_a_weight_of_0_is_the_one_sided_one(name):
    learner, weight = LEARNERS[name], 1.0 * (np.arange(30) > 2)
    y = classification(30)[1] ^ (weight == 0) if name == "svm" else Y

    def of(weight):
        loss = losses.hinge if name == "svm" else losses.squared
        risk = jaxrisk.cross_validate(
            KEY, learner, X, y, loss=loss, plan=FOLDS, weight=weight, test_weight=np.ones(30)
        ).risk
        return risk + jnp.mean(learner.predict(learner.fit(KEY, X, y, weight), X + 0.1) ** 2)

    fn = jax.jit(jax.value_and_grad(of))
    values = [[fn(weight + size * row)[0] for size in (0, 0.01, 0.02)] for row in np.eye(30)[:4]]
    noise = 3e-3 if name == "svm" else 2e-4  # The difference magnifies the solver's tolerance.
    assert_allclose(fn(weight)[1][:4], np.array(values, float) @ [-150, 200, -50], 0.03, noise)


@slow
def test_in_minibatches_a_row_of_weight_0_pulls_as_it_would_on_average():
    def level(batch_size, weight):
        learner = linear(optimizer=optax.sgd(0.02), epochs=150, batch_size=batch_size)
        return learner.fit(KEY, X, Y + 5 * (weight == 0), weight)["intercept"]

    found = [jax.grad(Partial(level, size))(1.0 * (np.arange(30) > 2))[:3] for size in (9, None)]
    assert_allclose(*found, 0.15)


def fussy(scale, key, x, y, weight):
    return scale * jnp.sqrt(weight[0] - 0.5) * (weight @ y) / weight.sum()


@pytest.mark.parametrize("batch_size", [None, pytest.param(1, marks=slow)])
def test_a_dropped_fold_leaves_the_gradient_of_the_others(batch_size):
    def risk(scale, y):
        learner = jaxrisk.Learner(Partial(fussy, scale), lambda model, x: jnp.full(len(x), model))
        options = {"plan": FOLDS, "on_failure": "drop", "run": jaxrisk.Run(batch_size)}
        return jaxrisk.cross_validate(KEY, learner, X, y, loss=losses.squared, **options).risk

    def by_hand(scale, y):
        folds = y.reshape(3, 10)
        return jnp.mean((scale * 0.5**0.5 * (y.sum() - folds.sum(axis=1, keepdims=True)) / 20 - folds)[1:] ** 2)

    assert_allclose(*(np.hstack(jax.grad(fn, (0, 1))(2.0, Y)) for fn in (risk, by_hand)), 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jaxrisk.cross_validate, pytest.param(jaxrisk.bootstrap_risk, marks=slow)])
def test_a_row_of_weight_0_on_which_the_loss_is_nan(method):
    def risk(alpha, first):
        y, weight = jnp.abs(Y).at[0].set(first), np.arange(30) > 0
        return method(KEY, learners.ridge(alpha), X, y, loss=lambda p, y: (p - jnp.sqrt(y)) ** 2, weight=weight).risk

    gradient = jax.jit(jax.grad(risk))
    assert_allclose(gradient(5.0, -1.0), gradient(5.0, 1.0), 1e-3, equal_nan=False)


def test_epochs_after_the_best_may_diverge():
    def best(rate, last):
        def step(state, epoch):
            return state * rate * jnp.sqrt(last - epoch + 0.5)

        state, info = learners.early_stop(step, lambda state: -state, 1.0, epochs=20, patience=5)
        return state, info["diverged"]

    # One gradient for both, though each diverges at its own epoch.
    fn = jax.grad(
        lambda rate: ((found := jax.vmap(best, (None, 0))(rate, jnp.array([0, 2])))[0].sum(), found[1]), has_aux=True
    )
    gradient, diverged = fn(2.0)
    assert diverged.all()
    assert_allclose(gradient, 0.5**0.5 + 3 * 2.0**2 * (2.5 * 1.5 * 0.5) ** 0.5, 1e-5)
