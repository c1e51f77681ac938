"""Objectives and penalties in `gradient_descent`, and kernels of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, finite_difference, regression, sklearn_fits

PLAN = plans.Bootstrap(3)


def zeros(key, x):
    return jnp.zeros(x.shape[1])


def product(coef, x):
    return x @ coef


def test_an_objective_with_a_penalty_descends_to_ridges_solution():
    x, y = regression()
    terms = {"objective": lambda coef, x, y, key: (x @ coef - y) ** 2, "penalty": lambda coef: 0.5 * coef @ coef}
    learner = learners.gradient_descent(zeros, product, optimizer=optax.sgd(0.2), epochs=60, **terms)
    models = jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=PLAN, keep="models").models
    theirs = sklearn_fits(Ridge(0.5 * 40, fit_intercept=False), x, y, PLAN.splits(KEY, 40))
    assert_allclose(models, [fit.coef_ for fit in theirs], atol=1e-4)


def test_each_step_has_a_key_of_its_own():
    def objective(theta, x, y, key):
        return jnp.full(len(x), theta * jax.random.rademacher(key, ()))

    learner = learners.gradient_descent(
        lambda *_: 0.0, jnp.multiply, objective=objective, optimizer=optax.sgd(1.0), epochs=100
    )
    assert abs(learner.fit(KEY, np.ones(4))) < 40  # A random walk, where one key would give 100.


def laplacian(width, a, b):
    return jnp.exp(-jnp.abs(a[:, None] - b).sum(axis=2) / width)


def test_a_kernel_of_ones_own_and_its_derivative():
    x, y = regression()

    def result(width):
        learner = learners.kernel_ridge(0.3, Partial(laplacian, width))
        return jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared, plan=PLAN)

    splits = PLAN.splits(KEY, 40)
    errors = [
        (fit.predict(x) - y) ** 2
        for fit in sklearn_fits(KernelRidge(0.3, kernel="laplacian", gamma=0.25), x, y, splits)
    ]
    assert_allclose(result(4.0).replicates.test, np.average(errors, 1, np.asarray(splits.test)), rtol=1e-3)
    assert_allclose(
        jax.grad(lambda w: result(w).risk)(4.0), finite_difference(lambda w: result(w).risk, 4.0, step=0.1), rtol=0.02
    )
    with pytest.raises(ValueError, match=r"must give a matrix of shape \(40, 40\)"):
        learners.kernel_ridge(kernel=lambda a, b: (a * b).sum(axis=1)).fit(KEY, x, y)


@pytest.mark.slow
def test_an_svm_takes_one_too():
    x, y = classification()
    learner, matrix = learners.svm(kernel=Partial(laplacian, 4.0)), np.asarray(laplacian(4.0, x, x), float)
    expected = SVC(kernel="precomputed", tol=1e-6).fit(matrix, y).decision_function(matrix)
    assert_allclose(np.diff(learner.predict(learner.fit(KEY, x, y), x)).ravel(), expected, atol=2e-3)


@pytest.mark.slow
def test_every_method_that_can_does_without_targets():
    x = regression(40, 2)[0] + 5

    def distance(centre, x):
        return jnp.sum((centre - x) ** 2, axis=1)

    def shrunk(share):
        return jaxrisk.Learner(
            Partial(lambda share, key, x, y, w: share * w @ y / w.sum(), share), lambda m, x: m + 0 * x
        )

    learner, options, both = shrunk(1.0), {"loss": distance}, {"whole": shrunk(1.0), "half": shrunk(0.5)}
    calls = {
        jaxrisk.cross_validate: ((learner,), "risk"),
        jaxrisk.bootstrap_risk: ((learner,), "risk"),
        jaxrisk.risk_interval: ((learner,), "high"),
        jaxrisk.learning_curve: ((learner,), "risk"),
        jaxrisk.stability: ((learner,), "mape"),
        jaxrisk.compare: (tuple(both.values()), "difference"),
        jaxrisk.select: ((both,), "risk"),
        jaxrisk.holdout: ((both,), "risk"),
    }
    for method, (arguments, field) in calls.items():
        without, expected = (getattr(method(KEY, *arguments, *data, **options), field) for data in ((x,), (x, x)))
        assert_allclose(without, expected, rtol=1e-5, err_msg=method.__name__)
    assert_allclose(jaxrisk.evaluate(learner, learner.fit(KEY, x), x, **options).risk, x.var(axis=0).sum(), rtol=1e-4)
    assert jaxrisk.check_learner(learner, x).weight_is_duplicate
    with pytest.raises(ValueError, match="needs y"):
        jaxrisk.permutation_test(KEY, learner, x, None, **options)
