"""Generalised linear models: Poisson and gamma regression with a log link, and any convex loss of the user's."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
from jax.scipy import special
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import weighted_sum
from jaxrisk._pytree import Tree, as_partial, pytree, static
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter, one_of
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Curvature, Family, Penalty
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.learners.linear._own_family import OwnFamily
from jaxrisk.losses._measure import Loss


def _exp(eta: jax.Array) -> jax.Array:
    """It stays finite for a wild row of weight 0."""
    return xp.exp(xp.minimum(eta, 50))


@pytree
class _LogLink(Family):
    """`y` is in units of its mean."""

    mean: jax.Array

    @classmethod
    def of(cls, sample: Sample) -> Family:
        y = target_array(sample.y)
        if y.ndim != 1:
            raise ValueError(f"glm takes one column of y, but it has shape {y.shape}.")
        mean = xp.stop_gradient(dot(sample.weight, y) / sample.weight.sum())
        return cls(y / xp.where(mean > 0, mean, 1), mean)

    def is_outside(self, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    @property
    def level(self) -> jax.Array:
        """Counts that are all 0 have the least mean that the type holds."""
        return xp.log(xp.maximum(self.mean, xp.finfo(self.mean.dtype).tiny))

    @property
    def start(self) -> jax.Array:
        return xp.log((1 + xp.stop_gradient(self.y)) / 2)[None]

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        """Traced targets could not be checked on the host."""
        is_invalid = xp.any((sample.weight > 0) & self.is_outside(sample.y))
        return nan_where(is_invalid, super().presented(model, xp.exp(linear), sample))


@pytree
class Poisson(_LogLink):
    def loss(self, eta: jax.Array) -> jax.Array:
        return xp.exp(eta[0]) - self.y * eta[0]

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        mean = _exp(eta)
        return mean - self.y, Curvature(mean[0])

    @property
    def loss_unit(self) -> jax.Array:
        return xp.where(self.mean > 0, self.mean, 1)

    def is_outside(self, y: jax.Array) -> jax.Array:
        return y < 0


@pytree
class Gamma(_LogLink):
    def loss(self, eta: jax.Array) -> jax.Array:
        return eta[0] + self.y * xp.exp(-eta[0])

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        share = self.y * _exp(-eta)
        return 1 - share, Curvature(share[0])

    def is_outside(self, y: jax.Array) -> jax.Array:
        return y <= 0


@pytree
class Glm(LinearLearner):
    alpha: jax.Array
    family: str = static()

    _tags = LinearLearner._tags._replace(predicts_affinely=False)

    @property
    def _target(self) -> Target:
        return Target(outcome="counts" if self.family == "poisson" else "positive")

    def _family(self, sample: Sample) -> Family:
        return (Poisson if self.family == "poisson" else Gamma).of(sample)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(self.alpha * sample.weight.sum())

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return xp.exp(predict_linear(model, x))

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        y = target_array(sample.y)
        mean = fit.prediction
        weight = sample.weight
        parameters = self._degrees_of_freedom(sample)
        if self.family == "poisson":
            return weighted_sum(special.xlogy(y, mean) - mean - special.gammaln(y + 1), weight), parameters
        # The shape of greatest likelihood, to within 1.5% (Minka 2002), which costs a row about 0.0001.
        excess = weighted_sum(y / mean - 1 - xp.log(y / mean), weight) / weight.sum()
        shape = (3 - excess + xp.sqrt((excess - 3) ** 2 + 24 * excess)) / (12 * excess)
        # Stirling's series, where the terms of the exact form would cancel each other's digits.
        rest = xp.where(
            shape > 20,
            xp.log(shape / (2 * xp.pi)) / 2 - 1 / (12 * shape),
            shape * (xp.log(shape) - 1) - special.gammaln(shape),
        )
        return weight.sum() * (rest - shape * excess) - weighted_sum(xp.log(y), weight), parameters + 1


@pytree
class OwnGlm(LinearLearner):
    alpha: jax.Array
    family: Callable[..., jax.Array]

    _tags = LinearLearner._tags._replace(runs_in_numpy=False)

    def _family(self, sample: Sample) -> Family:
        return OwnFamily.of(self.family, sample)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(self.alpha * sample.weight.sum())


def glm(
    family: Literal["poisson", "gamma"] | Callable[..., jax.Array] = "poisson", alpha: ArrayLike | Sequence[float] = 1.0
) -> BaseLearner:
    """Minimise `sum(weight * loss) / sum(weight) + sum(alpha * coef**2) / 2`, with a free intercept.

    Args:
        family: "poisson" for counts or rates, or "gamma" for positive amounts; the loss is then half the deviance. For
            counts over unequal exposures, pass the rates as `y` and the exposures as `weight=`. Or your own
            `family(eta, y)`, which gives each row's loss, smooth and convex in `eta = x @ coef + intercept`. The
            values of a `jax.tree_util.Partial` can be differentiated, and batched in a `grid`.
        alpha: a number or one penalty for each feature; 0 gives maximum likelihood.

    Returns:
        A learner whose model has `.coef` and `.intercept`. A named family predicts the mean, `exp(eta)`, and your own
        predicts `eta`.

    References:
        Nelder and Wedderburn (1972), "Generalized linear models".

    >>> round(float(jnp.exp(glm(alpha=0.0).fit(0, [0, 0, 1, 1], [1, 3, 5, 7]).coef[0])), 3)
    3.0
    >>> log_cosh = glm(lambda eta, y: jnp.logaddexp(eta - y, y - eta), alpha=0.0)
    >>> round(float(log_cosh.fit(0, [0, 0, 1, 1], [1, 3, 5, 7]).coef[0]), 2)
    4.0
    """
    alpha = hyperparameter(alpha, "alpha", vector=True)
    if callable(family):
        return OwnGlm(alpha, family if isinstance(family, Loss) else as_partial(family))
    return Glm(alpha, one_of(family, "family", ("poisson", "gamma")))
