"""Generalised linear models: four families with a log link, and any convex loss of the user's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal

import jax
from jax.scipy import special
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.masked import weighted_sum
from jaxrisk._pytree import Tree, as_partial, is_traced, pytree, static
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter, one_of, share
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._beside import checked_column
from jaxrisk.learners.linear._exposure import Exposed
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.learners.linear._log_link import Gamma, LogLink, NegativeBinomial, Poisson, Tweedie
from jaxrisk.learners.linear._own_family import OwnFamily
from jaxrisk.losses._measure import Loss

_FAMILIES: dict[str, type[LogLink]] = {
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "negative_binomial": NegativeBinomial,
}


def _penalty_for(alpha: jax.Array, l1_ratio: jax.Array | None, sample: Sample) -> Penalty:
    strength = alpha * sample.weight.sum()
    return Penalty(strength) if l1_ratio is None else Penalty(strength * (1 - l1_ratio), strength * l1_ratio)


def _gamma_likelihood(y: jax.Array, mean: jax.Array, weight: jax.Array) -> jax.Array:
    # The shape of greatest likelihood, to within 1.5% (Minka 2002), which costs a row about 0.0001.
    excess = weighted_sum(y / mean - 1 - xp.log(y / mean), weight) / weight.sum()
    shape = (3 - excess + xp.sqrt((excess - 3) ** 2 + 24 * excess)) / (12 * excess)
    # Stirling's series, where the terms of the exact form would cancel each other's digits.
    rest = xp.where(
        shape > 20,
        xp.log(shape / (2 * xp.pi)) / 2 - 1 / (12 * shape),
        shape * (xp.log(shape) - 1) - special.gammaln(shape),
    )
    return weight.sum() * (rest - shape * excess) - weighted_sum(xp.log(y), weight)


@pytree
class Glm(LinearLearner):
    alpha: jax.Array
    family: str = static()
    shape: jax.Array | None = None
    l1_ratio: jax.Array | None = None

    _tags = LinearLearner._tags._replace(predicts_affinely=False)

    @property
    def _target(self) -> Target:
        return Target(outcome="positive" if self.family == "gamma" else "counts")

    def _family(self, sample: Sample) -> Family:
        return _FAMILIES[self.family].of(sample, sample.facts.exposure, self.shape)

    def _penalty(self, sample: Sample) -> Penalty:
        return _penalty_for(self.alpha, self.l1_ratio, sample)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return xp.exp(predict_linear(model, x))

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        if self.family == "tweedie" or self.l1_ratio is not None:
            raise ValueError("glm has no likelihood for a Tweedie family or an L1 penalty. Compare those with select.")
        y = target_array(sample.y)
        mean = fit.prediction
        parameters = self._degrees_of_freedom(sample)
        if self.family == "gamma":
            return _gamma_likelihood(y, mean, sample.weight), parameters + 1
        terms = special.xlogy(y, mean) - special.gammaln(y + 1)
        if self.shape is None:
            return weighted_sum(terms - mean, sample.weight), parameters
        size = 1 / self.shape
        terms += special.gammaln(y + 1) - xp.log(y + size) - special.betaln(y + 1, size) - y * xp.log(size)
        return weighted_sum(terms - (y + size) * xp.log1p(mean / size), sample.weight), parameters


@pytree
class OwnGlm(LinearLearner):
    alpha: jax.Array
    family: Callable[..., jax.Array]
    l1_ratio: jax.Array | None = None

    _tags = LinearLearner._tags._replace(runs_in_numpy=False)

    def _family(self, sample: Sample) -> Family:
        return OwnFamily.of(self.family, sample)

    def _penalty(self, sample: Sample) -> Penalty:
        return _penalty_for(self.alpha, self.l1_ratio, sample)


def _shape(family: object, power: ArrayLike | None, dispersion: ArrayLike | None) -> jax.Array | None:
    for name, value, owner in (("power", power, "tweedie"), ("dispersion", dispersion, "negative_binomial")):
        if value is not None and family != owner:
            raise ValueError(f"{name} is for the family {owner!r}, but the family is {family!r}.")
    if family == "negative_binomial":
        return hyperparameter(1.0 if dispersion is None else dispersion, "dispersion", positive=True)
    if family != "tweedie":
        return None
    shape = hyperparameter(1.5 if power is None else power, "power")
    if not is_traced(shape) and not 1 <= shape <= 2:
        raise ValueError(f"power must lie from 1 to 2, where the loss is convex, but it is {power!r}. Use minimize.")
    return shape


def glm(
    family: Literal["poisson", "gamma", "tweedie", "negative_binomial"] | Callable[..., jax.Array] = "poisson",
    alpha: ArrayLike | Sequence[float] = 1.0,
    *,
    l1_ratio: ArrayLike = 0.0,
    power: ArrayLike | None = None,
    dispersion: ArrayLike | None = None,
    exposure: Hashable = None,
) -> BaseLearner:
    """Minimise `sum(weight * loss) / sum(weight)`, plus a penalty that spares the intercept.

    The penalty is `sum(alpha * (l1_ratio * abs(coef) + (1 - l1_ratio) * coef**2 / 2))`.

    Args:
        family: "poisson" or "negative_binomial" for counts, "gamma" for positive amounts, or "tweedie" for amounts
            that may be 0; the loss is then half the deviance. Or your own `family(eta, y)`, which gives each row's
            loss, smooth and convex in `eta = x @ coef + intercept`. The values of a `jax.tree_util.Partial` can be
            differentiated, and batched in a `grid`.
        alpha: a number or one penalty for each feature; 0 gives maximum likelihood.
        l1_ratio: from 0 to 1. Above 0, some coefficients become exactly 0.
        power: for "tweedie", from 1 to 2: the variance goes with `mean**power`. By default 1.5.
        dispersion: for "negative_binomial": the variance is `mean + dispersion * mean**2`. By default 1.
        exposure: the name or position of a column of `x` that multiplies the mean, such as the years at risk. It is
            no feature, and the steps of a pipeline leave it alone.

    Returns:
        A learner whose model has `.coef` and `.intercept`. A named family predicts the mean, `exposure * exp(eta)`,
        and your own predicts `eta`.

    References:
        Nelder and Wedderburn (1972), "Generalized linear models".

    >>> round(float(jnp.exp(glm(alpha=0.0).fit(0, [0, 0, 1, 1], [1, 3, 5, 7]).coef[0])), 3)
    3.0
    >>> log_cosh = glm(lambda eta, y: jnp.logaddexp(eta - y, y - eta), alpha=0.0)
    >>> round(float(log_cosh.fit(0, [0, 0, 1, 1], [1, 3, 5, 7]).coef[0]), 2)
    4.0
    """
    alpha = hyperparameter(alpha, "alpha", vector=True)
    ratio = share(l1_ratio, "l1_ratio")
    ratio = None if not is_traced(ratio) and ratio == 0 else ratio
    shape = _shape(family, power, dispersion)
    if not callable(family):
        learner = Glm(alpha, one_of(family, "family", tuple(_FAMILIES)), shape, ratio)
        return learner if exposure is None else Exposed(learner, checked_column(exposure, "exposure"))
    if exposure is not None:
        raise ValueError("exposure is for the named families. In your own, make it a second column of y.")
    return OwnGlm(alpha, family if isinstance(family, Loss) else as_partial(family), ratio)
