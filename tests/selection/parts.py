"""Learners that compile in no time and whose risks are known."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrisk


def _fit(key, x, y, weight):
    return jnp.zeros(())


def _predict(index, scale, model, x):
    return scale * jnp.asarray(x)[:, index]


def column(index, scale=1.0):
    """Learns nothing, and predicts a multiple of one feature."""
    return jaxrisk.Learner(_fit, Partial(_predict, index, scale))


def columns(count):
    return {index: column(index) for index in range(count)}


def noise(samples, n, d):
    """Samples whose two labels have nothing to do with the features."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(samples, n, d)).astype(np.float32), rng.integers(2, size=(samples, n))
