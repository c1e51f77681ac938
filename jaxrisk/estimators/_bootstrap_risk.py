"""The bootstrap estimates of risk (Efron 1983; Efron and Tibshirani 1997)."""

from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import REPLICATE_CHECKS, flags, troubles, warn_of_precision
from jaxrisk._numerics.host import is_small, namespace, on_host, once
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import count_true, deviation, ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Count, Flag, Number, Tree, pytree, replace, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._options import Kept, Key, OnFailure, random_key
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Tally, folded
from jaxrisk.engine._until import Until
from jaxrisk.estimators._no_information import has_closed_form, no_information
from jaxrisk.estimators._overfitting import IN_BAG, SMALL_STRATA, blend, overfitting, rule, with_share
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss, Measure, sign
from jaxrisk.plans._weights import FromWeights
from jaxrisk.resampling._intervals import Interval, t_interval
from jaxrisk.resampling._job import Job, job_and_fit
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
from jaxrisk.resampling._scoring import Replicates, RowSums, Scorer, Scores


@pytree
class BootstrapRisk(Report):
    """The result of `bootstrap_risk`.

    Attributes:
        apparent: the value of the fit on all rows, scored on them.
        optimism: the mean of `replicates.full - replicates.train`.
        corrected: their sum if the model barely overfits. The more it does, the nearer this is to `out_of_bag`.
        out_of_bag_share: from 0 to 1: where `corrected` lies between that sum and `out_of_bag`.
        out_of_bag: the risk on the rows that a replicate did not draw.
        out_of_bag_optimism: the mean of `replicates.test - replicates.train`.
        no_information: the risk if predictions and targets were paired at random. NaN if the loss ignores the
            targets, as are `relative_overfitting` and `e632_plus` then.
        relative_overfitting: from 0 to 1: where `out_of_bag` lies between `apparent` and `no_information`.
        e632: `0.368 * apparent + 0.632 * out_of_bag`. In tiny strata, the share of rows that a sample holds
            takes the place of 0.632.
        e632_plus: the same, with more weight on `out_of_bag` the more the learner overfits.
        monte_carlo_error: the deviation of `out_of_bag` over keys. It is no sampling error.
        model: the fit on all rows.
        replicates: each replicate's training and test value, and what its fit reported.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
        per_row: each row's mean held-out loss, NaN if it was never tested; None for a score.
        never_tested: the number of rows that no replicate tested.
        predictions: with `keep`, each row's mean held-out prediction.
        models: with `keep`, the replicates' models, stacked along a first axis.
    """

    apparent: jax.Array
    optimism: jax.Array
    corrected: jax.Array
    out_of_bag: jax.Array
    out_of_bag_optimism: jax.Array
    no_information: jax.Array
    relative_overfitting: jax.Array
    e632: jax.Array
    e632_plus: jax.Array
    monte_carlo_error: jax.Array
    per_row: jax.Array | None
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    never_tested: jax.Array
    model: Tree
    predictions: Tree
    models: Tree
    _optimism_error: jax.Array
    _optimism_count: jax.Array
    _in_bag: jax.Array
    _flags: dict[str, jax.Array]
    _caption: Caption = static(default=Caption())
    out_of_bag_share: Number = 0.0
    _risk: jax.Array | None = None  # An older result has none, and reports .632+.
    _model_failed: Flag = False
    # The replicates in which a score is undefined: on their test rows, and on any of their parts.
    _lack_test: Count = 0
    _lack_any: Count = 0

    _flagged = "The fit on all rows"
    _title = "Bootstrap estimates of risk"
    _shown = (
        *("apparent", "optimism", "corrected", "out_of_bag", "e632", "e632_plus"),
        *("no_information", "relative_overfitting", "monte_carlo_error", "used"),
    )
    _checks = (*REPLICATE_CHECKS, *troubles("result"), "model_failed", "never_tested")

    @property
    def risk(self) -> jax.Array:
        """The estimate to report: .632+, or `corrected` for a learner that memorises and a measure without .632+."""
        return self.e632_plus if self._risk is None else self._risk

    def _notes(self) -> list[str]:
        same = [name for name in ("e632_plus", "corrected") if np.array_equal(self.risk, getattr(self, name), True)]
        source = same[0] if same else "between e632_plus and corrected"
        verdict = (
            f"Report risk = {self._cell(self.risk)}: it is {source}. Here corrected is {rule(self.out_of_bag_share)}."
        )
        return [verdict, *super()._notes()]

    @public
    def optimism_interval(self, level: float = 0.95) -> Interval:
        """Where `optimism` would end up with endless replicates. It shows Monte-Carlo error only.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        return t_interval(self.optimism, self._optimism_error, self._optimism_count - 1, level)


def e632_plus(
    apparent: jax.Array, out_of_bag: jax.Array, no_information: jax.Array, in_bag: Number = IN_BAG
) -> tuple[jax.Array, jax.Array]:
    """.632+ and the relative overfitting, where lower is better."""
    xp = namespace(apparent, out_of_bag, no_information)
    excess = xp.minimum(out_of_bag, no_information) - apparent
    room = no_information - apparent
    # Without the tolerance, rounding alone would have a majority vote overfit completely.
    harmless = (excess <= 0) | (room <= 1e-5 * abs(no_information))
    relative = xp.where(harmless, 0, excess / xp.where(harmless, 1, room))
    extra = excess * (1 - in_bag) * in_bag * relative / (1 - (1 - in_bag) * relative)
    return (1 - in_bag) * apparent + in_bag * out_of_bag + extra, relative


def _e632_fields(
    measure: Measure, apparent: jax.Array, out_of_bag: jax.Array, chance: jax.Array, in_bag: jax.Array
) -> dict[str, Any]:
    xp = namespace(apparent, out_of_bag, chance)
    in_bag = xp.where(in_bag > SMALL_STRATA, in_bag, IN_BAG)
    has_direction = measure.higher_is_better is not None
    direction = sign(measure) if has_direction else 1
    exists = has_direction & ~xp.isnan(chance)
    values = apparent, out_of_bag, xp.where(exists, chance, apparent)
    plus, relative = e632_plus(*(direction * value for value in values), in_bag)  # type: ignore[call-arg]
    return {
        "e632": (1 - in_bag) * apparent + in_bag * out_of_bag,
        "e632_plus": xp.where(exists, direction * plus, np.nan),
        "relative_overfitting": xp.where(exists, relative, np.nan),
    }


def _to_report(result: BootstrapRisk, measure: Measure, margins: Flag) -> BootstrapRisk:
    """With `corrected` and `risk`, from what this measure alone shows of the overfitting."""
    xp = namespace(result.apparent)
    found = overfitting(result, measure, margins)
    result = with_share(result, found.share)
    share = xp.where(xp.isnan(result.e632_plus), 1, found.memorised)
    return replace(result, _risk=blend(share, result.e632_plus, result.corrected))


def _bucket_count(replicates: int, n: int) -> int:
    """For the jackknife. Each divides the most that `n` rows can have, which is what the engine adds up."""
    return 100 if 100 <= replicates <= 2**22 // n else 50 if n <= 2**12 and replicates > 20 else 20


def _jackknife(buckets: RowSums, weight: jax.Array, used: jax.Array) -> jax.Array:
    """The deviation of the out-of-bag risk over keys, from leaving out one bucket of replicates at a time."""
    xp = namespace(*buckets)
    loss, times = (folded(rows, 1)[0] for rows in buckets)
    per_row = ratio(loss, times, 0)
    centred = per_row - weighted_mean(per_row, weight * (times > 0))

    def without(rows: slice) -> jax.Array:
        """Sums of differences from the estimate, which float32 resolves even after a million replicates."""
        left = times[rows] - buckets.times[:, rows]
        tested = (left > 0).astype(left.dtype)
        shift = (per_row[rows] * buckets.times[:, rows] - buckets.loss[:, rows]) / (left + (1 - tested)) + centred[rows]
        return xp.stack([matmul(part, weight[rows]) for part in (shift * tested, tested)])

    matmul = np.matmul if xp is np else dot
    count, n = buckets.times.shape
    step = 2**16 // count if xp is np else n  # NumPy is quicker on what fits in the cache.
    shifts = ratio(*sum(without(slice(first, first + step)) for first in range(0, n, step)))  # type: ignore[misc]
    filled = (xp.arange(count) < used) & ~xp.isnan(shifts)
    error = deviation(shifts, filled) * (count_true(filled) - 1) / xp.sqrt(count_true(filled))
    return xp.where(error <= 1e-7 * abs(weighted_mean(per_row, weight)), 0, error)


def _errors(weight: jax.Array, tally: Tally) -> list[jax.Array]:
    def error(buckets: RowSums | None, scores: Scores) -> jax.Array:
        if buckets is None:
            scores = scores.transposed()
            return scores.std / safe_sqrt(count_true(scores.has_value(scores.test)))
        count = _bucket_count(len(scores.test), len(weight))
        buckets = RowSums(*(folded(rows, count) for rows in buckets))
        return scores.unless_failed(_jackknife(buckets, weight, tally.used))

    return list(map(error, tally.buckets, tally.kept.scores))


def _suits_numpy(key: jax.Array, scorer: Scorer, prediction: Tree, labels: ArrayLike | None) -> bool:
    return is_small((scorer.y, prediction)) and all(has_closed_form(measure, labels) for measure in scorer.measures)


@once(_suits_numpy)
def _baselines(
    key: jax.Array, scorer: Scorer, prediction: Tree, labels: ArrayLike | None
) -> list[tuple[jax.Array, ...]]:
    """For each measure: its apparent value, and its no-information rate."""
    y = scorer.y
    weight = scorer.weight
    return [
        (
            weighted_mean(m._where(weight > 0, prediction, y), weight)
            if isinstance(m, Loss)
            else m(prediction, y, weight),
            no_information(key, m, prediction, y, weight, labels),
        )
        for m in scorer.measures
    ]


@on_host
def _summary(
    scorer: Scorer, strata_sizes: jax.Array, all_rows: Fit, margins: Flag, baselines: Tree, tally: Tally
) -> list[BootstrapRisk]:
    weight = scorer.weight
    xp = namespace(tally.used)
    sums = tally.sums._replace(rows=jax.tree.map(lambda buckets: folded(buckets, 1)[0], tally.buckets))
    in_bag = xp.mean(-xp.expm1(strata_sizes * xp.log1p(-1 / xp.maximum(strata_sizes, 1))))
    leaves = [xp.isfinite(leaf).reshape(len(weight), -1) for leaf in jax.tree.leaves(all_rows.prediction)]
    predicts = xp.all(xp.concatenate(leaves, axis=1).all(axis=1) | (weight == 0))

    def result(
        measure: Measure, rows: Tree, stacked: Scores, apparent: Tree, chance: Tree, error: Tree
    ) -> BootstrapRisk:
        scores = stacked.transposed()
        chance = xp.broadcast_to(chance, xp.shape(apparent))
        if rows is None:
            per_row = None
            out_of_bag = scores.mean(scores.test)
        else:
            per_row = ratio(rows.loss, rows.times)
            out_of_bag = scores.unless_failed(weighted_mean(per_row, weight * (rows.times > 0)))
        gaps = xp.asarray(scores.full) - scores.train
        optimism = scores.mean(gaps)
        present = scores.has_value(gaps)
        ran = (xp.arange(gaps.shape[-1]) < tally.used) & ~scores.failed
        undefined = ran & ~present | scores.undefined
        return BootstrapRisk(
            apparent=apparent,
            optimism=optimism,
            corrected=apparent + optimism,
            out_of_bag=out_of_bag,
            out_of_bag_optimism=scores.mean(scores.test - scores.train),
            no_information=chance,
            monte_carlo_error=error,
            per_row=per_row,
            model=all_rows.model,
            models=tally.kept.model,
            _optimism_error=deviation(gaps, present) / xp.sqrt(count_true(present)),
            _optimism_count=count_true(present),
            _in_bag=in_bag,
            _flags=flags(all_rows.info),
            _model_failed=~xp.isfinite(apparent) & (isinstance(measure, Loss) | xp.isinf(apparent) | ~predicts),
            _lack_test=count_true(scores.undefined),
            _lack_any=count_true(undefined),
            **_e632_fields(measure, apparent, out_of_bag, chance, in_bag),
            **stacked.fields(tally, count_true(undefined).max()),
            **sums.fields(weight),
        )

    each = zip(scorer.measures, sums.rows, tally.kept.scores, baselines, _errors(weight, tally), strict=True)
    return [
        _to_report(result(measure, rows, scores, apparent, chance, error), measure, margins)
        for measure, rows, scores, (apparent, chance), error in each
    ]


def bucket_count(n: int) -> int:
    return _bucket_count(100, n)


def summariser(job: Job, all_rows: Fit, problem: Problem) -> Callable[[Tally], list[BootstrapRisk]]:
    """From the tally of a `Scorer` to a result for each measure. What it needs compiles while the replicates run."""
    scorer = Scorer.of(problem, full=True)
    target = job.learner._target
    labels = None if target.classes is None else np.arange(target.classes)
    baselines = _baselines.begin(job.spare_key, scorer, all_rows.prediction, labels)
    return lambda tally: _summary(scorer, job.splitter.units.size, all_rows, target.margins, baselines(), tally)


def bootstrapped(
    key: jax.Array,
    learner: BaseLearner,
    problem: Problem,
    run: Run,
    tolerance: ArrayLike | None = None,
    state: Tree = None,
) -> list[BootstrapRisk]:
    """`bootstrap_risk` behind the input boundary: one result for each measure."""
    job, all_rows = job_and_fit(key, learner, problem.for_fitting(), state)
    score, job = stages(job, problem, full=True)
    summary = summariser(job, all_rows, problem)
    until = Until.of(Partial(_errors, problem.test_weight), tolerance)
    buckets = bucket_count(len(problem.test_weight))
    return summary(replicate(score, problem.count, run, job, buckets=buckets, until=until, beside=all_rows))


def check_samples(problem: Problem, method: str) -> None:
    plan = problem.plan
    if isinstance(plan, FromWeights) and not plan._is_like_bootstrap(len(problem.test_weight)):
        raise ValueError(
            f"{method} assumes a bootstrap's weights: a mean and a variance of 1, with 37% of them 0. These differ, so "
            "its corrections would be wrong. Use cross_validate."
        )
    if isinstance(plan, plans.Bootstrap) and plan.within:
        raise ValueError(
            f"{method} corrects for one level of drawing, and within=True would count the rows' noise twice. Draw "
            "whole groups, without it."
        )
    if not plan._draws_samples:
        raise ValueError(f"{method} needs plans.Bootstrap. For {type(plan).__name__}, use cross_validate.")


@overload
def bootstrap_risk(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[PlanOptions]
) -> BootstrapRisk: ...
@overload
def bootstrap_risk(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[PlanOptions]
) -> dict[Any, BootstrapRisk]: ...
@public
def bootstrap_risk(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    plan: plans.Plan = plans.Bootstrap(1000),
    keep: Kept | Iterable[Kept] = (),
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    tolerance: ArrayLike | None = None,
    run: Run = Run(),
) -> BootstrapRisk | dict[Any, BootstrapRisk]:
    """The apparent, optimism-corrected, out-of-bag, .632 and .632+ risks, from one pass of the bootstrap.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        plan: a `Bootstrap` or `Poisson`, which may have groups and strata; a `BlockBootstrap` or `Stationary`; or
            bootstrap samples of your own.
        keep: "predictions" adds each row's mean held-out prediction, and "models" the stacked models.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        tolerance: stop once `monte_carlo_error` is below this; the plan's count is then the cap.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `BootstrapRisk`, whose `.risk` is the value to report: .632+, unless that would flatter the learner.

    References:
        - Efron (1983), "Estimating the error rate of a prediction rule: improvement on cross-validation".
        - Efron and Tibshirani (1997), "Improvements on cross-validation: the .632+ bootstrap method".

    >>> from jaxrisk import learners, losses
    >>> x = np.arange(20.0)
    >>> result = bootstrap_risk(jax.random.key(0), learners.ridge(), x, np.sin(x), loss=losses.squared)
    >>> bool(result.apparent < result.e632_plus < result.out_of_bag)
    True
    """
    key = random_key(key)
    learner = checked_learner(learner)
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, keep, on_failure)
    check_samples(problem, "bootstrap_risk")
    check_tolerance(tolerance, plan)
    with running(run, "bootstrap_risk", key=key, learner=learner, **problem.parts()) as run:
        results = bootstrapped(key, learner, problem, run, tolerance)
    warn_of_precision(results, tolerance)
    model = with_schema(results[0].model, schema)
    models = with_schema(results[0].models, schema)
    return reported(loss, [replace(result, model=model, models=models) for result in results], schema, problem.sample.y)
