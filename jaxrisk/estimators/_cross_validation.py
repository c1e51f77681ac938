"""Hold-out, Monte-Carlo, k-fold and leave-one-out cross-validation."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk import losses, plans
from jaxrisk._inputs.options import random_key
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import count, deviation, ratio, root, weighted_mean, weighted_sum
from jaxrisk._pytree import Tree, pytree
from jaxrisk._report import Report
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._until import Until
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
from jaxrisk.losses._loss import is_one_of


@pytree
class CrossValidation(Report):
    """The result of `cross_validate`."""

    risk: jax.Array  # All test losses pooled; for a score, its mean over replicates.
    train_risk: jax.Array
    std: jax.Array  # Of `replicates.test`, ddof 1. Folds are dependent, so it gives no interval.
    monte_carlo_error: jax.Array  # The deviation of `risk` over keys; NaN if the plan cannot tell.
    per_row: jax.Array | None  # Each row's mean test loss, NaN if never tested; None for a score.
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    never_tested: jax.Array
    predictions: Tree
    models: Tree
    _echoes_training: jax.Array

    _title = "Cross-validation"
    _shown = ("risk", "train_risk", "std", "used")

    def _notes(self) -> list[str]:
        notes = troubles(self)
        if self._echoes_training:
            notes.append(
                "Leave-one-out merely repeats the training error: no prediction reacts to one row, so it cannot "
                "show overfitting. Try KFold."
            )
        return notes


@compiled
def _prepare(key: jax.Array, problem: Problem) -> tuple[Job, Any]:
    job = Job.of(key, problem)
    single_rows = isinstance(problem.plan, plans.LeaveOneOut) and job.splitter.units.plain
    shortcut = single_rows and "models" not in problem.keep
    return job, problem.learner._leave_one_out(job.shared, job.problem.sample) if shortcut else None


def _replicate(context: tuple[Job, Any], b: jax.Array) -> Output:
    job, smoother = context
    problem = job.problem
    if smoother is None:
        split, fitted = job.fit(b)
    else:
        split, fitted = (
            job.splitter(b),
            Fit(None, smoother.prediction(problem.learner, job.fit_key, problem.sample, b), {}),
        )
    means, rows = zip(
        *(scored(problem, m, fitted.prediction, split, full=False) for m in problem.measures), strict=True
    )
    predictions, model = extras(problem, fitted, split)
    return Output(
        sums=(rows, split.test, predictions), kept=(means, masses(split, problem.test_weight), fitted.info, model)
    )


@compiled
def _closed_form(context: tuple[Job, Any]) -> Tally:
    """What the replicates of leave-one-out would add up to, for a linear smoother under squared loss."""
    job, smoother = context
    problem, weight = job.problem, job.problem.test_weight
    residual, others = smoother.errors(problem.learner, job.fit_key, problem.sample, weight)
    test, ones, rest = jnp.mean(residual**2, axis=1), jnp.ones_like(weight), weight.sum() - weight
    failed = ~jnp.isfinite(test + others)
    means = Means(ratio(others, rest), jnp.where(weight > 0, test, jnp.nan), None, failed)
    times = ones * ~failed if problem.drop else ones
    rows, each = RowSums(jnp.where(times > 0, test, 0), times), len(problem.measures)
    held_out = problem.sample.y - residual.reshape(problem.sample.y.shape)
    sums = (rows,) * each, ones, (held_out, ones) if "predictions" in problem.keep else None
    return Tally(sums, (), ((means,) * each, (rest, weight), {}, None), jnp.int32(len(weight)))


def _monte_carlo_error(plan: plans.Plan, test: jax.Array, mass: jax.Array) -> jax.Array:
    """The standard error of a ratio of sums, over the plan's independent parts."""
    if isinstance(plan, plans.KFold) and plan.repeats > 1:
        test, mass = (a.reshape(plan.repeats, -1) for a in (test, mass))
        test, mass = weighted_mean(test, mass), mass.sum(axis=1)
    elif not plan._independent:
        return jnp.full((), jnp.nan, test.dtype)
    centred = jnp.where(mass > 0, test - test[jnp.argmax(mass)], 0)  # Equal values give exactly 0.
    centred, parts = mass * (centred - weighted_mean(centred, mass)), count(mass > 0)
    return root(jnp.sum(centred**2) * ratio(parts, parts - 1)) / mass.sum()


@compiled
def _summary(context: tuple[Job, Any], tally: Tally) -> tuple[CrossValidation, ...]:
    problem = context[0].problem
    (all_rows, tested, predictions), (all_means, (train_mass, test_mass), info, models) = (
        tally.sums,
        tally.kept,
    )
    weight, has_test = problem.test_weight, test_mass > 0

    def result(rows: RowSums | None, means: Means) -> CrossValidation:
        counts = has_value(means.test, means.failed)
        if rows is None:
            risk = mean_over_replicates(means.test, means.failed, problem.drop)
            mass = has_test, counts.astype(risk.dtype)
        else:
            risk = ratio(weighted_sum(rows.loss, weight), jnp.sum(rows.times * weight))
            risk = unless_failed(risk, means.failed, problem.drop)
            mass = jnp.where(has_test, train_mass, 0), jnp.where(counts, test_mass, 0)
        train_risk = mean_over_replicates(means.train, means.failed, problem.drop, mass[0])
        error = _monte_carlo_error(problem.plan, means.test, mass[1])
        echoes = (jnp.abs(risk - train_risk) <= 1e-5 * risk) & (risk > 0)
        return CrossValidation(
            risk=risk,
            train_risk=train_risk,
            std=unless_failed(deviation(means.test, counts), means.failed, problem.drop),
            monte_carlo_error=unless_failed(error, means.failed, problem.drop),
            per_row=None if rows is None else ratio(rows.loss, rows.times),
            replicates=Replicates(means.train, means.test, None, info),
            used=tally.used,
            failed=count(means.failed),
            undefined=count(has_test & ~counts & ~means.failed),
            never_tested=count((tested == 0) & (weight > 0)),
            predictions=mean_predictions(predictions),
            models=models,
            _echoes_training=echoes & isinstance(problem.plan, plans.LeaveOneOut),
        )

    return tuple(map(result, all_rows, all_means))


def _errors(context: tuple[Job, Any], tally: Tally) -> list[jax.Array]:
    return [result.monte_carlo_error for result in _summary(context, tally)]


def cross_validated(
    key: jax.Array, problem: Problem, run: Run, stop: Until | None = None
) -> tuple[CrossValidation, ...]:
    """`cross_validate` behind the input boundary: one result for each measure."""
    context = job, smoother = _prepare(key, problem)
    if smoother is not None and all(is_one_of(measure, losses.squared) for measure in problem.measures):
        return _summary(context, _closed_form(context))
    return _summary(context, replicate(_replicate, context, job.splitter.count, run, until=stop))


def cross_validate(
    key: jax.Array,
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    plan: plans.Plan = plans.KFold(10),
    keep: Any = (),
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    tolerance: Any = None,
    run: Run = Run(),
) -> Any:
    """The learner's mean loss on rows that it did not train on, as a `CrossValidation`.

    It estimates the risk of training on as many rows as a replicate does, so it is a little pessimistic.

    Args:
        x, y: arrays, frames or trees of them, with `n` rows.
        loss: a loss, a `Score`, or a dict of them, which gives a dict of results from the same fits.
        keep: "predictions" adds each row's mean held-out prediction; "models" adds the stacked models.
        weight, test_weight: `(n,)` importance weights for training and for the losses (default: `weight`).
        on_failure: a replicate whose loss is not finite makes the estimate "nan", or is left out ("drop").
        tolerance: with `MonteCarlo`, stop once `monte_carlo_error` is below this.

    >>> from jaxrisk import learners
    >>> result = cross_validate(jax.random.key(0), learners.constant(), [0, 0, 0], [0.0, 3.0, 6.0],
    ...                         loss=losses.absolute, plan=plans.LeaveOneOut())
    >>> result.per_row.tolist(), float(result.risk)
    ([4.5, 0.0, 4.5], 3.0)
    """
    problem, labels = checked_problem(learner, x, y, loss, plan, weight, test_weight, keep, on_failure)
    results = cross_validated(random_key(key), problem, run, until(_errors, tolerance, plan))
    return named(loss, delivered(results, labels, tolerance))
