"""Hold-out, Monte-Carlo, k-fold and leave-one-out cross-validation."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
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
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Kept, Key, OnFailure, random_key
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.engine._until import Until
from jaxrisk.estimators._evaluate import Evaluation, evaluated
from jaxrisk.estimators._leave_one_out import as_scored, left_out_tally, takes_one_fit
from jaxrisk.estimators._measures import positive_column, rows_and_events
from jaxrisk.estimators._subgroups import Estimate, LevelScorer, Subgroups, scores_of_level, subgroups, within
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._protocol import Fit
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._job import Draw, job_of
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
from jaxrisk.resampling._reporting import captioned, reported
from jaxrisk.resampling._scoring import Replicates, RowSums, Scorer, Scores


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
        by: with `by=`, a `Subgroups` that holds each level's `CrossValidation`.
        rows: with `by=`, the number of rows of positive weight.
        events: of those, the number in the positive one of two classes, or with an event. Else None.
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
    by: Subgroups | None = None
    rows: jax.Array | None = None
    events: jax.Array | None = None
    _of_one_model: Evaluation | None = None  # For a subgroup. NaN unless one replicate alone has tested it.

    _title = "Cross-validation"
    _shown = ("risk", "train_risk", "std", "used")
    _checks = (*REPLICATE_CHECKS, "echoes_training")

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval of the one model that has tested this subgroup, such as a centre that was left out.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`. They are NaN for a subgroup that several replicates have tested.
        """
        if self._of_one_model is None:
            raise ValueError("Folds share training rows, so they give no interval. Use validate or risk_interval.")
        return self._of_one_model.interval(level)

    def _estimates(self) -> list[Estimate]:
        limits = (np.nan, np.nan) if self._of_one_model is None else self.interval()
        return [Estimate(self._caption.text, self.risk, *limits)]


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


def _with_levels(scorer: Scorer, levels: LevelScorer, drawn: Draw, fit: Fit) -> Output:
    output = scorer(drawn, fit)
    return output._replace(kept=output.kept._replace(extra=levels(drawn, fit)))


def _of_one_model(problem: Problem, result: CrossValidation, scores: Scores, run: Run) -> Evaluation:
    """`problem` has a subgroup's weights and one measure."""
    (measure,) = problem.measures
    weight = problem.test_weight * (1 - jnp.isnan(columns(result.predictions)).any(axis=1))
    groups = problem.plan.groups
    if groups is not None:  # Within a single group, such as a centre, the rows are the units.
        is_one = jnp.all((groups == groups[jnp.argmax(weight)]) | (weight == 0))
        groups = jnp.where(is_one, jnp.arange(len(weight)), groups)
    found = evaluated(measure, jax.tree.map(jnp.nan_to_num, result.predictions), problem.sample.y, weight, groups, run)
    is_of_one = jnp.sum(scores.test_mass > 0) == 1
    return replace(
        found,
        risk=jnp.where(is_of_one, found.risk, jnp.nan),
        _trials=None if found._trials is None else found._trials * is_of_one,
    )


def _by_levels(
    key: jax.Array, learner: BaseLearner, problem: Problem, run: Run, tolerance: Any, weights: list[jax.Array]
) -> list[list[CrossValidation]]:
    """For all rows and then for each subgroup, whose `weights` these are: one result for each measure."""
    problems = [replace(problem, test_weight=weight) for weight in weights]
    if takes_one_fit(learner, problem) or is_approximate(problem.plan):  # These have no fits to share.
        return [cross_validated(key, learner, own, run) for own in (problem, *problems)]
    can_be_one = problem.plan.groups is not None or problem.count == 1 or isinstance(problem.plan, plans.Explicit)
    whole = replace(problem, keeps_predictions=problem.keeps_predictions or can_be_one)
    score = Partial(_with_levels, Scorer.of(whole), LevelScorer.of(list(map(Scorer.of, problems))))
    until = Until.of(Partial(_errors, problem.plan), tolerance)
    tally = replicate(score, problem.count, run, job_of(key, learner, problem.for_fitting()), until=until)
    found = [summary(problem.plan, problem.test_weight, tally._replace(kept=tally.kept._replace(extra=None)))]
    for place, own in enumerate(problems):
        scores = scores_of_level(tally.kept.extra, place, tally.kept.scores)
        results = summary(
            problem.plan,
            own.test_weight,
            tally._replace(kept=tally.kept._replace(scores=scores, model=None, extra=None)),
        )
        if can_be_one:
            each = zip(results, own.measures, scores, strict=True)
            results = [
                replace(r, _of_one_model=_of_one_model(replace(own, measures=(m,)), r, s, run)) for r, m, s in each
            ]
        found.append(results)
    return found if problem.keeps_predictions else [[replace(r, predictions=None) for r in own] for own in found]


def _of_rows(result: CrossValidation, rows: np.ndarray) -> CrossValidation:
    per_row, predictions = jax.tree.map(lambda leaf: leaf[np.flatnonzero(rows)], (result.per_row, result.predictions))
    return replace(result, per_row=per_row, predictions=predictions)


class _Options(PlanOptions, total=False):
    by: Ids


@overload
def cross_validate(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[_Options]
) -> CrossValidation: ...
@overload
def cross_validate(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[_Options]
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
    by: Ids = None,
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
        by: `(n,)` levels. `result.by[level]` is then the result for that subgroup's rows, from the same fits. With
            `plans.LeaveOneOut(groups=centre)` and `by=centre`, that is internal-external validation.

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
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, keep, on_failure, by=by)
    check_tolerance(tolerance, plan)
    y = problem.sample.y
    levels = subgroups(by, problem.test_weight)
    weights = [within(problem.test_weight, rows) for rows in levels.values()]
    known_by = problem.parts() | ({"by": levels} if levels else {})
    with running(run, "cross_validate", key=key, learner=learner, **known_by) as run:
        if levels:
            results, *parts = _by_levels(key, learner, problem, run, tolerance, weights)
        else:
            results = cross_validated(key, learner, problem, run, tolerance)
    warn_of_precision(results, tolerance)
    if levels:
        column = positive_column(problem.measures) if len(schema.labels or ()) == 2 else None
        counts = [
            rows_and_events(y, w, column, learner._target.outcome == "survival")
            for w in (problem.test_weight, *weights)
        ]
        parts = [
            [replace(_of_rows(result, rows), **own) for result in captioned(loss, part, schema, y)]
            for part, rows, own in zip(parts, levels.values(), counts[1:], strict=True)
        ]
        each = zip(results, zip(*parts, strict=True), strict=True)
        results = [replace(result, by=Subgroups(zip(levels, own, strict=True)), **counts[0]) for result, own in each]
    return reported(loss, [replace(result, models=with_schema(result.models, schema)) for result in results], schema, y)
