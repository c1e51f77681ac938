"""Random indices and permutations as elementwise integer arithmetic.

On CPU, `jax.random` costs more for each row than a ridge fit does, and its permutations sort. Here the JAX
key gives four words, once, and a keyed integer hash stretches them over replicates and rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._pytree import Count, Tree

_ROUNDS = 32  # Each round halves the chance that a given row has not yet moved.


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words with full avalanche; the constants are Chris Wellons's "lowbias32"."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def bits(stream: jax.Array, counter: Count) -> jax.Array:
    """32 random bits for each counter, from a stream of two words."""
    return _mix(_mix(jnp.asarray(counter).astype(jnp.uint32) + stream[0]) ^ stream[1])


def seed_of(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (2, 2), jnp.uint32)


def stream_of(seed: jax.Array, replicate: jax.Array) -> jax.Array:
    return bits(seed, replicate)


def uniform(words: jax.Array) -> jax.Array:
    return (words >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2.0**-24)


def below(words: jax.Array, size: Count) -> jax.Array:
    """`floor(words * size / 2**32)`: unlike a remainder, it needs no division and favours no stretch of rows."""
    bound = jnp.asarray(size).astype(jnp.uint32)
    high = words >> 16
    low = words & 0xFFFF
    upper = bound >> 16
    lower = bound & 0xFFFF
    middle = high * lower + ((low * lower) >> 16)
    return (high * upper + (middle >> 16) + ((low * upper + (middle & 0xFFFF)) >> 16)).astype(jnp.int32)


def shuffled(stream: jax.Array, rank: jax.Array, size: Count, start: Count = 0) -> jax.Array:
    """Where a random permutation of `0..size-1` sends each `rank`; one permutation for each `start`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012): every round pairs ranks up by a
    random reflection and lets a coin decide whether each pair swaps.
    """

    def of_round(words: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = (words[..., side] + jnp.asarray(start).astype(jnp.uint32) for side in (0, 1))
        return below(_mix(first), size), second

    def swap(place: jax.Array, words: Tree) -> tuple[jax.Array, None]:
        mirror, salt = words if is_one else of_round(words)
        # Reading the first entry keeps XLA from updating `place` where it lies, which on CPU is eight times slower.
        # It is -1 if that row takes no part. Any mirror gives a permutation, but a key's numbers depend on which.
        partner = mirror - place + jnp.minimum(place.ravel()[0], 0)
        partner = jnp.where(partner < 0, partner + size, partner)
        coin = _mix(jnp.maximum(place, partner).astype(jnp.uint32) + salt) >> 31
        return jnp.where(coin == 1, partner, place), None

    # Inside the loop, XLA would work out a round's reflection anew for each row.
    words = bits(stream, jnp.arange(2 * _ROUNDS)).reshape(_ROUNDS, 2)
    is_one = not jnp.ndim(size) + jnp.ndim(start)
    return lax.scan(swap, rank.astype(jnp.int32), of_round(words) if is_one else words)[0]
