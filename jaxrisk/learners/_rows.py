"""A replicate's training rows, written out into a fixed number of places."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.masked import ratio
from jaxrisk.learners._sample import Sample


def copies(sample: Sample, weight: jax.Array) -> jax.Array:
    """How often each row is there, if `weight` is the sample's on some rows and 0 on the others.

    Only what a plan has drawn are copies. A user's own weights never are, so that a fit is continuous in them.
    """
    weight, given = lax.stop_gradient((weight, sample.weight if sample.outer.given is None else sample.outer.given))
    return jnp.round(ratio(weight, given, 0)).astype(jnp.int32)


class Rows(NamedTuple):
    """The first `total` places hold the rows, in order. The others repeat them, at weight 0."""

    numbers: jax.Array
    weight: jax.Array
    total: jax.Array

    @staticmethod
    def of(weight: jax.Array, size: int, copies: jax.Array | None = None) -> "Rows":
        """If the `copies` do not fit, each row is there once, with all its weight."""
        once = (weight > 0).astype(jnp.int32)
        copies = once if copies is None else jnp.where(copies.sum() <= size, copies, once)
        ends = jnp.cumsum(copies, dtype=jnp.int32)
        place = jnp.arange(size, dtype=jnp.int32)
        index = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
        index = index[place % jnp.maximum(ends[-1], 1)]
        return Rows(index, jnp.where(place < ends[-1], (weight / jnp.maximum(copies, 1))[index], 0), ends[-1])
