"""Arithmetic in which an entry of weight 0 is absent, even if it is NaN."""

import jax
import jax.numpy as jnp


def weighted_sum(values: jax.Array, weight: jax.Array) -> jax.Array:
    # Finite values stay, because the derivative with respect to a weight of 0 needs them.
    return jnp.sum(weight * jnp.where((weight == 0) & ~jnp.isfinite(values), 0, values), axis=-1)


def ratio(top: jax.Array, bottom: jax.Array, otherwise: float = jnp.nan) -> jax.Array:
    """`top / bottom`, or `otherwise` where `bottom` is 0, with a finite gradient."""
    empty = bottom == 0
    return jnp.where(empty, otherwise, jnp.where(empty, 0, top) / jnp.where(empty, 1, bottom))


def weighted_mean(values: jax.Array, weight: jax.Array) -> jax.Array:
    weight = weight.astype(jnp.result_type(values, weight, float))
    return ratio(weighted_sum(values, weight), jnp.sum(weight, axis=-1))


def count(flags: jax.Array) -> jax.Array:
    """How many are true, along the last axis. XLA has a ready kernel for a floating sum, and compiles others."""
    exact = float if flags.shape[-1] <= 2**24 else jnp.int32
    return jnp.sum(flags.astype(exact), axis=-1).astype(jnp.int32)


def root(value: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is 0."""
    flat = value <= 0
    return jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, value)))


def deviation(values: jax.Array, counts: jax.Array) -> jax.Array:
    """The standard deviation (ddof 1) along the last axis, of the entries where `counts` is true."""
    centred = jnp.where(counts, values - weighted_mean(values, counts)[..., None], 0)
    return root(ratio(jnp.sum(centred**2, axis=-1), jnp.maximum(count(counts) - 1, 0)))
