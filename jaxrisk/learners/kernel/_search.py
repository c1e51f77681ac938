"""The exact search for nearest rows. Of rows at the same distance, the earlier comes first."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk._numerics.linalg import dot
from jaxrisk.learners.kernel._kernels import squared_distances

EXPONENT = 40  # Of the largest feature, when distances are taken.
_FEW_FEATURES = 8  # Up to so many, all distances cost no more than their bounds.
_SPARE = 3  # Rows that are measured besides the nearest, in case the bounds order them wrongly.
_GROUP = 16


def magnifier(rows: jax.Array) -> jax.Array:
    """A power of 2, so that it rounds nothing, which leaves squared distances the most room on both sides."""
    exponent = jnp.frexp(jnp.abs(lax.stop_gradient(rows)).max())[1]
    return jnp.ldexp(jnp.ones((), rows.dtype), jnp.minimum(EXPONENT - exponent, 3 * EXPONENT))


def _least(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The least `count` of each row and their places, of equals any. They lie in the groups with the least minima."""
    queries, n = values.shape
    if n < 4 * _GROUP * count:
        top, places = lax.top_k(-values, count)
        return -top, places
    values = jnp.pad(values, ((0, 0), (0, -n % _GROUP)), constant_values=jnp.inf)
    groups = _least(values.reshape(queries, _GROUP, -1).min(axis=1), count)[1]
    places = (groups[:, :, None] + values.shape[1] // _GROUP * jnp.arange(_GROUP, dtype=groups.dtype)).reshape(
        queries, -1
    )
    least, chosen = _least(jnp.take_along_axis(values, places, 1, mode="clip"), count)
    return least, jnp.minimum(jnp.take_along_axis(places, chosen, 1, mode="clip"), n - 1)


def _by_distances(queries: jax.Array, rows: jax.Array, allowed: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    distance = jnp.minimum(squared_distances(queries, rows), jnp.finfo(rows.dtype).max)
    top, places = lax.top_k(jnp.where(allowed, -distance, -jnp.inf), count)
    return -top, places


def nearest(
    queries: jax.Array, rows: jax.Array, allowed: jax.Array, count: int, stretch: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The squared distances and places of the `count` nearest rows. Those that are not `allowed` come last.

    A matrix product bounds all distances from below, so that few need be measured. Each feature's squared difference
    may be multiplied by a `stretch`. The rows must then be centred already, so that a batch can share them.
    """
    queries, rows = lax.stop_gradient((queries, rows))
    n, d = rows.shape
    measured = count + _SPARE
    centre = dot(allowed / allowed.sum(dtype=rows.dtype), rows) if stretch is None else 0
    factor = jnp.ones_like(rows[0]) if stretch is None else stretch

    def by_distances() -> tuple[jax.Array, jax.Array]:
        return _by_distances(queries * jnp.sqrt(factor), rows * jnp.sqrt(factor), allowed, count)

    if 4 * measured > n or (d <= _FEW_FEATURES and stretch is None):
        return by_distances()
    left = queries - centre
    right = rows - centre
    shrunk = 1 - (16 + 4 * d**0.5) * jnp.finfo(rows.dtype).eps
    lengths = jnp.where(allowed, shrunk * dot(factor, right.T**2), jnp.inf)
    bounds, places = _least(lengths + dot(-2 * factor * left, right.T), measured)
    beyond = bounds[:, -1] + shrunk * dot(left**2, factor)  # No other row is nearer than this.
    distance = jnp.where(jnp.isfinite(bounds), dot((queries[:, None] - rows[places]) ** 2, factor), jnp.inf)
    distance, places = (part[:, :count] for part in lax.sort((distance, places), num_keys=2))
    return when(~jnp.all(distance[:, -1] < beyond), by_distances, (distance, places))
