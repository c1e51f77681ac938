"""A measure corrected for overfitting, and its interval from the same replicates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk._backends import xp
from jaxrisk._numerics.compiling import awaited
from jaxrisk._numerics.host import is_small, namespace, on_host, once, special
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, Tree, pytree, replace
from jaxrisk._report import Caption, Report
from jaxrisk.data._options import fraction, one_of
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._overfitting import blend, rule, spread
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.plans._units import dense
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, Shape, simultaneous_z, t_quantile
from jaxrisk.resampling._job import Job
from jaxrisk.resampling._moments import unit_sums
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Replicates, Scorer

# The correction is itself off by about this share of its size. Without it, an AUC of few events is covered in 85%.
_DOUBT = 2 / 3
_SHARES = 400


@pytree
class Corrected(Report):
    """One measure of a `Validation`.

    Attributes:
        apparent: the value of the fit on all rows, scored on them.
        optimism: the mean of `replicates.full - replicates.train`.
        corrected: the value to report. It is their sum if the model barely overfits. The more it does, the nearer this
            is to `out_of_bag`.
        out_of_bag: the value on the rows that a refit did not see, which is a little pessimistic.
        low: the lower limit for the value that the fitted model has on new rows.
        high: the upper one.
    """

    apparent: jax.Array
    optimism: jax.Array
    corrected: jax.Array
    out_of_bag: jax.Array
    low: jax.Array
    high: jax.Array
    _risk: BootstrapRisk
    _shape: Shape
    _degrees_of_freedom: jax.Array
    _between: jax.Array | float  # See `between_strata`.

    _title = "Corrected for overfitting"
    _shown = ("apparent", "optimism", "corrected", "low", "high", "out_of_bag")
    _checks = ("heavy_tails",)

    @property
    def replicates(self) -> Replicates:
        """Each refit's value on its own sample, on the other rows and on all."""
        return self._risk.replicates

    @property
    def out_of_bag_share(self) -> Number:
        """The share of `out_of_bag` in `corrected`: that of the report, or 1 if there is no apparent value."""
        return self._risk.out_of_bag_share

    @property
    def _caption(self) -> Caption:  # type: ignore[override]
        return self._risk._caption

    def _notes(self) -> list[str]:
        return [f"The corrected value is {rule(self.out_of_bag_share)}.", *super()._notes()]

    @public
    def interval(self, level: float = 0.95, *, simultaneous: bool = False) -> Interval:
        """The interval of `low` and `high` at another level, from the same fits.

        Args:
            level: the confidence level, between 0 and 1.
            simultaneous: if True, a band that holds all entries of a vector score at once with that chance.

        Returns:
            Its `.low` and `.high`.
        """
        return _limits(one_of(simultaneous, "simultaneous", (False, True)), self, fraction(level, "level"))


def _widening(result: Corrected, level: Number) -> jax.Array:
    """From an interval for each entry to a band for all, by how the replicates' entries move together."""
    replicates = result.replicates
    values = blend(result.out_of_bag_share, replicates.full - replicates.train, replicates.test)  # type: ignore[operator]
    values = values.reshape(len(values), -1)
    deviations = ratio(values - weighted_mean(values.T, namespace(values).isfinite(values.T)), spread(values))
    return simultaneous_z(deviations, level) / special(values).ndtri((1 + level) / 2)


@partial(on_host, static_argnums=0)
def _limits(simultaneous: bool, result: Corrected, level: Number) -> Interval:
    """The error is a blend of those of the two estimates, as the corrected value is of the estimates."""
    replicates = result.replicates
    share = result.out_of_bag_share
    # A replicate's value on all rows is to that on its own as the true value is to the apparent one.
    of_optimism = spread(replicates.full - replicates.train)  # type: ignore[operator]
    # The out-of-bag values vary by a little more than their mean errs, since each rests on a third of the rows.
    noise = blend(share, of_optimism, spread(replicates.test))
    doubt = blend(share, _DOUBT * result.optimism, 0)
    error = safe_sqrt(noise**2 + doubt**2 + result._between)
    quantile = t_quantile(level, result._degrees_of_freedom) * (_widening(result, level) if simultaneous else 1)
    return result._shape.interval(result.corrected, error, quantile, level)


@once(lambda problem, per_row: is_small(problem.sample.y))
def _shapes_of(problem: Problem, per_row: list[Tree]) -> list[tuple[Shape, jax.Array]]:
    """With the degrees of freedom."""
    weight = problem.test_weight
    unit = None if problem.plan.groups is None else dense(problem.plan.groups)
    most = xp.sum(unit_sums(weight, unit) > 0, dtype=float) - 1

    def of(measure: Measure, values: jax.Array | None) -> tuple[Shape, jax.Array]:
        if values is not None:
            return _shapes.of_losses(measure, values, xp.where(xp.isnan(values), 0, weight), unit), most
        shape, degrees_of_freedom = _shapes.of_score(measure, problem.sample.y, weight, unit)
        return shape, xp.minimum(degrees_of_freedom, most)

    return list(map(of, problem.measures, per_row))


def _with_other_shares(scorer: Scorer, prediction: Tree, job: Job, b: jax.Array) -> Output:
    """Each stratum grows or shrinks by half of what its size varies by from sample to sample."""
    units = job.splitter.units
    change = jax.random.rademacher(jax.random.fold_in(job.spare_key, b), scorer.weight.shape)[units.start]
    weight = scorer.weight * (1 + change / 2 / jnp.maximum(units.size, 1) ** 0.5)
    pair = prediction, scorer.y
    return Output(
        kept=[weighted_mean(m(*pair), weight) if isinstance(m, Loss) else m(*pair, weight) for m in scorer.measures]
    )


@on_host
def _variances(values: list[jax.Array]) -> list[jax.Array]:
    return [4 * each.var(axis=0) for each in values]


def between_strata(job: Job, all_rows: Fit, problem: Problem, run: Run) -> list[Any]:
    """For each measure, the variance that strata hide by keeping their shares, such as the share of events."""
    if problem.plan.strata is None:
        return [0.0] * len(problem.measures)
    return _variances(
        replicate(Partial(_with_other_shares, Scorer.of(problem), all_rows.prediction, job), _SHARES, run).kept
    )


def corrected(risks: list[BootstrapRisk], between: list[Any], problem: Problem, level: Number) -> list[Corrected]:
    """One for each of the problem's measures."""

    def of(risk: BootstrapRisk, shape: tuple[Shape, jax.Array], between: Any) -> Corrected:
        values = risk.apparent, risk.optimism, risk.corrected, risk.out_of_bag, risk.corrected, risk.corrected
        result = Corrected(*values, replace(risk, model=None), *shape, between)
        return replace(result, **_limits(False, result, level)._asdict())

    without_x = replace(problem, sample=replace(problem.sample, x=None))
    return list(map(of, risks, awaited(_shapes_of(without_x, [risk.per_row for risk in risks])), between))
