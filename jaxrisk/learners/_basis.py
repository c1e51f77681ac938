"""Coordinates in which a penalised linear problem is well conditioned.

Normal equations square the condition number, which float32 cannot afford on real data. In these coordinates
the all-rows problem has the identity for its matrix, and a replicate's is close to it. A basis only
reparametrises, so it leaks nothing and has no derivative.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.linalg import dot, orthonormal, svd, triangle
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import pytree

_NOISE = 30  # In units of machine precision: a relative singular value below this is a dependency.


@jax.jit
def anchor(x: jax.Array, weight: jax.Array) -> jax.Array:
    """For each column, the training value nearest to its mean.

    Subtracting it makes a constant column exactly 0, and unlike the mean it stays with the bulk of the rows
    when one is wild.
    """
    x, weight = lax.stop_gradient((x, weight))
    distance = jnp.where(weight[:, None] > 0, jnp.abs(x - dot(weight, x) / weight.sum()), jnp.inf)
    return jnp.take_along_axis(x, jnp.argmin(distance, axis=0)[None], 0)[0]


def less(x: jax.Array, origin: jax.Array) -> jax.Array:
    """`x - origin`, and exactly 0 for the anchor's equals, even if XLA fuses it with the product that made `x`."""
    difference = x - origin
    noise = jnp.abs(difference) < jnp.finfo(difference.dtype).eps / 2 * jnp.abs(origin)
    return difference - lax.stop_gradient(jnp.where(noise, difference, 0))


def whitening(rows: jax.Array, penalty: jax.Array, shortest: bool = True) -> jax.Array:
    """`T` with `T' (rows' rows + diag(penalty)) T = I`, but for a zero column for each dependency.

    With `shortest`, solutions `T u` have the least norm, as least squares gives on rank-deficient data.
    """
    stacked = jnp.concatenate([triangle(rows), jnp.diag(jnp.sqrt(lax.stop_gradient(penalty)))])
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
    null = orthonormal(null) * ~kept[::-1]
    return transform - dot(null, dot(null.T, transform))


@pytree
class Basis:
    """Coordinates `u`, of which the first is the intercept's: predictions are `design(x) @ u`."""

    anchor: jax.Array
    shift: jax.Array  # From the anchor to the mean.
    unit: jax.Array
    coefs: jax.Array  # `u @ coefs` are the coefficients of the features.

    @staticmethod
    @jax.jit
    def of(x: jax.Array, weight: jax.Array, penalty: jax.Array, origin: jax.Array) -> "Basis":
        x, weight = lax.stop_gradient((less(x, origin), weight))
        shift = dot(weight, x) / weight.sum()
        transform = whitening(jnp.sqrt(weight)[:, None] * (x - shift), penalty)
        return Basis(origin, shift, lax.rsqrt(weight.sum()), jnp.pad(transform.T, ((1, 0), (0, 0))))

    def design(self, x: jax.Array) -> jax.Array:
        return dot(x - self.anchor - self.shift, self.coefs.T) + self.first

    @property
    def first(self) -> jax.Array:
        return self.unit * (jnp.arange(len(self.coefs)) == 0)

    @property
    def unused(self) -> jax.Array:
        """1 for the coordinates that stand for dependencies, which nothing else pins down."""
        return (~self.coefs.any(axis=1) & (self.first == 0)).astype(self.coefs.dtype)

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coefficients and the intercept at the anchor, for `u` of shape `(outputs, coordinates)`."""
        coef = dot(u, self.coefs)
        return coef, u[:, 0] * self.unit - dot(coef, self.shift)


@jax.custom_jvp
def row_space(rows: jax.Array) -> jax.Array:
    """Orthonormal columns that span the rows of a wide matrix. Its derivative follows the span."""
    return orthonormal(rows.T)


@row_space.defjvp
def _row_space_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    span = row_space(*primals)
    left, values, right = svd(dot(primals[0], span))
    kept = values > _NOISE * jnp.finfo(span.dtype).eps * values[0]
    moved = dot(tangents[0].T, dot(left * ratio(kept, values, 0), right))
    return span, moved - dot(span, dot(span.T, moved))
