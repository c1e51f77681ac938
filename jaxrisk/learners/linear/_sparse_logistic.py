"""Logistic regression with an L1 penalty."""

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._labels import Target
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners.linear._logistic_objective import odds_against, present_classes, residual_of
from jaxrisk.learners.linear._sparse import Anchored, sparse_fit


def _log_loss(z: jax.Array, target: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    y, present = target
    z, several = z if len(z) == 1 else jnp.where(present[:, None], z, -1e30), present.sum() > 1
    return jnp.where(several, jax.nn.softplus(odds_against(z, y)), 0), several * residual_of(z, y)


@pytree
class SparseLogistic(BaseLearner):
    C: jax.Array
    l1_ratio: jax.Array
    classes: Target = static()

    _follows_affine = _predicts_affinely = _ignores_constants = _shares_without_y = True

    @property
    def _target(self) -> Target:
        return self.classes

    def _prepare(self, key: jax.Array, sample: Sample) -> Anchored:
        return Anchored.of(sample)

    def _train(self, state: Anchored | None, key: jax.Array, sample: Sample) -> Fit:
        classes, strength = self.classes.classes or 2, 1 / (self.C * sample.weight.sum())
        present, (outputs, curvature) = (
            present_classes(sample.y, sample.weights, classes),
            (1, 1 / 4) if classes == 2 else (classes, 1 / 2),
        )
        penalties = strength * self.l1_ratio, strength * (1 - self.l1_ratio)
        model, z, info, exact = sparse_fit(
            state, sample, _log_loss, (sample.y, present), outputs, curvature, *penalties
        )
        sides, floor = jnp.array([-0.5, 0.5] if classes == 2 else 1.0) * present, as_prediction(1.0 * present, classes)

        def by_class(values: jax.Array) -> jax.Array:
            """An absent class follows the mean of the others, so that it stays far below the best."""
            return jnp.where(present, values * sides, jnp.sum(values * sides, axis=-1, keepdims=True) / present.sum())

        return Fit(model.mapped(by_class, floor), by_class(z.T) + floor, info, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)
