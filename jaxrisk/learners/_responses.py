"""Targets as built-in learners take them, and averages of targets as predictions."""

import math

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import einsum
from jaxrisk._pytree import Tree, by_row
from jaxrisk.data._arrays import float_type
from jaxrisk.learners._sample import Sample


def target_array(y: Tree) -> jax.Array:
    if not isinstance(y, jax.Array | np.ndarray):
        raise ValueError("A built-in learner takes y as one array. Put several targets in its columns.")
    return xp.asarray(y, float_type())


def responses(sample: Sample, classes: int | None) -> jax.Array:
    """What an averaging learner averages: the targets, or for a classifier their one-hot rows."""
    return target_array(sample.y) if classes is None else xp.one_hot(sample.y, classes)


def as_prediction(mean: jax.Array, classes: int | None) -> jax.Array:
    """Class shares become logits. A share of 0 gets the floor of scikit-learn's log loss, so that it stays finite.

    Shares near that floor or under it are squeezed in just above it, in their order.
    """
    if classes is None:
        return mean
    floor = math.log(xp.finfo(mean.dtype).eps)
    logs = xp.log(xp.where(mean <= 0, 1, mean))
    squeezed = floor + xp.where(mean <= 0, 0, 1 / (2 - xp.minimum(logs - floor, 1)))
    return xp.where((mean <= 0) | (logs < floor + 1), squeezed, logs)


def average(weights: jax.Array, predictions: Tree, of_logits: bool) -> Tree:
    """The average along the first axis; logits are averaged as probabilities."""

    def mix(stack: jax.Array) -> jax.Array:
        stack = xp.where(by_row(weights == 0, stack) & ~xp.isfinite(stack), 0, stack)
        if not of_logits:
            return einsum("c,c...->...", weights, stack)
        # In units of the largest probability that counts, so that tiny ones keep their digits.
        logs = xp.log_softmax(stack)
        largest = xp.stop_gradient(xp.where(by_row(weights == 0, logs), -xp.inf, logs).max(axis=0))
        # The cap and the floor keep the logarithm and two of its derivatives finite in float32.
        scaled = xp.exp(xp.minimum(logs - xp.where(xp.isneginf(largest), 0, largest), 40))
        return largest + xp.log(xp.maximum(einsum("c,c...->...", weights, scaled), 1e-18))

    return jax.tree.map(mix, predictions)
