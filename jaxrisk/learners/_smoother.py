"""All leave-one-out fits of a linear smoother, from its one fit on all rows."""

from typing import NamedTuple, Protocol, runtime_checkable

import chex
import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import PRECISE
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.span import stability_floor
from jaxrisk._pytree import Tree, pytree
from jaxrisk.learners._sample import Sample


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
        residual = y - dot(left, dot(right.T, y))
        complement = 1 - xp.sum(left * right, axis=1)
        exact = complement > stability_floor(error)
        held_out = residual / xp.where(exact, complement, 1)[:, None]
        return Smoother(residual, held_out, left, right, exact, {"imprecise": error > PRECISE})

    def residuals(self, row: jax.Array) -> jax.Array:
        """Of all rows, under the fit without `row`."""
        residual = self.residual + dot(self.left, self.right[row])[:, None] * self.held_out[row]
        return residual.at[row].set(self.held_out[row])

    @staticmethod
    def of_dual(inverse: jax.Array, hat: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array) -> "Smoother":
        """From the matrices that take the targets to each row's dual coefficient, and to the predictions.

        For training rows, these forms subtract no nearly equal numbers.
        """
        dual = dot(inverse, y)
        trains = weight[:, None] > 0
        eye = xp.eye(len(y), dtype=y.dtype)
        row_penalty = ratio(penalty, weight[:, None], 0)
        residual = xp.where(trains, row_penalty * dual, y - dot(hat, y))
        held_out = xp.where(trains, ratio(dual, xp.diagonal(inverse)[:, None], 0), residual)
        left = xp.where(trains, eye - row_penalty * inverse, hat)
        return Smoother(residual, held_out, left, eye, xp.ones(len(y), bool), {})

    def training_sums(self, weight: jax.Array, losses: jax.Array, slopes: jax.Array) -> jax.Array:
        """For the fit without each row: the other rows' weighted losses, to first order in the residuals.

        `losses` are those of the fit on all rows, and `slopes` their derivatives by the residuals.
        """
        change = dot(self.right, dot(self.left.T * weight, slopes)) - (weight * self.leverage)[:, None] * slopes
        return dot(weight, losses) - weight * losses + xp.sum(change * self.held_out, axis=1)

    def squared_changes(self, weight: jax.Array) -> jax.Array:
        """Likewise, the weighted sum of the other rows' squared changes, as a mean over targets."""
        square = xp.sum(dot(self.right, dot(self.left.T * weight, self.left)) * self.right, axis=1)
        return (square - weight * self.leverage**2) * xp.mean(self.held_out**2, axis=1)

    @property
    def leverage(self) -> jax.Array:
        return xp.sum(self.left * self.right, axis=1)


@runtime_checkable
class HasSmoother(Protocol):
    def _smoother(self, sample: Sample) -> Smoother: ...


class Path(NamedTuple):
    """Leave-one-out under squared loss for a family of learners, which lie along the first axis."""

    held_out: jax.Array  # (learners, n, targets)
    training_sums: jax.Array  # (learners, n)
    models: Tree  # The fits on all rows.
    exact: jax.Array  # One flag: all of it holds, and no fit has anything to report.


@runtime_checkable
class HasPath(Protocol):
    def _path(self, sample: Sample) -> Path | None:
        """Of a learner whose leaves are stacked, from one decomposition. None if it has no such way."""
