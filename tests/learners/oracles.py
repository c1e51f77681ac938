"""The shared and the plain path of a learner, compiled once for each shape, and checks on them."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxrisk
from jaxrisk import losses, plans
from jaxrisk.learners._protocol import exact_fit
from jaxrisk.learners._sample import Sample
from tests.helpers import KEY


def counts(n, replicates=4, seed=0):
    return np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), replicates).astype(float)


def fractions(n, replicates=4, seed=0):
    return counts(n, replicates, seed) * np.random.default_rng(seed).uniform(0.2, 2, n)


def replicated(learner, x, y, weights):
    """What the engine does: the shared work on all rows, then a batch of replicates."""
    x, y, weights = map(jnp.asarray, (x, y, weights))
    shared = learner._share(KEY, Sample(x, y, jnp.ones(len(y)))).state
    return jax.vmap(lambda weight: exact_fit(learner, shared, KEY, Sample(x, y, weight)))(weights)


shared_fits = jax.jit(replicated)


@jax.jit
def fast_fits(learner, x, y, weights):
    """The same without the way out to the plain path."""
    shared = learner._share(KEY, Sample(x, y, jnp.ones(len(y)))).state
    return jax.vmap(lambda weight: learner._fit_replicate(shared, KEY, Sample(x, y, weight)))(weights)


def plain_predictions(learner, x, y, weights):
    return np.stack([learner.predict(learner.fit(KEY, x, y, weight), x) for weight in weights])


def repeated(x, y, weight):
    rows = np.repeat(np.arange(len(y)), weight.astype(int))
    return x[rows], y[rows]


def assert_both_paths(learner, x, y, weights, expected, **tolerance):
    """`expected(weight)` is the oracle's prediction for all rows."""
    wanted, fits = np.stack([expected(weight) for weight in weights]), shared_fits(learner, x, y, weights)
    assert np.isfinite(wanted).all() and np.all(fits.info.get("converged", True))
    assert_allclose(fits.prediction, wanted, **tolerance)
    assert_allclose(plain_predictions(learner, x, y, weights), wanted, **tolerance)
    model = jax.tree.map(lambda leaf: np.asarray(leaf)[-1], fits.model)
    assert_allclose(learner.predict(model, x), wanted[-1], **tolerance)


def assert_ignores_held_out_row(learner, x, y, **tolerance):
    weights = counts(len(y)) * (np.arange(len(y)) != 0)
    before = np.asarray(shared_fits(learner, x, y, weights).prediction)[:, 1:]
    assert np.isfinite(before).all()
    for row in (x[-1], np.where(np.arange(x.shape[1]) == 1, 99999, x[0]), 99999):
        changed_x, changed_y = x.copy(), y.copy()
        changed_x[0], changed_y[0] = row, 99999 if y.dtype.kind == "f" else y[-1]
        after = shared_fits(learner, changed_x, changed_y, weights).prediction
        assert_allclose(np.asarray(after)[:, 1:], before, **tolerance)


def assert_gradient(make, x, y, oracle):
    """Float32 reverse mode against differences of `oracle(setting, x, weight)`, a float64 prediction."""
    rng = np.random.default_rng(0)
    weights = fractions(len(y), 2)
    point = [1.0, x, np.ones(len(y))]

    def expected(setting, x, scale):
        return np.stack([oracle(setting, x, scale * weight) for weight in weights])

    probe = rng.normal(size=expected(*point).shape)

    def total(setting, x, scale):
        return jnp.sum(probe * replicated(make(setting), x, y, scale * weights).prediction)

    for index, slope in enumerate(jax.jit(jax.grad(total, (0, 1, 2)))(*point)):
        step = 1e-4 * rng.normal(size=np.shape(slope))
        up, down = ([p + sign * step if i == index else p for i, p in enumerate(point)] for sign in (1, -1))
        change = np.sum(probe * (expected(*up) - expected(*down))) / 2
        assert_allclose(np.sum(np.asarray(slope) * step), change, rtol=2e-2, atol=1e-9)


def assert_ipred(learner, x, y, seed, **figures):
    """Against R's ipred 0.9.13, on the same bootstrap samples."""
    plan = plans.Explicit.from_indices(np.random.RandomState(seed).randint(0, len(y), (100, len(y))))
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=losses.zero_one, plan=plan)
    for name, value in figures.items():
        assert_allclose(getattr(result, name), value, rtol=1e-4, err_msg=name)
