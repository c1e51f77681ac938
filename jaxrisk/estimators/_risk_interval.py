"""Intervals for the risk of a learner, from the data that it trains on."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxrisk import plans
from jaxrisk._inputs.options import one_of, random_key, share, whole
from jaxrisk._numerics.compiling import compiled
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.estimators import _nadeau_bengio, _nested_cv
from jaxrisk.estimators._interval import t_quantile
from jaxrisk.estimators._problem import Job, Problem, checked_problem, named
from jaxrisk.estimators._replicates import Means, Replicates, delivered, scored, troubles, unless_failed
from jaxrisk.estimators._subsets import fit_on, with_sizes
from jaxrisk.learners._base import BaseLearner
from jaxrisk.losses._loss import Loss, Measure
from jaxrisk.plans._units import Units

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

    def _cautions(self) -> list[str]:
        if self.standard_error <= 1e-6 * abs(self.estimate):
            return ["The test losses do not vary, so the interval has no width. It shows nothing about the error."]
        if not self.failed and not jnp.isfinite(self.standard_error):
            return ["Too few test sets have a value for an interval. Use strata=, or more rows of positive weight."]
        return []

    def _notes(self) -> list[str]:
        return troubles(self) + self._cautions()


@pytree
class _Design:
    job: Job
    blocks: Units | None
    method: str = static()

    @property
    def count(self) -> int:
        splits = self.job.splitter.count
        if self.method == "nested_cv":
            return splits // _nested_cv.FOLDS * _nested_cv.FITS
        return splits if self.blocks is None else splits * _nadeau_bengio.BLOCKS


@partial(compiled, static_argnums=2)
def _prepare(key: jax.Array, problem: Problem, method: str) -> _Design:
    job = Job.of(key, problem)
    return _Design(job, _nadeau_bengio.blocks(job) if method == "conservative_z" else None, method)


def _replicate(design: _Design, b: jax.Array) -> Output:
    job, problem, folds = design.job, design.job.problem, None
    if design.method == "nested_cv":
        split, folds = _nested_cv.split(job, b)
    else:
        split = job.splitter(b) if design.blocks is None else _nadeau_bengio.split(job, design.blocks, b)
    _, prediction, info = fit_on(job, split, b)
    means = [scored(problem, m, prediction, split, full=False)[0] for m in problem.measures]
    losses = [None if folds is None else _nested_cv.fold_losses(job, m, prediction, folds) for m in problem.measures]
    return Output(kept=(means, losses, jnp.any(split.test * problem.test_weight > 0), info))


@compiled
def _summary(design: _Design, tally: Tally, level: Any) -> list[RiskInterval]:
    job, (all_means, all_losses, has_test, info), level = design.job, tally.kept, jnp.asarray(level, float)

    def result(means: Means, losses: Any) -> RiskInterval:
        if design.method == "nested_cv":
            centre, error, freedom = _nested_cv.estimate(job, means, losses)
        elif design.method == "corrected_t":
            centre, error, freedom = _nadeau_bengio.corrected_t(job, means)
        else:
            centre, error, freedom = _nadeau_bengio.conservative_z(means)
        centre, error = (unless_failed(value, means.failed, job.problem.drop) for value in (centre, error))
        margin = error * (-ndtri((1 - level) / 2) if freedom is None else t_quantile(level, freedom))
        return RiskInterval(
            estimate=centre,
            low=centre - margin,
            high=centre + margin,
            standard_error=error,
            level=level,
            replicates=Replicates(means.train, means.test, None, info),
            used=tally.used,
            failed=means.failed.sum(),
            undefined=jnp.sum(has_test & jnp.isnan(means.test) & ~means.failed),
            method=design.method,
        )

    return list(map(result, all_means, all_losses))


def _method_for(measure: Measure, method: str | None) -> str:
    if method is None:
        return "nested_cv" if isinstance(measure, Loss) else "conservative_z"
    if one_of(method, "method", tuple(_REPEATS)) == "nested_cv" and not isinstance(measure, Loss):
        raise ValueError('nested_cv needs a loss for each row. For a Score use method="conservative_z".')
    return method


def _planned(problem: Problem, method: str, repeats: int | None) -> Problem:
    """`problem`, whose plan is a hold-out with the user's strata and groups, with the method's own plan."""
    ids = {"strata": problem.plan.strata, "groups": problem.plan.groups}
    repeats = _REPEATS[method] if repeats is None else whole(repeats, "repeats", 2)
    if method == "nested_cv":
        plan = replace(plans.KFold(_nested_cv.FOLDS, repeats), **ids)
        return with_sizes(replace(problem, plan=plan), _nested_cv.train_units)
    problem = replace(problem, plan=replace(plans.MonteCarlo(repeats, _nadeau_bengio.TEST), **ids))
    return problem if method == "corrected_t" else with_sizes(problem, _nadeau_bengio.train_units)


def risk_interval(
    key: jax.Array,
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    method: str | None = None,
    level: float = 0.95,
    groups: Any = None,
    strata: Any = None,
    repeats: int | None = None,
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Any:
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
    key, level = random_key(key), share(level, "level")
    plan = plans.HoldOut(_nadeau_bengio.TEST, strata, groups)
    problem, labels = checked_problem(learner, x, y, loss, plan, weight, test_weight, (), on_failure)
    methods = [_method_for(measure, method) for measure in problem.measures]
    problems = {name: _planned(problem, name, repeats) for name in methods}
    pending = {}
    for name, planned in problems.items():
        measures = tuple(m for m, its in zip(problem.measures, methods, strict=True) if its == name)
        design = _prepare(key, replace(planned, measures=measures), name)
        pending[name] = _summary(design, replicate(_replicate, design, design.count, run), level)
    results = delivered(tuple(pending[name].pop(0) for name in methods), labels)
    if not is_traced(results):
        for caution in dict.fromkeys(text for result in results for text in result._cautions()):
            warn(caution)
    return named(loss, results)
