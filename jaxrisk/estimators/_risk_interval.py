"""Intervals for the risk of a learner, from the data that it trains on."""

from functools import partial
from typing import Any, Literal, NamedTuple, Unpack, cast, get_args, overload

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS
from jaxrisk._numerics.compiling import under_trace
from jaxrisk._numerics.host import is_small, namespace, on_host, once
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Key, OnFailure, fraction, one_of, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.estimators import _conservative_z, _nested_cv, _repeated_cv, _two_stage
from jaxrisk.estimators._pooled import is_pooled, pooled_tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.plans._units import Units
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, Shape, t_quantile
from jaxrisk.resampling._job import Draw, Job, job_of
from jaxrisk.resampling._moments import unit_sums
from jaxrisk.resampling._overlap import PASSES, SPLIT_TEST, corrected_t, with_splits
from jaxrisk.resampling._problem import Losses, LossFunction, Options, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates, Scorer, Scores

Method = Literal["repeated_cv", "nested_cv", "conservative_z", "corrected_t", "two_stage"]


@pytree
class RiskInterval(Report):
    """The result of `risk_interval`.

    Attributes:
        estimate: of the risk.
        low: the lower limit.
        high: the upper one.
        standard_error: of `estimate`.
        level: of the limits.
        method: the one that was used.
        monte_carlo_error: the deviation of `estimate` over keys.
        replicates: one entry for each fit. If a score is taken over whole passes, `test` has the folds' pseudo-values.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    estimate: jax.Array
    low: jax.Array
    high: jax.Array
    standard_error: jax.Array
    level: jax.Array
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    method: Method = static()
    monte_carlo_error: jax.Array | None = None
    _shape: Shape | None = None
    _caption: Caption = static(default=Caption())
    _degrees_of_freedom: jax.Array | None = None
    _corrected: jax.Array | None = None  # For "two_stage": that of each outer sample.

    _title = "Interval for the risk"
    _shown = ("estimate", "low", "high", "standard_error", "level", "method", "used", "monte_carlo_error")
    _checks = (*SPLIT_CHECKS, "constant_losses", "few_test_sets", "heavy_tails")

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval at another level, from the same fits.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        if self._shape is None or self._degrees_of_freedom is None:
            raise ValueError("Version 0.1.0 stored only .low and .high. For another level, call risk_interval again.")
        return _limits(replace(self, replicates=None), fraction(level, "level"))


def _interval(result: RiskInterval, level: Any) -> Interval:
    shape = cast(Shape, result._shape)
    centre = result.estimate
    error = result.standard_error
    if result._corrected is not None:
        return _two_stage.interval(result._corrected, error, level)
    if result.method == "conservative_z":
        return _conservative_z.interval(shape, centre, error, level)
    return shape.interval(centre, error, t_quantile(level, cast(jax.Array, result._degrees_of_freedom)), level)


_limits = on_host(_interval)


class _Units(NamedTuple):
    of_row: jax.Array | None  # Each row's group, if there are groups.
    total: jax.Array
    weighted: jax.Array  # Those of positive weight.


@on_host
def _units_of(plan: plans.Plan, units: Units, weight: jax.Array) -> _Units:
    unit = None if plan.groups is None else units.position
    return _Units(unit, units.total, (unit_sums(weight, unit) > 0).sum(dtype=weight.dtype))


_shape_of_score = once(lambda score, y, *_: is_small(y))(_shapes.of_score)


def _score(scorer: Scorer, unit: jax.Array | None, drawn: Draw, fit: Fit) -> Output:
    extra = None if drawn.extra is None else _nested_cv.fold_losses(scorer, unit, drawn, fit)
    sums, _, kept = scorer(drawn, fit)
    return Output(sums=sums.rows, kept=kept._replace(extra=extra))


@partial(on_host, static_argnums=0)
def _summary(
    method: Method, level: jax.Array, problem: Problem, units: _Units, shapes: list[Tree], luck: jax.Array, tally: Tally
) -> list[RiskInterval]:
    xp = namespace(tally.used)
    in_passes = isinstance(problem.plan, plans.KFold)

    def result(place: int, scores: Scores) -> RiskInterval:
        measure = problem.measures[place]
        rows = tally.sums[place]
        corrected = None
        if method == "repeated_cv":
            found = _repeated_cv.estimate(measure, scores, units.weighted)
        elif method == "two_stage":
            found, corrected = _two_stage.estimate(measure, scores, problem.count)
        elif method == "nested_cv":
            found = _nested_cv.estimate(
                scores, tally.kept.extra[place], luck[place], units.weighted, measure._traits.range
            )
        elif method == "conservative_z":
            found = _conservative_z.estimate(scores, in_passes)
        else:
            found = corrected_t(
                scores.test, scores.has_value(scores.test), scores.undefined.sum(), units.total, in_passes
            )
        if rows is None:
            shape, degrees_of_freedom = shapes[place]
        else:
            weight = xp.where(rows.times > 0, problem.test_weight, 0)
            shape = _shapes.of_losses(measure, ratio(rows.loss, rows.times, 0), weight, units.of_row)
            degrees_of_freedom = np.inf
        if method == "repeated_cv":
            shape = _repeated_cv.shape_for(measure, shape)
        centre, error, noise = map(scores.unless_failed, found[:3])
        fields = {"method": method, "monte_carlo_error": noise, "_shape": shape, **scores.fields(tally)}
        fields |= {
            "_degrees_of_freedom": xp.minimum(found.degrees_of_freedom, degrees_of_freedom),
            "_corrected": corrected,
        }
        result = RiskInterval(centre, centre, centre, error, level, **fields)
        return replace(result, **_interval(result, level)._asdict())

    return [scores.by_entry(partial(result, place)) for place, scores in enumerate(tally.kept.scores)]


def _tally(job: Job, problem: Problem, unit: jax.Array | None, method: Method, count: int, run: Run) -> Tally:
    in_passes = method in ("repeated_cv", "corrected_t") and isinstance(problem.plan, plans.KFold)
    if in_passes and any(map(is_pooled, problem.measures)):
        return pooled_tally(job, problem, run)
    score = Partial(_score, Scorer.of(problem), unit)
    if method == "two_stage" and not under_trace((job, score)):
        pilot = replicate(score, problem.count + 1, replace(run, _open=None, progress=False), job)
        _two_stage.refuse_memorisers(problem.measures, problem.count, pilot)
    return replicate(score, count, run, job)


def _intervals(
    key: jax.Array, learner: BaseLearner, problem: Problem, method: Method, by_default: bool, level: jax.Array, run: Run
) -> list[RiskInterval]:
    job = job_of(key, learner, problem.for_fitting())
    units = _units_of(job.problem.plan, job.splitter.units, problem.test_weight)
    count = problem.count
    draw = None
    if method == "nested_cv":
        draw = cast(Any, Partial(_nested_cv.draw, job.splitter))
        count = count // _nested_cv.FOLDS * _nested_cv.FITS
    elif method == "two_stage":
        draw = cast(Any, Partial(_two_stage.draw, job.splitter, np.int32(count)))
        count = (count + 1) ** 2
    elif method == "conservative_z":
        draw, count = _conservative_z.draws(job, count, isinstance(problem.plan, plans.KFold))
    data = problem.sample.y, problem.test_weight, units.of_row
    shapes = [None if isinstance(m, Loss) else _shape_of_score(m, *data) for m in problem.measures]
    tally = _tally(replace(job, own_draw=draw), problem, units.of_row, method, count, run)
    luck: Any = np.zeros(len(problem.measures), np.float32)
    if method == "nested_cv" and by_default:
        luck = _nested_cv.luck(job.splitter, tally.sums, problem.test_weight)
    return _summary(method, level, replace(problem, sample=None), units, shapes, luck, tally)


class _Options(Options, total=False):
    method: Method | None
    level: float
    groups: Ids
    strata: Ids
    repeats: int | None


def _checked_method(method: Method | None, repeats: int | None, measures: tuple[Measure, ...]) -> Method:
    method = "repeated_cv" if method is None else one_of(method, "method", get_args(Method))
    for measure in measures:
        if method == "nested_cv" and not isinstance(measure, Loss):
            raise ValueError("nested_cv needs a loss for each row. For a Score, leave out method=.")
        if method == "corrected_t" and repeats is not None and measure._traits.name in ("r2", "average_precision"):
            raise ValueError(
                f"{measure._traits.name} is biased on the few test rows of a random split, by more than corrected_t "
                "allows for. Leave out repeats= or method=, and whole passes are scored."
            )
        if method == "two_stage":
            _two_stage.check_covers(measure)
    return method


def _planned(problem: Problem, method: Method, repeats: int | None) -> Problem:
    """`problem`, whose plan is a hold-out with the user's strata and groups, with the method's own plan."""
    if method == "two_stage":
        size = _two_stage.SIZE if repeats is None else whole_number(repeats, "repeats", 2, 10**4)  # It is squared.
        samples = plans.Bootstrap(size)
        samples = replace(samples, strata=problem.plan.strata, groups=problem.plan.groups)
        return replace(problem, plan=samples).with_sizes(samples._train_units)
    if method == "repeated_cv":
        return with_splits(problem, None, PASSES if repeats is None else whole_number(repeats, "repeats", 2))
    if method != "nested_cv":
        problem = with_splits(problem, repeats)
        return problem if method == "corrected_t" else _conservative_z.with_halves(problem)
    plan = plans.KFold(_nested_cv.FOLDS, _nested_cv.REPEATS if repeats is None else whole_number(repeats, "repeats", 2))
    plan = replace(plan, strata=problem.plan.strata, groups=problem.plan.groups)
    return replace(problem, plan=plan).with_sizes(_nested_cv.train_units)


@overload
def risk_interval(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[_Options]
) -> RiskInterval: ...
@overload
def risk_interval(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, RiskInterval]: ...
@public
def risk_interval(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    method: Method | None = None,
    level: float = 0.95,
    groups: Ids = None,
    strata: Ids = None,
    repeats: int | None = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> RiskInterval | dict[Any, RiskInterval]:
    """An interval for the risk that allows for the overlap of training sets.

    It keeps to the range of a built-in loss, and reaches further on the side where the losses have a long tail.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        method: the default, "repeated_cv" (200 fits), is for the risk of the model fitted on all `n` rows. So is
            "nested_cv" (1,500 fits), which is wider. "corrected_t" (200 fits) and the wider "conservative_z" (1,200
            fits) are for the learner's average risk over samples of 0.9 `n` rows. "two_stage" (40,000 fits) is the
            percentile interval of the optimism-corrected value, over an outer bootstrap. It is for the average risk
            too, is too narrow on few rows, and refuses calibration measures and learners that memorise.
        level: the confidence level, between 0 and 1.
        groups: `(n,)` ids of rows that belong together, which no split parts.
        strata: `(n,)` classes or a quantity, of which each part of a split gets its share.
        repeats: passes of "repeated_cv" (20) or of "nested_cv" (100). The other two take 20 passes of ten folds, or in
            their place this many random splits, which vary more with the key. For "two_stage", the samples at each
            stage.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `RiskInterval`, with `.estimate`, `.low` and `.high`.

    References:
        - Bates, Hastie and Tibshirani (2024), "Cross-validation: what does it estimate and how well does it do it?"
        - Nadeau and Bengio (2003), "Inference for the generalization error".
        - Noma et al. (2021), "Confidence intervals of prediction accuracy measures for multivariable prediction models
          based on the bootstrap-based optimism correction methods".

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = risk_interval(jax.random.key(0), learners.constant(), x, jnp.sin(x), loss=losses.squared)
    >>> bool(0.2 < result.low < 0.5 < result.high < 0.9)
    True
    """
    key = random_key(key)
    learner = checked_learner(learner)
    level = fraction(level, "level")
    plan = plans.Bootstrap(2, strata, groups) if method == "two_stage" else plans.HoldOut(SPLIT_TEST, strata, groups)
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, (), on_failure)
    method = _checked_method(method, repeats, problem.measures)
    planned = _planned(problem, method, repeats)
    # Conservative Z numbers its splits by `repeats`, so more of them make another job. So do folds for random splits.
    fixed = repeats if method in ("conservative_z", "two_stage") else method == "corrected_t" and repeats is None
    job = {"key": key, "learner": learner, "methods": [method] * len(problem.measures), "repeats": fixed}
    with running(run, "risk_interval", **job, **problem.parts()) as run:
        results = _intervals(key, learner, planned, method, repeats is None, level, run)
    return reported(loss, results, schema, problem.sample.y)
