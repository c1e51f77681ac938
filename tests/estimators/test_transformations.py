"""The estimators under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, compilations, finite_difference, near, regression

pytestmark = pytest.mark.internals

RUN = jaxrisk.Run(batch_size=4)


def standardised_logistic(strength):
    return learners.pipeline(learners.standardize(), learners.logistic(strength))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "plan", "make", "loss"),
    [
        (jaxrisk.bootstrap_risk, plans.Bootstrap(10), learners.ridge, losses.squared),
        (jaxrisk.cross_validate, plans.LeaveOneOut(), learners.ridge, losses.squared),
        (jaxrisk.cross_validate, plans.KFold(4), standardised_logistic, losses.log_loss),
    ],
)
def test_gradients_match_finite_differences(estimator, plan, make, loss):
    x, y = regression() if make is learners.ridge else classification()

    @jax.jit
    @jax.value_and_grad
    def risk(point):
        strength, x, weight = point
        return estimator(KEY, make(strength), x, y, loss=loss, plan=plan, weight=weight, run=RUN).risk

    rng = np.random.default_rng(0)
    lone = x.copy()
    lone[:, 2] = 300 * (np.arange(40) == 0)  # Replicates without row 0 take the plain path.
    for features in (x, lone):
        point = [np.float64(2), features, rng.random(40) + 0.5]
        gradient = risk(point)[1]
        for i, part in enumerate(point):
            direction = rng.normal(size=np.shape(part)) * ([1, 1, 0] if i == 1 else 1)

            def along(value, i=i, point=point):
                return risk([*point[:i], value, *point[i + 1 :]])[0]

            expected = finite_difference(along, part, direction)
            assert np.sum(gradient[i] * direction) == near(expected, rel=0.02, abs=1e-4)


@pytest.mark.slow
def test_a_vmapped_simulation_with_traced_labels_and_strata_equals_single_runs():
    def run(key, x, y):
        plan = plans.Bootstrap(8, strata=y)
        return jaxrisk.bootstrap_risk(key, learners.constant(2), x, y, loss=losses.brier, plan=plan)

    keys, y = jax.random.split(KEY, 3), np.random.default_rng(0).integers(0, 2, (3, 40))
    together = jax.jit(jax.vmap(run))(keys, y, y)
    np.testing.assert_allclose(together.risk, [run(*each).risk for each in zip(keys, y, y, strict=True)], rtol=1e-5)
    assert "e632_plus" in str(together)


@pytest.mark.slow
def test_plain_grad_through_a_closure_and_through_a_partial():
    x, y = regression()

    def shrunk(factor, key, x, y, weight):
        return factor * (weight @ y) / weight.sum()

    def predict(model, x):
        return jnp.full(len(x), model)

    def risk(fit):
        return jaxrisk.cross_validate(KEY, jaxrisk.Learner(fit, predict), x, y + 3, loss=losses.squared, run=RUN).risk

    def by_partial(factor):
        return risk(jax.tree_util.Partial(shrunk, factor))

    expected = finite_difference(by_partial, 0.5)
    assert jax.grad(lambda f: risk(lambda *data: shrunk(f, *data)))(0.5) == near(expected, rel=1e-3)
    assert jax.grad(by_partial)(0.5) == near(expected, rel=1e-3)
    with compilations() as seen:
        jax.grad(by_partial)(0.7)
    assert not seen


@pytest.mark.slow
def test_gradient_memory_does_not_grow_with_replicates_times_rows():
    x, y = regression(442, 10)

    def risk(alpha):
        return jaxrisk.bootstrap_risk(
            KEY, learners.ridge(alpha), x, y, loss=losses.squared, plan=plans.Bootstrap(100_000)
        ).risk

    assert jax.jit(jax.grad(risk)).lower(1.0).compile().memory_analysis().temp_size_in_bytes < 100e6
