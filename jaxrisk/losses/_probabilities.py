"""A user's classifier may predict probabilities where the library takes logits. They are told apart by their values."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import float_type

_LEAST = float(np.finfo(np.float32).tiny)


def are_probabilities(scores: jax.Array) -> jax.Array:
    """Whether every row of class scores is 0 or more and sums to 1. Rows with NaN have no say."""
    scores = scores.astype(float_type())
    # The logits [0, z] of a model that is nearly constant may well sum to about 1.
    tolerance = 1e-2 if scores.shape[-1] > 2 else jnp.where(jnp.any(scores[..., 0] != 0), 1e-2, 1e-6)
    return ~jnp.any(scores < 0) & ~jnp.any(jnp.abs(scores.sum(axis=-1) - 1) > tolerance)


def as_logits(scores: Tree, floor: float = _LEAST) -> Tree:
    """The logarithms of probabilities `(rows, ..., classes)`, and anything else as it is."""
    if getattr(scores, "ndim", 0) < 2 or scores.shape[-1] < 2:
        return scores
    scores = jnp.asarray(scores, float_type())
    return jnp.where(are_probabilities(scores), jnp.log(jnp.maximum(scores, floor)), scores)
