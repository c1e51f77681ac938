"""The baseline that ignores `x`."""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, pytree, row_count, static
from jaxrisk.data._columns import Columns
from jaxrisk.data._labels import Classes, Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit, Tags
from jaxrisk.learners._responses import as_prediction, responses
from jaxrisk.learners._sample import Sample


@pytree
class Constant(BaseLearner):
    classes: Target = static()

    _tags = Tags(learns_from_x=False, runs_in_numpy=True)

    @property
    def _target(self) -> Target:
        return self.classes

    def _passes_on(self, columns: Columns) -> None:
        """It reads no column, so text and gaps do no harm."""

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        values = responses(sample, self.classes.classes)
        values = xp.moveaxis(values, 0, -1)
        total = sample.weight.sum()
        mean = dot(values, sample.weight) / total
        if self.classes.classes is None:  # A second pass recovers the digits that a large offset cost the first.
            mean += dot(values - mean[..., None], sample.weight) / total
        model = as_prediction(mean, self.classes.classes)
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: jax.Array, x: Tree) -> jax.Array:
        return xp.broadcast_to(model, (row_count(x), *model.shape))


def constant(classes: Classes | None = None) -> BaseLearner:
    """The baseline that ignores `x`.

    Args:
        classes: their number, or their labels; None for regression.

    Returns:
        A learner that predicts the mean of `y`, or the logarithms of the class shares, so that the majority wins. Its
        model is that one prediction.

    >>> float(constant().fit(jax.random.key(0), [0, 0], [1.0, 2.0]))
    1.5
    """
    return Constant(Target.of(classes))
