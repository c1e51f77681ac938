"""All leave-one-out fits of a linear smoother, from its one fit on all rows."""

import jax
import jax.numpy as jnp

from jaxrisk._numerics.branching import repair
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import pytree, replace
from jaxrisk.learners._base import BaseLearner, Sample
from jaxrisk.losses._regression import columns


def _refit(learner: BaseLearner, key: jax.Array, sample: Sample, row: jax.Array) -> jax.Array:
    return learner._fit(key, replace(sample, weight=sample.weight.at[row].set(0))).prediction


def _refit_errors(
    learner: BaseLearner, key: jax.Array, sample: Sample, row: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    residual = columns(sample.y) - columns(_refit(learner, key, sample, row))
    return residual[row], dot(weight.at[row].set(0), residual**2).mean()


@pytree
class Smoother:
    """Without row `i`, the residuals grow by the outer product of `left @ right[i]` and `held_out[i]`."""

    residual: jax.Array  # (n, targets), of the fit on all rows.
    held_out: jax.Array  # (n, targets): each row's residual under the fit without it.
    left: jax.Array
    right: jax.Array
    unstable: jax.Array  # Rows of leverage so near 1 that the formula has no digits left. They are refitted.

    def prediction(self, learner: BaseLearner, key: jax.Array, sample: Sample, row: jax.Array) -> jax.Array:
        """For all rows, by the fit without `row`. It must run under `vmap`."""
        residual = self.residual + dot(self.left, self.right[row])[:, None] * self.held_out[row]
        quick = sample.y - residual.at[row].set(self.held_out[row]).reshape(sample.y.shape)
        return repair(self.unstable[row], quick, _refit, learner, key, sample, row)

    def errors(
        self, learner: BaseLearner, key: jax.Array, sample: Sample, weight: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For the fit without each row: that row's residual, and the others' weighted sum of squared losses."""
        weighted = self.left.T * weight
        cross = dot(self.right, dot(weighted, self.residual))
        square = jnp.sum(dot(self.right, dot(weighted, self.left)) * self.right, axis=1)
        total = dot(weight, self.residual**2) + 2 * self.held_out * cross
        total = jnp.maximum(total + self.held_out**2 * (square - weight)[:, None], 0).mean(axis=1)

        def checked(row: jax.Array, unstable: jax.Array, quick: tuple[jax.Array, jax.Array]) -> tuple:
            return repair(unstable, quick, _refit_errors, learner, key, sample, row, weight)

        return jax.vmap(checked)(jnp.arange(len(weight)), self.unstable, (self.held_out, total))
