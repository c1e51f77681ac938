"""Poisson and gamma regression, with a log link."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import weighted_sum
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter, one_of
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample, Unshared
from jaxrisk.learners._responses import target_array
from jaxrisk.learners.linear._features import checked_strength
from jaxrisk.learners.linear._reweighted import Outcome, freedom, newton_fit, reweighted_fit
from jaxrisk.learners.linear._systems import Products, problem_of


def _exp(z: jax.Array) -> jax.Array:
    """It stays finite for a wild row of weight 0."""
    return jnp.exp(jnp.minimum(z, 50))


class _Poisson(NamedTuple):
    y: jax.Array

    def value(self, z: jax.Array, weight: jax.Array) -> jax.Array:
        return weighted_sum(jnp.exp(z[0]) - self.y * z[0], weight)

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _exp(z) - self.y, _exp(z)[None]


class _Gamma(NamedTuple):
    y: jax.Array

    def value(self, z: jax.Array, weight: jax.Array) -> jax.Array:
        return weighted_sum(z[0] + self.y * jnp.exp(-z[0]), weight)

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return 1 - self.y * _exp(-z), (self.y * _exp(-z))[None]


class _State(NamedTuple):
    shared: Products | None
    whole: Fit


@pytree
class Glm(BaseLearner):
    alpha: jax.Array
    family: str = static()

    _follows_affine = _follows_mixing = _takes_unshared = _ignores_constants = True

    @property
    def _target(self) -> Target:
        return Target(outcome="counts" if self.family == "poisson" else "positive")

    def _scaled(self, sample: Sample) -> tuple[Outcome, jax.Array, jax.Array]:
        """The targets over their mean, the penalty that goes with those, and the mean."""
        y, total = target_array(sample.y), sample.weight.sum()
        if y.ndim != 1:
            raise ValueError(f"glm takes one column of y, but it has shape {y.shape}.")
        mean, strength = lax.stop_gradient(dot(sample.weight, y) / total), checked_strength(self.alpha, sample) * total
        unit = jnp.where(mean > 0, mean, 1)
        return (
            (_Poisson(y / unit), strength / unit, mean)
            if self.family == "poisson"
            else (_Gamma(y / unit), strength, mean)
        )

    def _prepare(self, key: jax.Array, sample: Sample) -> _State:
        whole = self._train(None, key, sample if sample.mixing is None else sample.without_lineage())
        start = jnp.log(whole.prediction / self._scaled(sample)[2]).clip(-50, 50)
        return _State(Products.of(sample, start[None]), whole._replace(exact=None))

    def _train(self, state: _State | Unshared | None, key: jax.Array, sample: Sample) -> Fit:
        if isinstance(state, _State) and sample.whole:
            return state.whole._replace(exact=True)
        outcome, strength, mean = self._scaled(sample)
        if state is None or sample.whole:
            fit = reweighted_fit(sample, outcome, strength)
        elif isinstance(state, _State) and state.shared is not None:
            sample, products = state.shared.mixed(sample), state.shared
            fit = newton_fit(
                sample, problem_of(products, sample, outcome, strength), cast(jax.Array, state.shared.start)
            )
            fit.info["imprecise"] |= state.whole.info["imprecise"]  # Rounding costs each sample about the same.
        else:
            start = jnp.log((1 + lax.stop_gradient(outcome.y)) / 2)[None]  # type: ignore[attr-defined]
            fit = newton_fit(sample, problem_of(None, sample, outcome, strength), start)
        # Counts that are all 0 have the least mean that the type holds.
        level = jnp.log(jnp.maximum(mean, jnp.finfo(mean.dtype).tiny))
        model = fit.model.mapped(lambda part: part, level)
        invalid = jnp.any((sample.weight > 0) & (sample.y < 0 if self.family == "poisson" else sample.y <= 0))
        model, prediction = nan_where(invalid, (model, jnp.exp(fit.prediction + level)))
        return fit._replace(model=model, prediction=prediction)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return jnp.exp(predict_linear(model, x))

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        y, mean, weight = target_array(sample.y), fit.prediction, sample.weight
        parameters, special = freedom(sample, *self._scaled(sample)[:2]), jax.scipy.special
        if self.family == "poisson":
            return weighted_sum(special.xlogy(y, mean) - mean - special.gammaln(y + 1), weight), parameters
        # The shape of greatest likelihood, to within 1.5% (Minka 2002), which costs a row about 0.0001.
        excess = weighted_sum(y / mean - 1 - jnp.log(y / mean), weight) / weight.sum()
        shape = (3 - excess + jnp.sqrt((excess - 3) ** 2 + 24 * excess)) / (12 * excess)
        # Stirling's series, where the terms of the exact form would cancel each other's digits.
        rest = jnp.where(
            shape > 20,
            jnp.log(shape / (2 * jnp.pi)) / 2 - 1 / (12 * shape),
            shape * (jnp.log(shape) - 1) - special.gammaln(shape),
        )
        return weight.sum() * (rest - shape * excess) - weighted_sum(jnp.log(y), weight), parameters + 1


def glm(family: str = "poisson", alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * deviance) / (2 * sum(weight)) + sum(alpha * coef**2) / 2`, with a free intercept.

    Args:
        family: "poisson" for counts or rates, or "gamma" for positive amounts. For counts over unequal exposures, pass
            the rates as `y` and the exposures as `weight=`.
        alpha: a number or one penalty for each feature; 0 gives maximum likelihood.

    Returns:
        A learner that predicts the mean, `exp(x @ coef + intercept)`. Its model has `.coef` and `.intercept`.

    References:
        Nelder and Wedderburn (1972), "Generalized linear models".

    >>> round(float(jnp.exp(glm(alpha=0.0).fit(0, [0, 0, 1, 1], [1, 3, 5, 7]).coef[0])), 3)
    3.0
    """
    return Glm(hyperparameter(alpha, "alpha", vector=True), one_of(family, "family", ("poisson", "gamma")))
