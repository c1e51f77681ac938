"""Cox's proportional hazards model."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched, running_sum
from jaxrisk._pytree import Number, pytree, replace
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, nan_where
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Curvature, Family, Penalty
from jaxrisk.learners.linear._features import is_coarse
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.losses._survival import Hazards, RiskSets, Timeline


@pytree
class CoxHessian(Curvature):
    """Each event compares its row with a weighted mean of the rows at risk, so a change in one row reaches others."""

    hazards: Hazards  # Each row's share in those means.
    totals: jax.Array  # The running sum of the weighted shares.
    sets: RiskSets

    def _means(self, values: jax.Array) -> jax.Array:
        return ratio(self.hazards.at_risk(self.sets.weight * values), self.totals, 0)

    def times(self, change: jax.Array) -> jax.Array:
        rates = ratio(self.sets.deaths, self.totals, 0)
        return self.of_rows * change - self.hazards.exposed_to(rates * self._means(change))

    def coupling(self, columns: jax.Array) -> jax.Array:
        return plain_gram(self._means(columns).T, self.sets.deaths)


@pytree
class PartialLikelihood(Family):
    """Breslow's, with the rows in the order of a timeline."""

    timeline: Timeline
    sets: RiskSets = None  # type: ignore[assignment]  # Once it is bound to weights.

    is_by_rows = False
    least_residual = 1.0

    def bound_to(self, sample: Sample) -> tuple[Family, Sample]:
        """Rows that leave before the first event are absent."""
        order = self.timeline.order
        sets = self.timeline.risk_sets(sample.weight)
        at_risk = (running_sum(sets.deaths, reverse=True) > 0) | ~sets.deaths.any()
        lineage = sample.lineage and sample.lineage.of_rows(order)
        ordered = replace(sample, x=sample.features[order], weight=xp.where(at_risk, sets.weight, 0), lineage=lineage)
        return replace(self, sets=sets), ordered

    def value(self, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return self.sets.loss(eta[0])

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        hazards, totals = self.sets.hazards(eta[0])
        expected = self.sets.expected(hazards, totals)
        return (expected - self.sets.event)[None], CoxHessian(expected, hazards, totals, self.sets)

    @property
    def flat_levels(self) -> jax.Array:
        return xp.ones((1, 1))

    def is_coarse(self, model: Linear, spread: Number) -> jax.Array:
        """Without an intercept, the predictions carry the columns' offsets, and lose digits to large ones."""
        return is_coarse(model.intercept, spread)

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        prediction = fetched(linear[:, 0], self.timeline.place) - model.intercept[0]
        model = Linear(model.coef[:, 0], xp.zeros_like(model.intercept[0]))
        return nan_where(xp.isnan(self.sets.deaths).any(), (model, prediction))


@pytree
class Cox(LinearLearner):
    alpha: jax.Array

    _tags = LinearLearner._tags._replace(predicts_affinely=False)

    @property
    def _target(self) -> Target:
        return Target(outcome="survival")

    def _family(self, sample: Sample) -> Family:
        return PartialLikelihood(sample.y, Timeline.of(sample.y))

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(self.alpha)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        timeline = Timeline.of(sample.y)
        loss = timeline.risk_sets(sample.weight).loss(fit.prediction[timeline.order])
        return -loss, self._degrees_of_freedom(sample)


def cox(alpha: ArrayLike | Sequence[float] = 0.0) -> BaseLearner:
    """Minimise the negative log partial likelihood, with Breslow's ties, plus `sum(alpha * coef**2) / 2`.

    `y` has two columns: the time, and 1 for an event or 0 for a censored row.

    Args:
        alpha: a number or one penalty for each feature.

    Returns:
        A learner that predicts the log hazard ratio `x @ coef`. Score it with `losses.concordance`.

    References:
        Cox (1972), "Regression models and life-tables".

    >>> model = cox().fit(0, [1, 0, 1, 0], [[1, 1], [2, 1], [3, 1], [4, 0]])
    >>> round(float(model.coef[0]), 3)
    0.941
    """
    return Cox(hyperparameter(alpha, "alpha", vector=True))
