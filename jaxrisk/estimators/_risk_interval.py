"""Intervals for the risk of a learner, from the data that it trains on."""

from functools import partial
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import REPLICATE_CHECKS
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import on_host, special
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import fraction, one_of, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.estimators import _conservative_z, _nested_cv
from jaxrisk.estimators._moments import unit_sums
from jaxrisk.learners._protocol import BaseLearner, Fit, checked_learner
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.resampling._intervals import SPLIT_TEST, corrected_t, t_quantile
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._problem import Losses, LossFunction, Options, Problem, checked_problem, reported
from jaxrisk.resampling._scoring import Replicates, Scorer, Scores

_REPEATS = {"nested_cv": 25, "conservative_z": 15, "corrected_t": 25}


@pytree
class RiskInterval(Report):
    """The result of `risk_interval`."""

    estimate: jax.Array
    low: jax.Array
    high: jax.Array
    standard_error: jax.Array
    level: jax.Array
    replicates: Replicates  # One entry for each fit.
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    method: str = static()

    _title = "Interval for the risk"
    _shown = ("estimate", "low", "high", "standard_error", "level", "method", "used")
    _checks = (*REPLICATE_CHECKS, "constant_losses", "few_test_sets")


@deferred
def _prepare(key: jax.Array, learner: BaseLearner, problem: Problem) -> tuple[Job, jax.Array | None, jax.Array]:
    """The job; each row's group, if there are groups; and the number of rows or groups of positive weight."""
    job = Job.of(key, learner, problem)
    unit = None if problem.plan.groups is None else job.splitter.units.position
    return job, unit, jnp.sum(unit_sums(problem.test_weight, unit) > 0)


_blocks = deferred(_conservative_z.blocks)


def _score(scorer: Scorer, unit: jax.Array | None, drawn: Draw, fit: Fit) -> Output:
    extra = None if drawn.extra is None else _nested_cv.fold_losses(scorer, unit, drawn, fit)
    return Output(kept=scorer(drawn, fit).kept._replace(extra=extra))


@partial(on_host, static_argnums=0)
def _summary(
    method: str, level: jax.Array, units: jax.Array, weighted_units: jax.Array, tally: Tally
) -> list[RiskInterval]:
    def result(place: int, scores: Scores) -> RiskInterval:
        quantile = -special(tally.used).ndtri((1 - level) / 2)
        if method == "nested_cv":
            centre, error = _nested_cv.estimate(scores, tally.kept.extra[place], weighted_units)
        elif method == "conservative_z":
            centre, error = _conservative_z.estimate(scores)
        else:
            centre, error, freedom = corrected_t(scores.test, scores.has_value(scores.test), units)
            quantile = t_quantile(level, freedom)
        centre, error = scores.unless_failed(centre), scores.unless_failed(error)
        low, high = centre - quantile * error, centre + quantile * error
        return RiskInterval(centre, low, high, error, level, method=method, **scores.fields(tally))

    return [result(place, scores) for place, scores in enumerate(tally.kept.scores)]


def _intervals(
    key: jax.Array, learner: BaseLearner, problem: Problem, method: str, level: jax.Array, run: Run
) -> list[RiskInterval]:
    (job, unit, weighted_units), count, draw = _prepare(key, learner, problem.for_fitting()), problem.count, None
    if method == "nested_cv":
        draw, count = Partial(_nested_cv.draw, job.splitter), count // _nested_cv.FOLDS * _nested_cv.FITS
    elif method == "conservative_z":
        draw = Partial(_conservative_z.draw, job.splitter, _blocks(job), np.int32(count))
        count *= _conservative_z.BLOCKS
    tally = replicate(Partial(_score, Scorer.of(problem), unit), count, run, replace(job, own_draw=draw))
    return _summary(method, level, job.splitter.units.total, weighted_units, tally)


class _Options(Options, total=False):
    method: str | None
    level: float
    groups: Ids
    strata: Ids
    repeats: int | None


def _method_for(measure: Measure, method: str | None) -> str:
    if method is None:
        return "nested_cv" if isinstance(measure, Loss) else "conservative_z"
    if one_of(method, "method", tuple(_REPEATS)) == "nested_cv" and not isinstance(measure, Loss):
        raise ValueError('nested_cv needs a loss for each row. For a Score use method="conservative_z".')
    return method


def _planned(problem: Problem, method: str, repeats: int | None) -> Problem:
    """`problem`, whose plan is a hold-out with the user's strata and groups, with the method's own plan."""
    ids = {"strata": problem.plan.strata, "groups": problem.plan.groups}
    repeats = _REPEATS[method] if repeats is None else whole_number(repeats, "repeats", 2)
    if method == "nested_cv":
        plan = replace(plans.KFold(_nested_cv.FOLDS, repeats), **ids)
        return replace(problem, plan=plan).with_sizes(_nested_cv.train_units)
    problem = replace(problem, plan=replace(plans.MonteCarlo(repeats, SPLIT_TEST), **ids))
    return problem if method == "corrected_t" else problem.with_sizes(_conservative_z.train_units)


@overload
def risk_interval(
    key: jax.Array, learner: BaseLearner, x: Tree, y: Tree, *, loss: LossFunction, **options: Unpack[_Options]
) -> RiskInterval: ...
@overload
def risk_interval(
    key: jax.Array, learner: BaseLearner, x: Tree, y: Tree, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, RiskInterval]: ...
def risk_interval(
    key: jax.Array,
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: LossFunction | Losses,
    method: str | None = None,
    level: float = 0.95,
    groups: Ids = None,
    strata: Ids = None,
    repeats: int | None = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> RiskInterval | dict[Any, RiskInterval]:
    """An interval for the risk that allows for the overlap of training sets, as a `RiskInterval`.

    Args:
        method: "nested_cv" (the default for a loss; 375 fits) covers the risk of the model fitted on all
            `n` rows. "conservative_z" (the default for a `Score`; 315 fits) and "corrected_t" (25 fits)
            cover the learner's average risk over samples of 0.9 `n` rows.
        groups, strata: `(n,)` ids, as for a plan. With groups, every variance is taken over groups.
        repeats: passes of nested cross-validation (25), or random splits (15 for Z, 25 for t).

    The other arguments are those of `cross_validate`.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = risk_interval(jax.random.key(0), learners.constant(), x, jnp.sin(x), loss=losses.squared)
    >>> bool(0.3 < result.low < 0.5 < result.high < 0.8)
    True
    """
    key, level = random_key(key), fraction(level, "level")
    plan = plans.HoldOut(SPLIT_TEST, strata, groups)
    target = checked_learner(learner)._target
    problem = checked_problem(target, x, y, loss, plan, weight, test_weight, (), on_failure)[0]
    methods = [_method_for(measure, method) for measure in problem.measures]
    problems, results = {name: _planned(problem, name, repeats) for name in methods}, {}
    # Conservative Z numbers its splits by `repeats`, so more of them make another job.
    fixed = problems["conservative_z"].count if "conservative_z" in problems else None
    with running(
        run, "risk_interval", key=key, learner=learner, methods=methods, repeats=fixed, **problem.parts()
    ) as run:
        for name, planned in problems.items():
            measures = tuple(m for m, its in zip(problem.measures, methods, strict=True) if its == name)
            results[name] = _intervals(key, learner, replace(planned, measures=measures), name, level, run)
    return reported(loss, [results[name].pop(0) for name in methods])
