import pickle

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import losses, plans
from tests.helpers import KEY, compilations, finite_difference
from tests.learners.test_gradient_descent import X, Y, apply, init, linear, resampled

HALVES = plans.KFold(2, shuffle=False)


def by_hand(optimizer, x=X, y=Y, epochs=6):
    params = jax.tree.map(jnp.asarray, init(KEY, x))
    state = optimizer.init(params)
    for _ in range(epochs):
        updates, state = optimizer.update(jax.grad(lambda p: jnp.mean((apply(p, x) - y) ** 2))(params), state, params)
        params = optax.apply_updates(params, updates)
    return params


def decayed(rate, decay):
    return linear(optimizer=Partial(optax.adamw, rate, weight_decay=decay), epochs=6)


@pytest.mark.slow
def test_a_sweep_is_one_batch_and_the_next_compiles_nothing():
    def sweep(**settings):
        return jaxrisk.select(KEY, jaxrisk.grid(decayed, **settings), X, Y, loss=losses.squared, plan=HALVES)

    sweep(rate=[0.01, 0.02, 0.03], decay=[0.1, 0.2])
    with compilations() as seen:
        result = sweep(rate=[0.05, 0.1, 1], decay=[0, 0.5])
    assert not seen
    params = by_hand(optax.adamw(0.1, weight_decay=0.5), X[12:], Y[12:])
    assert_allclose(result.replicates.test[3, 0], np.mean((apply(params, X[:12]) - Y[:12]) ** 2), 1e-4)
    assert_allclose(pickle.loads(pickle.dumps(result)).model["coef"], result.model["coef"])


@pytest.mark.slow
def test_its_settings_have_a_gradient_even_beside_a_parameter_that_has_none():
    x = X * (np.arange(6) > 0)
    fn = jax.jit(jax.value_and_grad(lambda at: resampled(decayed(at[0] / 10, at[1]), x, plan=HALVES).risk))
    expected = [finite_difference(lambda at: fn(at)[0], jnp.ones(2), direction) for direction in jnp.eye(2)]
    assert_allclose(fn(jnp.ones(2))[1], expected, 1e-2)


def warmed_up(rate, steps):
    return optax.chain(optax.clip(0.5), optax.sgd(optax.linear_schedule(0.0, rate, steps)))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.1), 2),
        Partial(warmed_up, 0.1, 4),
        Partial(
            optax.adamw,
            optax.cosine_decay_schedule(0.1, 6),
            nesterov=True,
            weight_decay=1.0,
            mask={"coef": True, "intercept": False},
        ),
    ],
)
def test_wrappers_schedules_and_masks(optimizer):
    expected = by_hand(optimizer() if callable(optimizer) else optimizer)
    assert_allclose(
        *(
            jax.flatten_util.ravel_pytree(p)[0]
            for p in (linear(optimizer=optimizer, epochs=6).fit(KEY, X, Y), expected)
        ),
        1e-4,
    )


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "lookahead"),
        (optax.chain(optax.clip(1.0), optax.contrib.schedule_free_sgd(0.1)), "schedule_free"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd"),
        (optax.contrib.sophia(0.1), "sophia"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), "sam"),
        (Partial(lambda rate: optax.sgd(max(rate, 0.1)), 0.2), "reads one of its floats"),
        (Partial(abs, 0.1), "must come from optax"),
    ],
)
def test_those_that_cannot_work_are_refused_by_name(optimizer, message):
    with pytest.raises(ValueError, match=message):
        linear(optimizer=optimizer).fit(KEY, X, Y)
