"""The baseline that ignores `x`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._inputs.labels import Target
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, pytree, row_count, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._linear import target_array


def responses(sample: Sample, classes: int | None) -> jax.Array:
    """What an averaging learner averages: the targets, or for a classifier their one-hot rows."""
    return target_array(sample.y) if classes is None else jax.nn.one_hot(sample.y, classes)


def as_prediction(mean: jax.Array, classes: int | None) -> jax.Array:
    """Class shares become logits, floored as in scikit-learn's log loss, so that they stay finite."""
    return mean if classes is None else jnp.log(jnp.maximum(mean, jnp.finfo(mean.dtype).eps))


@pytree
class Constant(BaseLearner):
    classes: Target = static()

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        values = responses(sample, self.classes.classes)
        mean = dot(jnp.moveaxis(values, 0, -1), sample.weight) / sample.weight.sum()
        return self._fitted(as_prediction(mean, self.classes.classes), sample)

    def _predict(self, model: jax.Array, x: Tree) -> jax.Array:
        return jnp.broadcast_to(model, (row_count(x), *model.shape))


def constant(classes: Any = None) -> BaseLearner:
    """The mean of `y`, or with `classes` the class shares, so that the majority wins.

    >>> float(constant().fit(jax.random.key(0), [0, 0], [1.0, 2.0]))
    1.5
    """
    return Constant(Target.of(classes))
