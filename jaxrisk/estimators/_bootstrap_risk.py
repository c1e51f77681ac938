"""The bootstrap estimates of risk (Efron 1983; Efron and Tibshirani 1997)."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._inputs.options import random_key
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import count, deviation, ratio, root, weighted_mean
from jaxrisk._pytree import Tree, is_traced, pytree
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._until import Until
from jaxrisk.estimators._interval import Interval, t_interval
from jaxrisk.estimators._no_information import no_information
from jaxrisk.estimators._problem import Job, Problem, checked_problem, named
from jaxrisk.estimators._replicates import (
    Means,
    Replicates,
    RowSums,
    delivered,
    extras,
    has_value,
    masses,
    mean_over_replicates,
    mean_predictions,
    scored,
    troubles,
    unless_failed,
    until,
)
from jaxrisk.learners._base import BaseLearner, Fit
from jaxrisk.losses._loss import Loss, Measure, sign

IN_BAG = 0.632  # The share of many rows that a bootstrap sample holds.


@pytree
class BootstrapRisk(Report):
    """The result of `bootstrap_risk`."""

    apparent: jax.Array  # The fit on all rows, scored on them.
    optimism: jax.Array  # The mean of `replicates.full - replicates.train`.
    corrected: jax.Array
    out_of_bag: jax.Array
    out_of_bag_optimism: jax.Array  # The mean of `replicates.test - replicates.train`.
    no_information: jax.Array
    relative_overfitting: jax.Array
    e632: jax.Array
    e632_plus: jax.Array
    monte_carlo_error: jax.Array  # The deviation of `out_of_bag` over keys. Not a sampling error.
    per_row: jax.Array | None  # Each row's mean out-of-bag loss, NaN if never tested; None for a score.
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    never_tested: jax.Array
    model: Tree  # The fit on all rows.
    predictions: Tree
    models: Tree
    _optimism_error: jax.Array
    _optimism_count: jax.Array
    _in_bag: jax.Array
    _model_converged: jax.Array

    _title = "Bootstrap estimates of risk"
    _shown = (
        *("apparent", "optimism", "corrected", "out_of_bag", "e632", "e632_plus"),
        *("no_information", "relative_overfitting", "monte_carlo_error", "used"),
    )

    @property
    def risk(self) -> jax.Array:
        """The estimate to report: .632+."""
        return self.e632_plus

    def optimism_interval(self, level: float = 0.95) -> Interval:
        """Where `optimism` would end up with endless replicates. It shows Monte-Carlo error only."""
        return t_interval(self.optimism, self._optimism_error, self._optimism_count - 1, level)

    def _cautions(self) -> list[str]:
        cautions = {
            f"With such small strata or so few groups, a sample holds {self._in_bag:.2f} of the rows, not 0.632, "
            "so the .632 estimates are off. Use out_of_bag, or merge strata.": float(self._in_bag) > 0.66,
            "The fit on all rows did not converge.": not self._model_converged,
            "The fit on all rows has a loss that is not finite.": not self.failed and not math.isfinite(self.apparent),
        }
        return [text for text, applies in cautions.items() if applies]

    def _notes(self) -> list[str]:
        notes = troubles(self) + self._cautions()
        if float(self.relative_overfitting) > 0.5:
            notes.append("The learner overfits heavily, so corrected and e632 flatter it. Trust e632_plus.")
        if self.never_tested:
            notes.append(f"{self.never_tested} rows were never out of bag and are skipped. Use more replicates.")
        return notes


def e632_plus(apparent: Any, out_of_bag: Any, no_information: Any) -> tuple[jax.Array, jax.Array]:
    """.632+ and the relative overfitting, where lower is better."""
    excess, room = jnp.minimum(out_of_bag, no_information) - apparent, no_information - apparent
    # Without the tolerance, rounding alone would have a majority vote overfit completely.
    harmless = (excess <= 0) | (room <= 1e-5 * jnp.abs(no_information))
    relative = jnp.where(harmless, 0, excess / jnp.where(harmless, 1, room))
    extra = excess * (1 - IN_BAG) * IN_BAG * relative / (1 - (1 - IN_BAG) * relative)
    return (1 - IN_BAG) * apparent + IN_BAG * out_of_bag + extra, relative


def _jackknife(total: RowSums, buckets: RowSums, weight: jax.Array, used: jax.Array) -> jax.Array:
    """The deviation of the out-of-bag risk over keys, from leaving out one bucket of replicates at a time."""
    per_row, left = ratio(total.loss, total.times, 0), total.times - buckets.times
    centred = per_row - weighted_mean(per_row, weight * (total.times > 0))
    # As differences from the estimate, which float32 resolves even after a million replicates.
    shifts = weighted_mean(centred + ratio(per_row * buckets.times - buckets.loss, left, 0), weight * (left > 0))
    filled = (jnp.arange(len(shifts)) < used) & ~jnp.isnan(shifts)
    error = deviation(shifts, filled) * (count(filled) - 1) / jnp.sqrt(count(filled))
    return jnp.where(error <= 1e-7 * jnp.abs(weighted_mean(per_row, weight)), 0, error)


@compiled
def _prepare(key: jax.Array, problem: Problem) -> tuple[Job, Fit]:
    job = Job.of(key, problem)
    return job, job.fit_all()


def _replicate(job: Job, b: jax.Array) -> Output:
    problem, (split, fitted) = job.problem, job.fit(b)
    means, rows = zip(*(scored(problem, m, fitted.prediction, split, full=True) for m in problem.measures), strict=True)
    predictions, model = extras(problem, fitted, split)
    has_test = masses(split, problem.test_weight)[1] > 0
    return Output((predictions, split.test), rows, (means, has_test, fitted.info, model))


def _totals(tally: Tally) -> tuple[RowSums | None, ...]:
    return jax.tree.map(lambda buckets: dot(jnp.ones(len(buckets), buckets.dtype), buckets), tally.buckets)


def _errors(job: Job, tally: Tally) -> list[jax.Array]:
    def error(rows: RowSums | None, buckets: RowSums, means: Means) -> jax.Array:
        if rows is not None:
            value = _jackknife(rows, buckets, job.problem.test_weight, tally.used)
        else:
            counts = has_value(means.test, means.failed)
            value = deviation(means.test, counts) / root(count(counts))
        return unless_failed(value, means.failed, job.problem.drop)

    return list(map(error, _totals(tally), tally.buckets, tally.kept[0]))


@compiled
def _summary(job: Job, whole: Fit, tally: Tally) -> tuple[BootstrapRisk, ...]:
    problem, units = job.problem, job.splitter.units
    (predictions, tested), (all_means, has_test, info, models) = tally.sums, tally.kept
    y, weight = problem.sample.y, problem.test_weight
    in_bag = -jnp.expm1(units.size * jnp.log1p(-1 / jnp.maximum(units.size, 1)))

    def result(measure: Measure, rows: RowSums | None, means: Means, error: jax.Array) -> BootstrapRisk:
        def mean(values: jax.Array) -> jax.Array:
            return mean_over_replicates(values, means.failed, problem.drop)

        if isinstance(measure, Loss):
            assert rows is not None
            apparent, per_row = (
                weighted_mean(measure(whole.prediction, y), weight),
                ratio(rows.loss, rows.times),
            )
            out_of_bag = unless_failed(weighted_mean(per_row, weight * (rows.times > 0)), means.failed, problem.drop)
        else:
            apparent, per_row, out_of_bag = measure(whole.prediction, y, weight), None, mean(means.test)
        chance = no_information(job.spare_key, measure, whole.prediction, y, weight, problem.learner._target.classes)
        way = jnp.nan if measure.higher_is_better is None else sign(measure)
        plus, relative = e632_plus(way * apparent, way * out_of_bag, way * chance)
        gaps = jnp.asarray(means.full) - means.train
        counts = has_value(gaps, means.failed)
        ran = (jnp.arange(len(gaps)) < tally.used) & ~means.failed
        return BootstrapRisk(
            apparent=apparent,
            optimism=mean(gaps),
            corrected=apparent + mean(gaps),
            out_of_bag=out_of_bag,
            out_of_bag_optimism=mean(means.test - means.train),
            no_information=chance,
            relative_overfitting=relative,
            e632=(1 - IN_BAG) * apparent + IN_BAG * out_of_bag,
            e632_plus=way * plus,
            monte_carlo_error=error,
            per_row=per_row,
            replicates=Replicates(means.train, means.test, means.full, info),
            used=tally.used,
            failed=count(means.failed),
            undefined=count(ran & (~counts | has_test & jnp.isnan(means.test))),
            never_tested=count((tested == 0) & (weight > 0)),
            model=whole.model,
            predictions=mean_predictions(predictions),
            models=models,
            _optimism_error=deviation(gaps, counts) / jnp.sqrt(count(counts)),
            _optimism_count=count(counts),
            _in_bag=jnp.mean(in_bag),
            _model_converged=jnp.asarray(whole.info.get("converged", True)),
        )

    return tuple(map(result, problem.measures, _totals(tally), all_means, _errors(job, tally)))


def bootstrapped(key: jax.Array, problem: Problem, run: Run, stop: Until | None = None) -> tuple[BootstrapRisk, ...]:
    """`bootstrap_risk` behind the input boundary: one result for each measure."""
    job, whole = _prepare(key, problem)
    replicates, n = job.splitter.count, len(problem.test_weight)
    buckets = 100 if 100 <= replicates <= 2**22 // n else 50 if n <= 2**12 and replicates > 20 else 20
    return _summary(job, whole, replicate(_replicate, job, replicates, run, buckets=buckets, until=stop))


def bootstrap_risk(
    key: jax.Array,
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    plan: plans.Plan = plans.Bootstrap(1000),
    keep: Any = (),
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    tolerance: Any = None,
    run: Run = Run(),
) -> Any:
    """The apparent, optimism-corrected, out-of-bag, .632 and .632+ risks from one pass, as a `BootstrapRisk`.

    The arguments are those of `cross_validate`. `plan` is a `Bootstrap`, a `BlockBootstrap`, or an
    `Explicit` plan of bootstrap samples.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = bootstrap_risk(jax.random.key(0), learners.ridge(), x, jnp.sin(x), loss=losses.squared)
    >>> bool(result.apparent < result.e632_plus < result.out_of_bag)
    True
    """
    problem, labels = checked_problem(learner, x, y, loss, plan, weight, test_weight, keep, on_failure)
    if not (plan._is_bootstrap or isinstance(plan, plans.Explicit)):
        raise ValueError(f"bootstrap_risk needs plans.Bootstrap. For {type(plan).__name__}, use cross_validate.")
    results = delivered(bootstrapped(random_key(key), problem, run, until(_errors, tolerance, plan)), labels, tolerance)
    if not is_traced(results):
        for caution in dict.fromkeys(text for result in results for text in result._cautions()):
            warn(caution)
    return named(loss, results)
