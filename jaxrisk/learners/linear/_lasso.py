"""The lasso and the elastic net."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import centred
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import solve_scaled
from jaxrisk._numerics.span import Span
from jaxrisk._pytree import is_traced, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter, share
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._gaussian import Gaussian, gaussian_likelihood
from jaxrisk.learners.linear._learner import LinearLearner


@pytree
class Lasso(LinearLearner):
    alpha: jax.Array

    def _family(self, sample: Sample) -> Family:
        return Gaussian.of(sample)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(None, self.alpha * sample.weight.sum())

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """Active features count by their rank (Tibshirani and Taylor 2012), since copies may share a coefficient."""
        source, weight = xp.stop_gradient((sample.source, sample.weight))
        x = centred(source, weight)[0]

        def rank(active: jax.Array) -> jax.Array:
            return xp.sum(~Span.of(x * active, weight, xp.zeros((), x.dtype), source * active, None).null)

        parameters = xp.map(rank, columns(fit.model.coef).T != 0).sum() + fit.model.intercept.size
        return gaussian_likelihood(fit.prediction, sample, parameters.astype(sample.weight.dtype))


@pytree
class ElasticNet(LinearLearner):
    alpha: jax.Array
    l1_ratio: jax.Array

    def _family(self, sample: Sample) -> Family:
        return Gaussian.of(sample)

    def _penalty(self, sample: Sample) -> Penalty:
        strength = self.alpha * sample.weight.sum()
        return Penalty(strength * (1 - self.l1_ratio), strength * self.l1_ratio)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The active features count as they would in a ridge regression on them (Zou and Hastie 2005)."""
        gram = plain_gram(centred(sample.features, sample.weight)[0], sample.weight)
        ridge = xp.diag(self._penalty(sample).l2 + 10 * xp.finfo(gram.dtype).eps * xp.diagonal(gram))

        def degrees_of_freedom(active: jax.Array) -> jax.Array:
            among = active & active[:, None]
            return xp.trace(solve_scaled((gram + ridge) * among, gram * among, 0.0)[0])

        parameters = xp.map(degrees_of_freedom, columns(fit.model.coef).T != 0).sum() + fit.model.intercept.size
        return gaussian_likelihood(fit.prediction, sample, parameters)


def lasso(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) / (2 * sum(weight)) + sum(alpha * abs(coef))`, with a free intercept.

    Several columns of `y` are fitted one by one.

    Args:
        alpha: a number or one penalty for each feature.

    Returns:
        A learner whose model has `.coef`, of shape `(features,)` or `(features, targets)`, and `.intercept`.

    References:
        Tibshirani (1996), "Regression shrinkage and selection via the lasso".

    >>> round(float(lasso(1.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    0.5
    """
    return Lasso(hyperparameter(alpha, "alpha", vector=True))


def elastic_net(alpha: ArrayLike | Sequence[float] = 1.0, l1_ratio: ArrayLike = 0.5) -> BaseLearner:
    """Minimise `sum(weight * residual**2) / (2 * sum(weight))`, plus a penalty that spares the intercept.

    The penalty is `sum(alpha * (l1_ratio * abs(coef) + (1 - l1_ratio) * coef**2 / 2))`.

    Args:
        alpha: a number or one penalty for each feature.
        l1_ratio: from 0 to 1, which is the `lasso`.

    Returns:
        A learner whose model has `.coef` and `.intercept`. Several columns of `y` are fitted one by one.

    References:
        Zou and Hastie (2005), "Regularization and variable selection via the elastic net".

    >>> round(float(elastic_net(1.0, 0.5).fit(0, [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    0.7143
    """
    alpha = hyperparameter(alpha, "alpha", vector=True)
    l1_ratio = share(l1_ratio, "l1_ratio")
    return Lasso(alpha) if not is_traced(l1_ratio) and l1_ratio == 1 else ElasticNet(alpha, l1_ratio)
