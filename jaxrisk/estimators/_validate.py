"""The whole validation of a model, from one pass of the bootstrap (Harrell, Lee and Mark 1996)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import warn_or_raise
from jaxrisk._numerics import memory
from jaxrisk._numerics.compiling import awaited, shapes_of
from jaxrisk._numerics.host import on_host, once
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Flag, Tree, pytree, replace, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Key, OnFailure, fraction, random_key
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.estimators import _horizon
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk, bucket_count, check_samples, summariser
from jaxrisk.estimators._corrected import Corrected, between_strata, corrected
from jaxrisk.estimators._gauge import Gauge, without_baseline
from jaxrisk.estimators._measures import Asked
from jaxrisk.estimators._overfitting import with_share
from jaxrisk.estimators._subgroups import LevelScorer, Subgroups, scores_of_level, subgroups, within
from jaxrisk.estimators._validation import FIT_CHECKS, Validation
from jaxrisk.estimators._views import Task, View, positive_last
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._horizon import at_horizon, checked_horizon
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._terms import is_readable, numbers_of
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._forms import Kind, kind_of
from jaxrisk.resampling._job import Draw, Job, job_and_fit
from jaxrisk.resampling._problem import Problem, checked_problem
from jaxrisk.resampling._scoring import Kept, Scorer, Scores
from jaxrisk.resampling._stability import PredictionChanges, Stability, anchored, summarised

_REPLICATE_BYTES = 3_000  # Two classes have 124 points of curves, on three sets of rows, and a summary copies them.
_COEFFICIENT_BYTES = 2**30  # A model whose refits' coefficients would take more has no table of them.


class _Kept(NamedTuple):
    views: tuple[Kept, ...]
    levels: tuple[tuple[Scores, ...], ...]  # For each view, if there are subgroups.
    coefficients: jax.Array | None


@pytree
class _ReportScorer:
    """The score stage. For the last view, it also adds up the gaps to the all-rows predictions."""

    scorers: tuple[Scorer, ...]
    levels: tuple[LevelScorer, ...]
    reference: jax.Array
    kind: Kind = static()
    column: int | None = static()
    is_own: bool = static()

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        fits = [fit._replace(model=None)]
        if len(self.scorers) > 1:
            fits.append(fits[0]._replace(prediction=_horizon.as_logits(fit.prediction)))
        sums, buckets, kept = zip(
            *(score(drawn, own) for score, own in zip(self.scorers, fits, strict=True)), strict=True
        )
        prediction = anchored(fits[-1].prediction, self.kind, fits[-1], self.scorers[-1].weight, self.is_own)
        counts = ~kept[-1].scores[0].failed
        gaps = PredictionChanges.of(positive_last(prediction, self.column), self.reference, self.kind, counts)
        levels = tuple(score(drawn, own) for score, own in zip(self.levels, fits, strict=False))
        return Output((*sums[:-1], sums[-1]._replace(extra=gaps)), buckets, _Kept(kept, levels, fit.model))


class _Part(NamedTuple):
    """One view of all rows or of a subgroup."""

    view: View
    problem: Problem
    summary: Callable[[Tally], list[BootstrapRisk]]

    @staticmethod
    def of(view: View, problem: Problem, job: Job, gauge: Gauge | None) -> "_Part":
        measures = _scored(view) if gauge is None else gauge.added_to(_scored(view))
        problem = replace(problem, sample=replace(problem.sample, y=view.y), test_weight=view.weight, measures=measures)
        return _Part(view, problem, summariser(job, view.all_rows, problem))

    @property
    def scorer(self) -> Scorer:
        return Scorer.of(self.problem, full=True)

    @property
    def without_gauge(self) -> Problem:
        return replace(self.problem, measures=_scored(self.view))


def _scored(view: View) -> tuple[Measure, ...]:
    return tuple(without_baseline(view.kind, measure) for measure in view.scored)


def _tallies(tally: Tally, level: int | None) -> list[Tally]:
    """For each view, as its `Scorer` would have given it for all rows or for that level."""
    views = tally.kept.views
    if level is not None:
        each = zip(views, tally.kept.levels, strict=True)
        views = [kept._replace(scores=scores_of_level(levels, level, kept.scores)) for kept, levels in each]
    return [Tally(*parts, tally.used) for parts in zip(tally.sums, tally.buckets, views, strict=True)]


@on_host
def _with_share(risks: list[BootstrapRisk], share: jax.Array) -> list[BootstrapRisk]:
    return [with_share(risk, share) for risk in risks]


@on_host
def _stability(reference: jax.Array, scores: Scores, tally: Tally, rows: np.ndarray | None) -> Stability:
    gaps = tally.sums.extra
    if rows is not None:
        reference, gaps = jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim else leaf, (reference, gaps))
    return scores.by_entry(lambda scores: summarised(reference, gaps, scores, 1, tally))


@once(lambda learner, sample: True)
def _shrinks(learner: BaseLearner, sample: Sample) -> Flag | None:
    return learner._shrinks(sample)


def _has_coefficients(model: Tree, count: int) -> bool:
    shapes = shapes_of(model)
    return is_readable(shapes) and 4 * count * jax.eval_shape(numbers_of, shapes).size <= _COEFFICIENT_BYTES


def _kept_model(drawn: Draw, fit: Fit) -> Output:
    return Output(kept=fit.model)


def _completed(coefficients: Any, job: Job, run: Run) -> Any:
    """A checkpoint of 0.2.0 lacks those of its replicates, which are therefore fitted again."""
    lacking: Any = np.flatnonzero(np.isnan(coefficients).all(axis=1)) if run.checkpoint else []
    if not len(lacking):
        return coefficients
    again = replicate(Partial(_kept_model), int(lacking[-1]) + 1, Run(run.batch_size, run.devices), job).kept
    return np.concatenate([again, coefficients[len(again) :]])


@public
def validate(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: Asked = None,
    plan: plans.Plan = plans.Bootstrap(1000),
    level: float = 0.95,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
    by: Ids = None,
    horizon: float | None = None,
) -> Validation:
    """Fit a model, and say how well it will do: each measure corrected for overfitting and with an interval.

    A model that barely overfits gets Harrell's correction, `apparent + optimism`. That flatters any other, so the more
    it overfits, the further all values give way to the out-of-bag ones. The printed table says how far.

    Put every step that looks at the data inside the learner, tuning too: only what is refitted is corrected for.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a measure, a list or a dict of them. None takes the usual ones for the task: for two classes `auc`,
            `brier`, `log_loss`, `calibration_slope` and `calibration_intercept`.
        plan: a `Bootstrap` or `Poisson`, which may have groups and strata; a `BlockBootstrap` or `Stationary`; or
            bootstrap samples of your own.
        level: of the intervals, which are for the value that the fitted model has on new rows.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.
        by: `(n,)` levels, such as sex or centre. `result.by[level]` is then the result for that subgroup's rows, from
            the same fits.
        horizon: for `cox`, a time. The risk by then gets `auc`, `brier` and the curves of two classes. Every
            measure but `concordance` and `calibration_slope` is of that risk.

    Returns:
        A `Validation`. `result[name]` has `.apparent`, `.optimism`, `.corrected`, `.out_of_bag`, `.low` and `.high`. It
        also has the corrected `.calibration` and `.net_benefit` curves, the `.stability`, the `.model` and
        its `.coefficients`.

    References:
        - Harrell, Lee and Mark (1996), "Multivariable prognostic models".
        - Vickers and Elkin (2006), "Decision curve analysis".
        - Riley and Collins (2023), "Stability of clinical prediction models developed using statistical or machine
          learning methods".

    >>> from jaxrisk import learners
    >>> x = np.arange(60.0)
    >>> result = validate(0, learners.ridge(), x, x + 9 * np.sin(x), plan=plans.Bootstrap(200))
    >>> bool(result["r2"].low < result["r2"].corrected < result["r2"].apparent)
    True
    """
    key = random_key(key)
    learner = checked_learner(learner)
    level = fraction(level, "level")
    problem, schema = checked_problem([learner], x, y, None, plan, weight, test_weight, (), on_failure, by=by)
    check_samples(problem, "validate")
    y = problem.sample.y
    n = len(problem.test_weight)
    if horizon is not None:
        learner = at_horizon(learner, horizon := checked_horizon(horizon))
        _horizon.check_horizon(y, problem.test_weight, horizon)
    levels = subgroups(by, problem.test_weight)
    weights = [problem.test_weight, *(within(problem.test_weight, rows) for rows in levels.values())]
    what = f"Keeping the curves of {problem.count:,} replicates"
    memory.require(_REPLICATE_BYTES * problem.count * len(weights), what, "Use fewer.")
    kind = kind_of(learner, problem)
    job, all_rows = job_and_fit(key, learner, problem.for_fitting())
    task = Task.of(loss, kind, all_rows.prediction, learner._target, schema, horizon, plan)
    is_shrunk = _shrinks(learner, replace(problem.sample, x=None))
    job = replace(job, keeps_coefficients=is_shrunk is not None and _has_coefficients(all_rows.model, problem.count))

    views = [task.views(all_rows, y, weight) for weight in weights]
    gauge = Gauge.of(kind, shapes_of(all_rows.prediction), y, _scored(views[0][0]))
    parts = [[_Part.of(view, problem, job, None if view is not own[0] else gauge) for view in own] for own in views]
    whole = parts[0]
    last = whole[-1].view
    of_levels = tuple(LevelScorer.of([part.scorer for part in own]) for own in zip(*parts[1:], strict=True))
    scorers = tuple(part.scorer for part in whole)
    score = _ReportScorer(scorers, of_levels, last.model.reference, last.kind, last.column, learner._target.own)
    known_by = problem.parts() | {"loss": task.measures} | ({"by": levels} if levels else {})
    with running(run, "validate", key=key, learner=learner, **known_by) as opened:
        tally = replicate(score, problem.count, opened, job, buckets=bucket_count(n))
        between = [[between_strata(job, p.view.all_rows, p.without_gauge, opened) for p in own] for own in parts]

    risks = [
        [part.summary(own) for part, own in zip(own_parts, _tallies(tally, place), strict=True)]
        for own_parts, place in zip(parts, [None, *range(len(levels))], strict=True)
    ]
    first = whole[0].view
    share = gauge.share(risks[0][0], max(len(first.asked), 1), first.model.reference, y, problem.test_weight)
    common = {
        "model": with_schema(awaited(all_rows.model), schema),
        "level": jax.device_put(level),
        "out_of_bag_share": share,
        **task.fields,
    }

    def report(place: int, rows: np.ndarray | None) -> Validation:
        found = []
        for part, own, variances in zip(parts[place], risks[place], between[place], strict=True):
            found.append(corrected(_with_share(own[: len(variances)], share), variances, part.without_gauge, level))
        measures = task.in_order(found)
        with_names = task.asked([[measure._risk for measure in own] for own in found], y)
        tallies = _tallies(tally, place - 1 if place else None)
        scores = task.in_order([own.kept.scores for own in tallies])[0]
        stability = _stability(last.model.shown, scores, tallies[-1], None if rows is None else np.flatnonzero(rows))
        return Validation(
            **task.curves(parts[place][-1].view, found[-1]),
            stability=replace(stability, _caption=with_names[0]._caption),
            _measures=tuple(replace(m, _risk=risk) for m, risk in zip(measures, with_names, strict=True)),
            **task.counts(parts[place][-1].view, weights[place]),
            **common,
        )

    of_subgroups = Subgroups((name, report(place, rows)) for place, (name, rows) in enumerate(levels.items(), 1))
    result = replace(report(0, None), by=of_subgroups or None)
    if job.keeps_coefficients:
        refits = jax.device_put(_completed(tally.kept.coefficients, job, run))
        classes = shapes_of(all_rows.prediction).shape[1] if kind == "logits" else 0
        sizes = {"_width": len(problem.sample.described), "_classes": classes}
        result = replace(result, _refits=refits, _is_shrunk=awaited(is_shrunk), **sizes)
    warn_or_raise([measure._risk for measure in result._measures], FIT_CHECKS)
    warn_or_raise(result._measures, Corrected._checks)
    warn_or_raise([result], result._checks)
    return result
