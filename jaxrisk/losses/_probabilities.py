"""A user's classifier may predict probabilities where the library takes logits. They are told apart by their values."""

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import float_type

_LEAST = float(np.finfo(np.float32).tiny)


def are_probabilities(scores: jax.Array) -> jax.Array:
    """Whether every row of class scores is 0 or more and sums to 1. Rows with NaN have no say."""
    scores = scores.astype(float_type())
    # The logits [0, z] of a model that is nearly constant may well sum to about 1.
    tolerance = 1e-2 if scores.shape[-1] > 2 else xp.where(xp.any(scores[..., 0] != 0), 1e-2, 1e-6)
    return ~xp.any(scores < 0) & ~xp.any(xp.abs(scores.sum(axis=-1) - 1) > tolerance)


def as_logits(scores: Tree, floor: float = _LEAST) -> Tree:
    """The logarithms of probabilities `(rows, ..., classes)`, and anything else as it is."""
    if getattr(scores, "ndim", 0) < 2 or scores.shape[-1] < 2:
        return scores
    scores = xp.asarray(scores, float_type())
    return xp.where(are_probabilities(scores), xp.log(xp.maximum(scores, floor)), scores)
