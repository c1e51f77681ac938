"""Where the least or the first entry lies. On CPU, `argmin` takes ten times as long as `min`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def first_true(flags: jax.Array, axis: int = -1) -> jax.Array:
    """Its place, or the last place if there is none."""
    n = flags.shape[axis]
    places = lax.broadcasted_iota(jnp.float32 if n <= 2**24 else jnp.int32, flags.shape, axis % flags.ndim)
    return jnp.min(jnp.where(flags, places, n - 1), axis=axis).astype(jnp.int32)


def _bits(values: jax.Array, length: int) -> tuple[jax.Array, int]:
    """Floats as integers, and the mask of the bits that a place needs."""
    return lax.bitcast_convert_type(values, np.dtype(f"i{values.dtype.itemsize}")), 2 ** (length - 1).bit_length() - 1


def with_places(values: jax.Array, axis: int = -1) -> jax.Array:
    """Finite `values` with their last bits replaced by their places, so that one `min` or `max` finds both."""
    bits, mask = _bits(values, values.shape[axis])
    places = lax.broadcasted_iota(bits.dtype, values.shape, axis % values.ndim)
    return lax.bitcast_convert_type((bits & ~mask) | places, values.dtype)


def place_in(values: jax.Array, length: int) -> jax.Array:
    """Of some entries of `with_places`, whose axis had this `length`."""
    bits, mask = _bits(values, length)
    return jnp.minimum(bits & mask, length - 1).astype(jnp.int32)
