"""Arithmetic in which an entry of weight 0 is absent, even if it is NaN. NumPy arrays give NumPy arrays."""

import jax
import numpy as np

from jaxrisk._numerics.host import namespace


def weighted_sum(values: jax.Array, weight: jax.Array) -> jax.Array:
    xp = namespace(values, weight)
    # Finite values stay, because the derivative with respect to a weight of 0 needs them.
    return xp.sum(weight * xp.where((weight == 0) & ~xp.isfinite(values), 0, values), axis=-1)


def sum_of_few(values: jax.Array) -> jax.Array:
    """Along the first axis. XLA reduces a short one slowly inside a batch, so a few terms are written out."""
    return sum(values[1:], start=values[0]) if len(values) <= 16 else values.sum(axis=0)


def ratio(top: jax.Array, bottom: jax.Array, otherwise: float = np.nan) -> jax.Array:
    """`top / bottom`, or `otherwise` where `bottom` is 0, with a finite gradient."""
    xp = namespace(top, bottom)
    empty = bottom == 0
    return xp.where(empty, otherwise, xp.where(empty, 0, top) / xp.where(empty, 1, bottom))


def weighted_mean(values: jax.Array, weight: jax.Array) -> jax.Array:
    xp = namespace(values, weight)
    weight = xp.asarray(weight, xp.result_type(values, weight, float))
    return ratio(weighted_sum(values, weight), xp.sum(weight, axis=-1))


def count_true(flags: jax.Array) -> jax.Array:
    """Along the last axis. XLA has a ready kernel for a floating sum, and compiles others."""
    exact = float if flags.shape[-1] <= 2**24 else np.int32
    return flags.astype(exact).sum(axis=-1).astype(np.int32)


def any_weighted(flags: jax.Array, weight: jax.Array) -> jax.Array:
    """Whether a row of positive weight is flagged. As a floating sum, for the same reason."""
    xp = namespace(flags, weight)
    return xp.sum(xp.where(flags, weight, 0), axis=-1) > 0


def safe_sqrt(value: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is 0."""
    xp = namespace(value)
    flat = value <= 0
    return xp.where(flat, 0, xp.sqrt(xp.where(flat, 1, value)))


def deviation(values: jax.Array, present: jax.Array) -> jax.Array:
    """The standard deviation (ddof 1) along the last axis, of the entries that are `present`."""
    xp = namespace(values, present)
    centred = xp.where(present, values - weighted_mean(values, present)[..., None], 0)
    return safe_sqrt(ratio(xp.sum(centred**2, axis=-1), xp.maximum(count_true(present) - 1, 0)))
