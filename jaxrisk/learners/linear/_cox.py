"""Cox's proportional hazards model."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrisk._numerics.ordered import fetched, running_sum
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.data._labels import Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.linear._features import COARSEST, checked_strength
from jaxrisk.learners.linear._reweighted import freedom, newton_fit, reweighted_fit
from jaxrisk.learners.linear._systems import Coupled, Mixed, Products, problem_of
from jaxrisk.losses._survival import RiskSets, Timeline


class _Partial(NamedTuple):
    sets: RiskSets

    def value(self, z: jax.Array, weight: jax.Array) -> jax.Array:
        return self.sets.loss(z[0])

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, Coupled]:
        hazards, totals = self.sets.hazards(z[0])
        expected = self.sets.expected(hazards, totals)[None]
        return expected - self.sets.event, Coupled(expected[None], hazards, totals, self.sets.deaths, self.sets.weight)


class _State(NamedTuple):
    timeline: Timeline
    shared: Products
    whole: Fit


def _in_order(sample: Sample, timeline: Timeline, sets: RiskSets) -> Sample:
    """Rows that leave before the first event are absent."""
    at_risk = (running_sum(sets.deaths, reverse=True) > 0) | ~sets.deaths.any()
    affine = sample.affine and sample.affine._replace(source=sample.affine.source[timeline.order])
    mixing = sample.mixing and replace(sample.mixing, source=sample.mixing.source[timeline.order])
    weight = jnp.where(at_risk, sets.weight, 0)
    return replace(sample, x=sample.features[timeline.order], weight=weight, affine=affine, mixing=mixing)


@pytree
class Cox(BaseLearner):
    alpha: jax.Array

    _follows_affine = _follows_mixing = _ignores_constants = True

    @property
    def _target(self) -> Target:
        return Target(outcome="survival")

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | None:
        whole, timeline = (
            self._train(None, key, sample if sample.mixing is None else sample.without_lineage()),
            Timeline.of(sample.y),
        )
        ordered = _in_order(sample, timeline, timeline.risk_sets(sample.weight))
        shared = Products.of(ordered, whole.prediction[None, timeline.order])
        return None if shared is None else _State(timeline, shared, whole._replace(exact=None))

    def _train(self, state: _State | None, key: jax.Array, sample: Sample) -> Fit:
        if state is not None and sample.whole:
            return state.whole._replace(exact=True)
        timeline, strength = state.timeline if state else Timeline.of(sample.y), checked_strength(self.alpha, sample)
        sets = timeline.risk_sets(sample.weight)
        sample = _in_order(sample, timeline, sets)
        if state is None:
            fit = reweighted_fit(sample, _Partial(sets), strength)
        else:
            sample = state.shared.mixed(sample)
            problem: Mixed = problem_of(state.shared, sample, _Partial(sets), strength)  # type: ignore[assignment]
            problem = problem._replace(penalty=problem.penalty.at[0, 0].set(sets.deaths.sum()))  # It has no intercept.
            fit = newton_fit(sample, problem, cast(jax.Array, state.shared.start))
        model = Linear(fit.model.coef, jnp.zeros_like(fit.model.intercept))
        prediction = fetched(fit.prediction, timeline.place) - fit.model.intercept
        model, prediction = nan_where(jnp.isnan(sets.deaths).any(), (model, prediction))
        # Without an intercept, the predictions carry the columns' offsets, and lose digits to large ones.
        coarse = jnp.finfo(prediction.dtype).eps / 4 * jnp.abs(fit.model.intercept) > COARSEST
        return Fit(model, prediction, fit.info | {"imprecise": fit.info["imprecise"] | coarse}, fit.exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        timeline = Timeline.of(sample.y)
        sets = timeline.risk_sets(sample.weight)
        parameters = freedom(_in_order(sample, timeline, sets), _Partial(sets), self.alpha)
        return -sets.loss(fit.prediction[timeline.order]), parameters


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
