"""Where the least or the first entry lies. On CPU, `argmin` takes ten times as long as `min`."""

import jax
import numpy as np

from jaxrisk._backends import xp


def first_true(flags: jax.Array, axis: int = -1) -> jax.Array:
    """Its place, or the last place if there is none."""
    n = flags.shape[axis]
    places = xp.broadcasted_iota(xp.float32 if n <= 2**24 else xp.int32, flags.shape, axis % flags.ndim)
    return xp.min(xp.where(flags, places, n - 1), axis=axis).astype(xp.int32)


def _bits(values: jax.Array, length: int) -> tuple[jax.Array, int]:
    """Floats as integers, and the mask of the bits that a place needs."""
    return xp.bitcast_convert_type(values, np.dtype(f"i{values.dtype.itemsize}")), 2 ** (length - 1).bit_length() - 1


def with_places(values: jax.Array, axis: int = -1) -> jax.Array:
    """Finite `values` with their last bits replaced by their places, so that one `min` or `max` finds both."""
    bits, mask = _bits(values, values.shape[axis])
    places = xp.broadcasted_iota(bits.dtype, values.shape, axis % values.ndim)
    return xp.bitcast_convert_type((bits & ~mask) | places, values.dtype)


def place_in(values: jax.Array, length: int) -> jax.Array:
    """Of some entries of `with_places`, whose axis had this `length`."""
    bits, mask = _bits(values, length)
    return xp.minimum(bits & mask, length - 1).astype(xp.int32)
