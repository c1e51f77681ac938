"""Targets as built-in learners take them, and averages of targets as predictions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.linalg import einsum
from jaxrisk._pytree import Tree, by_row
from jaxrisk.data._arrays import float_type
from jaxrisk.learners._protocol import Sample


def target_array(y: Tree) -> jax.Array:
    if not isinstance(y, jax.Array | np.ndarray):
        raise ValueError("A built-in learner takes y as one array. Put several targets in its columns.")
    return jnp.asarray(y, float_type())


def responses(sample: Sample, classes: int | None) -> jax.Array:
    """What an averaging learner averages: the targets, or for a classifier their one-hot rows."""
    return target_array(sample.y) if classes is None else jax.nn.one_hot(sample.y, classes)


def as_prediction(mean: jax.Array, classes: int | None) -> jax.Array:
    """Class shares become logits, floored as in scikit-learn's log loss, so that they stay finite."""
    return mean if classes is None else jnp.log(jnp.maximum(mean, jnp.finfo(mean.dtype).eps))


def average(weights: jax.Array, predictions: Tree, of_logits: bool) -> Tree:
    """The average along the first axis; logits are averaged as probabilities."""

    def mix(stack: jax.Array) -> jax.Array:
        stack = jnp.where(by_row(weights == 0, stack) & ~jnp.isfinite(stack), 0, stack)
        if not of_logits:
            return einsum("c,c...->...", weights, stack)
        # The floor keeps the logarithm and two of its derivatives finite in float32.
        return jnp.log(jnp.maximum(einsum("c,c...->...", weights, jax.nn.softmax(stack)), 1e-18))

    return jax.tree.map(mix, predictions)
