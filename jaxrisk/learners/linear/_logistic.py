"""Logistic regression, for two classes or many."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import is_traced, pytree, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter, share
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._classes import Binomial, Multinomial
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.losses import log_loss


def _family_of(sample: Sample, target: Target, in_contrasts: bool) -> Family:
    classes = target.classes or 2
    return Binomial.of(sample) if classes == 2 else Multinomial.of(sample, classes, in_contrasts)


@pytree
class Logistic(LinearLearner):
    C: jax.Array
    classes: Target = static()

    @property
    def _target(self) -> Target:
        return self.classes

    def _family(self, sample: Sample) -> Family:
        return _family_of(sample, self.classes, in_contrasts=True)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(1 / self.C)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        return -dot(sample.weight, log_loss(fit.prediction, sample.y)), self._degrees_of_freedom(sample)


@pytree
class SparseLogistic(LinearLearner):
    C: jax.Array
    l1_ratio: jax.Array
    classes: Target = static()

    @property
    def _target(self) -> Target:
        return self.classes

    def _family(self, sample: Sample) -> Family:
        return _family_of(sample, self.classes, in_contrasts=False)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty((1 - self.l1_ratio) / self.C, self.l1_ratio / self.C)


def logistic(C: ArrayLike | Sequence[float] = 1.0, classes: Classes = 2, l1_ratio: ArrayLike = 0.0) -> BaseLearner:
    """Minimise `C * sum(weight * log_loss) + l1_ratio * sum(abs(coef)) + (1 - l1_ratio) * sum(coef**2) / 2`.

    Args:
        C: the inverse strength of the penalty, which spares the intercepts; `inf` has none. A number, or one for each
            feature, which then divides that feature's penalty.
        classes: their number, or their labels.
        l1_ratio: from 0 to 1. Above 0, some coefficients become exactly 0.

    Returns:
        A learner that predicts logits. Its model has `.coef` of shape `(features, classes)` and `.intercept`. With two
        classes, the difference of the two columns is scikit-learn's one. A class without training rows scores the log
        of machine precision.

    References:
        Cox (1958), "The regression analysis of binary sequences".

    >>> x, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> model = logistic().fit(jax.random.key(0), x, y)
    >>> model.labels[int(logistic().predict(model, [[2.5]]).argmax())]
    'yes'
    """
    C = hyperparameter(C, "C", positive=True, vector=True)
    l1_ratio = share(l1_ratio, "l1_ratio")
    target = Target.of_classifier(classes)
    if (not is_traced(l1_ratio) and l1_ratio == 0) or (not is_traced(C) and np.isinf(C).all()):
        return Logistic(C, target)
    return SparseLogistic(C, l1_ratio, target)
