"""Hold-out, Monte-Carlo, k-fold and leave-one-out cross-validation."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack, overload

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import REPLICATE_CHECKS, warn_of_precision
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import count_true, ratio, safe_sqrt, weighted_mean, weighted_sum
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._options import Kept, Key, OnFailure, random_key
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Tally
from jaxrisk.engine._until import Until
from jaxrisk.estimators._leave_one_out import as_scored, left_out_tally, takes_one_fit
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.resampling._job import job_of
from jaxrisk.resampling._left_out import is_approximate, stepped
from jaxrisk.resampling._many_rows import stages
from jaxrisk.resampling._problem import (
    Losses,
    LossFunction,
    PlanOptions,
    Problem,
    check_tolerance,
    checked_problem,
)
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates, RowSums, Scores


@pytree
class CrossValidation(Report):
    """The result of `cross_validate`.

    Attributes:
        risk: all test losses pooled; for a score, its mean over replicates.
        train_risk: the same on the training rows.
        std: the deviation of `replicates.test`, ddof 1. Folds are dependent, so it gives no interval.
        monte_carlo_error: the deviation of `risk` over keys; NaN if the plan cannot tell.
        replicates: each replicate's training and test value, and what its fit reported.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
        per_row: each row's mean held-out loss, NaN if it was never tested; None for a score.
        never_tested: the number of rows that no replicate tested.
        predictions: with `keep`, each row's mean held-out prediction.
        models: with `keep`, the replicates' models, stacked along a first axis.
    """

    risk: jax.Array
    train_risk: jax.Array
    std: jax.Array
    monte_carlo_error: jax.Array
    per_row: jax.Array | None
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    never_tested: jax.Array
    predictions: Tree
    models: Tree
    _echoes_training: jax.Array
    _caption: Caption = static(default=Caption())

    _title = "Cross-validation"
    _shown = ("risk", "train_risk", "std", "used")
    _checks = (*REPLICATE_CHECKS, "echoes_training")


def _monte_carlo_error(plan: plans.Plan, scores: Scores) -> jax.Array:
    """The standard error of a ratio of sums, over the plan's independent parts."""
    xp = namespace(scores.test)
    test = scores.test
    mass = xp.where(scores.has_value(scores.test), scores.test_mass, 0)
    if isinstance(plan, plans.KFold) and plan.repeats > 1:
        test, mass = (a.reshape(plan.repeats, -1) for a in (test, mass))
        test = weighted_mean(test, mass)
        mass = mass.sum(axis=1)
    elif not plan._independent:
        return xp.full((), np.nan, test.dtype)
    centred = xp.where(mass > 0, test - test[xp.argmax(mass)], 0)  # Equal values give exactly 0.
    centred = mass * (centred - weighted_mean(centred, mass))
    parts = count_true(mass > 0)
    return scores.unless_failed(safe_sqrt(xp.sum(centred**2) * ratio(parts, parts - 1)) / mass.sum())


def _errors(plan: plans.Plan, tally: Tally) -> list[jax.Array]:
    return [scores.by_entry(partial(_monte_carlo_error, plan)) for scores in tally.kept.scores]


@on_host
def summary(plan: plans.Plan, weight: jax.Array, tally: Tally) -> list[CrossValidation]:
    def result(rows: RowSums | None, scores: Scores) -> CrossValidation:
        if rows is None:
            risk = scores.mean(scores.test)
        else:
            risk = scores.unless_failed(ratio(weighted_sum(rows.loss, weight), (rows.times * weight).sum()))
        train_risk = scores.train_risk
        echoes = (abs(risk - train_risk) <= 1e-5 * risk) & (risk > 0)
        return CrossValidation(
            risk=risk,
            train_risk=train_risk,
            std=scores.std,
            monte_carlo_error=_monte_carlo_error(plan, scores),
            per_row=None if rows is None else ratio(rows.loss, rows.times),
            models=tally.kept.model,
            _echoes_training=echoes & isinstance(plan, plans.LeaveOneOut),
            **scores.fields(tally),
            **tally.sums.fields(weight),
        )

    return [
        scores.by_entry(partial(result, rows)) for rows, scores in zip(tally.sums.rows, tally.kept.scores, strict=True)
    ]


def cross_validated(
    key: jax.Array,
    learner: BaseLearner,
    problem: Problem,
    run: Run,
    tolerance: ArrayLike | None = None,
    state: Tree = None,
) -> list[CrossValidation]:
    """`cross_validate` behind the input boundary: one result for each measure."""
    if takes_one_fit(learner, problem):
        tally = left_out_tally(key, learner, problem, run)
    elif is_approximate(problem.plan) and (found := stepped(key, learner, problem, run)):
        tally = as_scored(problem, found[1])
    else:
        score, job = stages(job_of(key, learner, problem.for_fitting(), state), problem)
        until = Until.of(Partial(_errors, problem.plan), tolerance)
        tally = replicate(score, problem.count, run, job, until=until)
    return summary(problem.plan, problem.test_weight, tally)


@overload
def cross_validate(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[PlanOptions]
) -> CrossValidation: ...
@overload
def cross_validate(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[PlanOptions]
) -> dict[Any, CrossValidation]: ...
@public
def cross_validate(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    plan: plans.Plan = plans.KFold(10),
    keep: Kept | Iterable[Kept] = (),
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    tolerance: ArrayLike | None = None,
    run: Run = Run(),
) -> CrossValidation | dict[Any, CrossValidation]:
    """The learner's mean loss on rows that it did not train on.

    It estimates the risk of training on as many rows as a replicate does, so it is a little pessimistic. For an
    interval, use `validate` or `risk_interval`.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        plan: who trains and who tests: one of `jaxrisk.plans`.
        keep: "predictions" adds each row's mean held-out prediction, and "models" the stacked models.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the estimate "nan", or is left out ("drop").
        tolerance: with `MonteCarlo`, stop once `monte_carlo_error` is below this.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `CrossValidation`, with the `.risk` and its `.replicates`.

    References:
        Stone (1974), "Cross-validatory choice and assessment of statistical predictions".

    >>> from jaxrisk import learners, losses
    >>> result = cross_validate(jax.random.key(0), learners.constant(), [0, 0, 0], [0.0, 3.0, 6.0],
    ...                         loss=losses.absolute, plan=plans.LeaveOneOut())
    >>> result.per_row.tolist(), float(result.risk)
    ([4.5, 0.0, 4.5], 3.0)
    """
    key = random_key(key)
    learner = checked_learner(learner)
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, keep, on_failure)
    check_tolerance(tolerance, plan)
    with running(run, "cross_validate", key=key, learner=learner, **problem.parts()) as run:
        results = cross_validated(key, learner, problem, run, tolerance)
    warn_of_precision(results, tolerance)
    return reported(
        loss,
        [replace(result, models=with_schema(result.models, schema)) for result in results],
        schema,
        problem.sample.y,
    )
