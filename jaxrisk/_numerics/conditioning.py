"""Centring and whitening that keep their digits in float32."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.linalg import dot, qr_orthonormal, qr_triangle, svd
from jaxrisk._numerics.masked import ratio

_NOISE = 30  # In units of machine precision: a relative singular value below this is a dependency.
# A replicate that keeps less than this fraction of the all-rows curvature, in some direction, has lost too many
# digits in coordinates that were chosen for all rows.
STABLE = 3e-3


@jax.jit
def anchor(x: jax.Array, weight: jax.Array) -> jax.Array:
    """For each column, the training value nearest to its mean.

    Subtracting it makes a constant column exactly 0, and unlike the mean it stays with the bulk of the rows
    when one is wild.
    """
    x, weight = lax.stop_gradient((x, weight))
    distance = jnp.where(weight[:, None] > 0, jnp.abs(x - dot(weight, x) / weight.sum()), jnp.inf)
    return jnp.take_along_axis(x, jnp.argmin(distance, axis=0)[None], 0)[0]


def subtract(x: jax.Array, origin: jax.Array) -> jax.Array:
    """`x - origin`, and exactly 0 for the anchor's equals, even if XLA fuses it with the product that made `x`."""
    difference = x - origin
    noise = jnp.abs(difference) < jnp.finfo(difference.dtype).eps / 2 * jnp.abs(origin)
    return difference - lax.stop_gradient(jnp.where(noise, difference, 0))


def centred(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns less their means, and the means. A constant column is exactly 0 on the training rows."""
    origin = anchor(x, weight)
    x = subtract(x, origin)
    shift = dot(weight, x) / weight.sum()
    return x - shift, origin + shift


def whitening(rows: jax.Array, penalty: jax.Array, shortest: bool = True) -> jax.Array:
    """`T` with `T' (rows' rows + diag(penalty)) T = I`, but for a zero column for each dependency.

    With `shortest`, solutions `T u` have the least norm, as least squares gives on rank-deficient data.
    """
    stacked = jnp.concatenate([qr_triangle(rows), jnp.diag(jnp.sqrt(lax.stop_gradient(penalty)))])
    norm = jnp.linalg.norm(stacked, axis=0)
    norm = jnp.where(norm > 0, norm, 1)
    _, values, directions = svd(stacked / norm)
    noise = _NOISE * jnp.finfo(rows.dtype).eps
    kept = values > noise * values[0]
    transform = directions.T / norm[:, None] * ratio(kept, values, 0)
    if not shortest:
        return transform
    # Rounding noise in a dependency must not involve a column of a far smaller scale.
    null = (jnp.where(jnp.abs(directions) > _NOISE * noise, directions, 0) / norm * ~kept[:, None])[::-1].T
    null = qr_orthonormal(null) * ~kept[::-1]
    return transform - dot(null, dot(null.T, transform))


@jax.custom_jvp
def row_space(rows: jax.Array) -> jax.Array:
    """Orthonormal columns that span the rows of a wide matrix. Its derivative follows the span."""
    return qr_orthonormal(rows.T)


@row_space.defjvp
def _row_space_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    span = row_space(*primals)
    left, values, right = svd(dot(primals[0], span))
    kept = values > _NOISE * jnp.finfo(span.dtype).eps * values[0]
    moved = dot(tangents[0].T, dot(left * ratio(kept, values, 0), right))
    return span, moved - dot(span, dot(span.T, moved))
