"""Ridge regression and least squares."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._pytree import pytree
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._smoother import Path, Smoother
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._features import is_wide
from jaxrisk.learners.linear._gaussian import Gaussian, gaussian_likelihood
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.learners.linear._leave_one_out import ridge_path, ridge_smoother


@pytree
class Ridge(LinearLearner):
    alpha: jax.Array

    def _family(self, sample: Sample) -> Family:
        return Gaussian.of(sample)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(self.alpha)

    def _smoother(self, sample: Sample) -> Smoother:
        return ridge_smoother(self._regression(sample))

    def _path(self, sample: Sample) -> Path | None:
        return None if xp.ndim(self.alpha) > 1 or is_wide(sample) else ridge_path(self.alpha, sample)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        return gaussian_likelihood(fit.prediction, sample, self._degrees_of_freedom(sample))


def ridge(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + sum(alpha * coef**2)`, with a free intercept.

    Args:
        alpha: a number or one penalty for each feature; 0 gives least squares.

    Returns:
        A learner whose model has `.coef`, of shape `(features,)` or `(features, targets)`, and `.intercept`.

    References:
        Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems".

    >>> round(float(ridge(2.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    1.0
    """
    return Ridge(hyperparameter(alpha, "alpha", vector=True))
