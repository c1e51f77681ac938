"""Coordinates in which a penalised linear problem is well conditioned.

Normal equations square the condition number, which float32 cannot afford on real data. In these coordinates
the all-rows problem has the identity for its matrix, and a replicate's is close to it. A basis only
reparametrises, so it leaks nothing and has no derivative.
"""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.span import Span, cleaned
from jaxrisk._pytree import pytree


@pytree
class Basis:
    """Coordinates `u`, of which the first is the intercept's: predictions are `design(x) @ u`."""

    shift: jax.Array  # From the anchor to the mean.
    unit: jax.Array
    coefs: jax.Array  # `u @ coefs` are the coefficients of the features.
    null: jax.Array  # The coordinates that move no training row.
    error: jax.Array  # The share of the design that is rounding error, in its worst direction.

    @staticmethod
    def of(x: jax.Array, weight: jax.Array, penalty: jax.Array, span: Span, reweighted: bool = False) -> "Basis":
        """`reweighted` says that the span was found under other weights on the same rows."""
        x, weight = xp.stop_gradient((x, weight))
        shift = dot(weight, x) / weight.sum()
        transform, error = span.whitening(penalty, (x, shift, weight) if reweighted else None)
        coefs = xp.pad(transform.T, ((1, 0), (0, 0)))
        return Basis(shift, xp.rsqrt(weight.sum()), coefs, xp.pad(span.null, (1, 0)), error)

    @staticmethod
    def blank(x: jax.Array) -> "Basis":
        """What a loop carries until it has found one."""
        size = x.shape[1] + 1
        zero = xp.zeros((), x.dtype)
        return Basis(xp.zeros_like(x[0]), zero, xp.zeros((size, size - 1), x.dtype), xp.zeros(size, bool), zero)

    def design(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return cleaned(dot(x - self.shift, self.coefs.T), self.null, weight) + self.first

    @property
    def first(self) -> jax.Array:
        return self.unit * (xp.arange(len(self.coefs)) == 0)

    @property
    def unused(self) -> jax.Array:
        """1 for the coordinates that stand for dependencies, which nothing else pins down."""
        return (self.null & ~self.coefs.any(axis=1)).astype(self.coefs.dtype)

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coefficients and the intercept at the anchor, for `u` of shape `(outputs, coordinates)`."""
        coef = dot(u, self.coefs)
        return coef, u[:, 0] * self.unit - dot(coef, self.shift)
