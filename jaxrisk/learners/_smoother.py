"""All leave-one-out fits of a linear smoother, from its one fit on all rows."""

from typing import Protocol, runtime_checkable

import chex
import jax
import jax.numpy as jnp

from jaxrisk._numerics.conditioning import PRECISE
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.span import stability_floor
from jaxrisk._pytree import Tree, pytree
from jaxrisk.learners._protocol import Sample


@pytree
class Smoother:
    """Without row `i`, the residuals grow by the outer product of `left @ right[i]` and `held_out[i]`."""

    residual: jax.Array  # (n, targets), of the fit on all rows.
    held_out: jax.Array  # (n, targets): each row's residual under the fit without it.
    left: jax.Array
    right: jax.Array
    exact: jax.Array  # False for rows of leverage so near 1 that the formula has no digits left.
    info: dict[str, jax.Array]  # Of the fit on all rows. Those that follow from it have the same.

    @staticmethod
    def of(left: jax.Array, right: jax.Array, y: jax.Array, error: jax.Array) -> "Smoother":
        """From the hat matrix `left @ right.T`, of which the share `error` is rounding."""
        chex.assert_equal_shape([left, right])
        residual, complement = y - dot(left, dot(right.T, y)), 1 - jnp.sum(left * right, axis=1)
        exact = complement > stability_floor(error)
        held_out = residual / jnp.where(exact, complement, 1)[:, None]
        return Smoother(residual, held_out, left, right, exact, {"imprecise": error > PRECISE})

    def residuals(self, row: jax.Array) -> jax.Array:
        """Of all rows, under the fit without `row`."""
        residual = self.residual + dot(self.left, self.right[row])[:, None] * self.held_out[row]
        return residual.at[row].set(self.held_out[row])

    def training_errors(self, weight: jax.Array) -> jax.Array:
        """For the fit without each row: the other rows' weighted sum of squared losses."""
        weighted = self.left.T * weight
        cross = dot(self.right, dot(weighted, self.residual))
        square = jnp.sum(dot(self.right, dot(weighted, self.left)) * self.right, axis=1)
        total = dot(weight, self.residual**2) + 2 * self.held_out * cross
        return jnp.maximum(total + self.held_out**2 * (square - weight)[:, None], 0).mean(axis=1)


@runtime_checkable
class HasSmoother(Protocol):
    def _smoother(self, state: Tree, sample: Sample) -> Smoother:
        """From the shared work on this sample."""
