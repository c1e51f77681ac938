"""Cox's proportional hazards model."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched, running_sum_within
from jaxrisk._pytree import Number, Tree, pytree, replace, static
from jaxrisk.data._columns import Column
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter, one_of
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._baseline import NO_HAZARD, Proportional
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._beside import BesideColumn, checked_column, split
from jaxrisk.learners.linear._family import Curvature, Family, Penalty
from jaxrisk.learners.linear._features import is_coarse
from jaxrisk.learners.linear._learner import LinearLearner
from jaxrisk.losses._efron import Ties
from jaxrisk.losses._survival import Hazards, RiskSets, Timeline

_LEAST_LOG = -300  # Of the baseline before the first event. It gives a risk of 0, and keeps the rows in their order.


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
class EfronHessian(CoxHessian):
    """The `l`-th event of a tie compares its row with `own + q * (at risk - own)`, where `own` is the tie's mean."""

    ties: Ties

    def _own_and_gap(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = self.ties.means(self.sets.weight * values)
        return own, self._means(values) - own

    def times(self, change: jax.Array) -> jax.Array:
        own, gap = self._own_and_gap(change)
        of_all = self.ties.sums.first * own + self.ties.sums.second * gap
        of_ties = self.sets.deaths * own + self.ties.sums.first * gap - of_all
        through_all = self.hazards.exposed_to(ratio(of_all, self.totals, 0))
        return self.of_rows * change - through_all - self.ties.shares * of_ties[..., self.ties.last]

    def coupling(self, columns: jax.Array) -> jax.Array:
        own, gap = self._own_and_gap(columns)
        mean = ratio(self.ties.sums.first, self.sets.deaths, 0)
        spread = xp.maximum(self.ties.sums.second - mean * self.ties.sums.first, 0)
        return plain_gram((own + mean * gap).T, self.sets.deaths) + plain_gram(gap.T, spread)


@pytree
class PartialLikelihood(Family):
    """Breslow's, with the rows in the order of a timeline."""

    timeline: Timeline
    strata: jax.Array | None  # In the sample's own order.
    horizon: float | None = static()
    sets: RiskSets = None  # type: ignore[assignment]  # Once it is bound to weights.

    is_by_rows = False
    least_residual = 1.0

    def bound_to(self, sample: Sample) -> tuple[Family, Sample]:
        """Rows that leave before the first event are absent."""
        order = self.timeline.order
        sets = self.timeline.risk_sets(sample.weight)
        at_risk = (running_sum_within(sets.deaths, sets.strata, reverse=True) > 0) | ~sets.deaths.any()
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

    def _counted_events(self, hazards: Hazards, totals: jax.Array) -> jax.Array:
        """Over the hazard at risk, they are the steps of the baseline."""
        return self.sets.deaths

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Any, jax.Array]:
        order = self.timeline.order
        hazards, totals = self.sets.hazards(linear[:, 0])
        cumulative = hazards.running_sum(ratio(self._counted_events(hazards, totals), totals, 0), reverse=True)
        logs = xp.log(xp.where(cumulative > 0, cumulative, 1)) - hazards.units + model.intercept[0]
        fitted = Proportional(
            Linear(model.coef[:, 0], xp.zeros_like(model.intercept[0])),
            xp.asarray(self.y[:, 0], float)[order],
            xp.where(cumulative > 0, logs, NO_HAZARD),
            self.sets.weight > 0,
            self.sets.deaths > 0,
            None if self.strata is None else self.strata[order],
        )
        prediction = fetched(linear[:, 0], self.timeline.place) - model.intercept[0]
        if self.horizon is not None:
            prediction = _by_horizon(prediction, fitted._at(self.horizon, self.strata)[0])
        return nan_where(xp.isnan(self.sets.deaths).any(), (fitted, prediction))


@pytree
class EfronLikelihood(PartialLikelihood):
    def value(self, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return (
            self.sets.loss(eta[0]) + Ties.of(self.sets, self.timeline.last, *self.sets.hazards(eta[0])).sums.logs.sum()
        )

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        hazards, totals = self.sets.hazards(eta[0])
        ties = Ties.of(self.sets, self.timeline.last, hazards, totals)
        spared = ties.shares * fetched(ties.sums.first - self.sets.deaths, ties.last)
        expected = xp.maximum(hazards.exposed_to(ratio(ties.sums.first, totals, 0)) - spared, 0)
        return (expected - self.sets.event)[None], EfronHessian(expected, hazards, totals, self.sets, ties)

    def _counted_events(self, hazards: Hazards, totals: jax.Array) -> jax.Array:
        return Ties.of(self.sets, self.timeline.last, hazards, totals).sums.first


def _by_horizon(log_ratio: jax.Array, log_baseline: jax.Array) -> jax.Array:
    return log_ratio + xp.where(log_baseline == NO_HAZARD, _LEAST_LOG, log_baseline)


@pytree
class Cox(LinearLearner):
    alpha: jax.Array
    efron: bool = static(default=False)
    # If set, it predicts the logarithm of the cumulative hazard by that time. Only `_predict` takes several.
    horizon: float | tuple[float, ...] | None = static(default=None)

    _tags = LinearLearner._tags._replace(predicts_affinely=False)

    @property
    def _target(self) -> Target:
        return Target(outcome="survival", efron=self.efron)

    def _at_horizon(self, horizon: float | tuple[float, ...]) -> "Cox":
        return replace(self, horizon=horizon)

    def _family(self, sample: Sample) -> Family:
        strata = sample.facts.strata
        family: Any = EfronLikelihood if self.efron else PartialLikelihood
        return family(sample.y, Timeline.of(sample.y[:, :2], strata), strata, self.horizon)

    def _penalty(self, sample: Sample) -> Penalty:
        return Penalty(self.alpha)

    def _predict(self, model: Any, x: Tree, strata: jax.Array | None = None) -> jax.Array:
        """It is NaN past the follow-up."""
        log_ratio = predict_linear(model if isinstance(model, Linear) else model._linear, x)
        if self.horizon is None:
            return log_ratio
        if isinstance(model, Linear):
            raise ValueError("This model was stored by an earlier release, without its baseline hazard. Fit it again.")
        each = [model._at(horizon, strata) for horizon in np.ravel(self.horizon).tolist()]
        logs = xp.stack([xp.where(is_known, _by_horizon(log_ratio, logs), xp.nan) for logs, is_known in each], axis=1)
        return logs if isinstance(self.horizon, tuple) else logs[:, 0]

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        family: Any = self._regression(sample).family
        return -family.value(fit.prediction[family.timeline.order][None], None), self._degrees_of_freedom(sample)


@pytree
class Stratified(BesideColumn):
    _argument = "strata"

    def _check(self, column: Column) -> None:
        if column.missing:
            raise ValueError(f"The strata {column.name!r} have missing values. Drop those rows, or give them a level.")

    def _told(self, sample: Sample, values: jax.Array) -> Sample:
        return sample.knowing(strata=values)

    def _completed(self, fit: Fit, sample: Sample) -> Fit:
        place = self._place(sample.described)
        column = sample.described[place]
        return fit._replace(
            model=replace(fit.model, _place=place, _levels=column.levels if column.kind == "text" else None)
        )

    def _predict(self, model: Proportional, x: Tree) -> jax.Array:
        learner: Any = self.learner
        return learner._predict(model, *split(x, model._place))

    def _one_step(self, key: jax.Array, sample: Sample) -> None:
        """A row is in the risk sets of others, so each is refitted."""


def cox(
    alpha: ArrayLike | Sequence[float] = 0.0, *, ties: Literal["breslow", "efron"] = "breslow", strata: Hashable = None
) -> BaseLearner:
    """Minimise the negative log partial likelihood, plus `sum(alpha * coef**2) / 2`.

    `y` has two columns: the time, and 1 for an event or 0 for a censored row.

    Args:
        alpha: a number or one penalty for each feature.
        ties: how the fit and its baseline treat events at one time. "efron" is R's default, and the better one if ties
            are many. It takes an event of weight 2 for two tied ones.
        strata: the name or the position of a column of `x`, each of whose levels has a baseline hazard of its own. It
            is no feature, and steps leave it alone. The concordance and the slope then compare rows within a stratum.

    Returns:
        A learner that predicts the log hazard ratio `x @ coef`. Score it with `losses.concordance`. Its model has
        `.coef` and the `.baseline` hazard, from which `jaxrisk.predict(horizon=)` gives the risk by some time.

    References:
        - Cox (1972), "Regression models and life-tables".
        - Efron (1977), "The efficiency of Cox's likelihood function for censored data".

    >>> model = cox().fit(0, [1, 0, 1, 0], [[1, 1], [2, 1], [3, 1], [4, 0]])
    >>> round(float(model.coef[0]), 3)
    0.941
    """
    learner = Cox(hyperparameter(alpha, "alpha", vector=True), one_of(ties, "ties", ("breslow", "efron")) == "efron")
    return learner if strata is None else Stratified(learner, checked_column(strata, "strata"))
