"""Coordinates in which a penalised linear problem is well conditioned.

Normal equations square the condition number, which float32 cannot afford on real data. In these coordinates
the all-rows problem has the identity for its matrix, and a replicate's is close to it. A basis only
reparametrises, so it leaks nothing and has no derivative.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import subtract, whitening
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import pytree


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
        x, weight = lax.stop_gradient((subtract(x, origin), weight))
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
