"""The elastic net: the lasso's solvers, or for many more features than those can hold, products with the rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import centred, lengths, nonzero
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import solve_scaled
from jaxrisk._pytree import Tree, is_traced, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter, share
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners.linear._features import checked_strength, gaussian_likelihood, is_wide
from jaxrisk.learners.linear._lasso import Lasso
from jaxrisk.learners.linear._sparse import Anchored, sparse_fit

_FEW = 128  # So many features have a small matrix of correlations, even if the rows are fewer.


def _squared(z: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.sum((z - y) ** 2, axis=0) / 2, z - y


def _by_rows(sample: Sample) -> bool:
    return is_wide(sample) and sample.source.shape[1] > _FEW


@pytree
class ElasticNet(Lasso):
    l1_ratio: jax.Array

    def _penalties(self, sample: Sample) -> tuple[jax.Array, jax.Array]:
        alpha = checked_strength(self.alpha, sample)
        return alpha * self.l1_ratio, alpha * (1 - self.l1_ratio)

    def _prepare(self, key: jax.Array, sample: Sample) -> Tree:
        return Anchored.of(sample) if _by_rows(sample) else super()._prepare(key, sample)

    def _train(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        if not _by_rows(sample):
            return super()._train(state, key, sample)
        (y, mean), shape = centred(columns(target_array(sample.y)), sample.weight), sample.y.shape
        unit, (l1, l2) = (
            nonzero(lax.stop_gradient(lengths(y, sample.weight / sample.weight.sum()))),
            self._penalties(sample),
        )
        shared = state if isinstance(state, Anchored) else None
        model, z, info, exact = sparse_fit(shared, sample, _squared, (y / unit).T, len(unit), 1, l1 / unit[:, None], l2)
        model = model.mapped(lambda part: (part * unit).reshape(part.shape[:-1] + shape[1:]), mean.reshape(shape[1:]))
        return Fit(model, (mean + z.T * unit).reshape(shape), info, exact)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The active features count as they would in a ridge regression on them (Zou and Hastie 2005)."""
        gram = plain_gram(centred(sample.features, sample.weight)[0], sample.weight / sample.weight.sum())
        ridge = jnp.diag(self._penalties(sample)[1] + 10 * jnp.finfo(gram.dtype).eps * jnp.diagonal(gram))

        def freedom(active: jax.Array) -> jax.Array:
            among = active & active[:, None]
            return jnp.trace(solve_scaled((gram + ridge) * among, gram * among, 0.0)[0])

        parameters = lax.map(freedom, columns(fit.model.coef).T != 0).sum() + fit.model.intercept.size
        return gaussian_likelihood(fit.prediction, sample, parameters)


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
    alpha, l1_ratio = hyperparameter(alpha, "alpha", vector=True), share(l1_ratio, "l1_ratio")
    return Lasso(alpha) if not is_traced(l1_ratio) and l1_ratio == 1 else ElasticNet(alpha, l1_ratio)
