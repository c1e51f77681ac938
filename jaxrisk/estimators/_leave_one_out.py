"""Leave-one-out from one fit: the stages of a linear smoother's replicates."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.compiling import deferred, shapes_of
from jaxrisk._numerics.host import namespace, on_host, once
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import take
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Tally
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit, Unshared, runs_in_numpy
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._smoother import HasSmoother, Smoother
from jaxrisk.losses._measure import Loss
from jaxrisk.resampling._job import Draw, Job, job_of
from jaxrisk.resampling._left_out import Errors, kept_errors
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Kept, RowSums, Scorer, Scores, Sums

_NEGLIGIBLE = 1e-5  # A fit's mean squared change, next to the square of the mean residual, if first order is to do.


def takes_one_fit(learner: BaseLearner, problem: Problem) -> bool:
    single_rows = isinstance(problem.plan, plans.LeaveOneOut) and problem.plan.groups is None and not problem.inner
    return single_rows and isinstance(learner, HasSmoother) and not problem.keeps_models


class _Predictions(NamedTuple):
    """The stages that give the predictions of each fit, as a `Job` would."""

    job: Job
    smoother: Smoother

    def draw(self, row: jax.Array) -> Draw:
        return self.job.draw(row)

    def fit(self, drawn: Draw) -> tuple[Fit, jax.Array]:
        y = self.job.problem.sample.y
        prediction = y - self.smoother.residuals(drawn.replicate).reshape(y.shape)
        return Fit(None, prediction, self.smoother.info), self.smoother.exact[drawn.replicate]

    def refit(self, drawn: Draw) -> Fit:
        return self.job.refit(drawn)

    @property
    def numpy_refits(self) -> int:
        return self.job.numpy_refits


class _Errors(NamedTuple):
    """Stages that give the `Errors` of each fit, without its predictions for all rows."""

    predictions: _Predictions
    measures: tuple[Loss, ...]
    weight: jax.Array
    errors: Errors  # Of all fits, without `info`.
    exact: jax.Array

    @property
    def numpy_refits(self) -> int:
        return 0

    def draw(self, row: jax.Array) -> jax.Array:
        return row

    def fit(self, row: jax.Array) -> tuple[Errors, jax.Array]:
        return take(self.errors, row)._replace(info=self.predictions.smoother.info), self.exact[row]

    def refit(self, row: jax.Array) -> Errors:
        drawn = self.predictions.draw(row)
        y = self.predictions.job.problem.sample.y
        fit, exact = self.predictions.fit(drawn)
        fit = when(~exact, lambda: self.predictions.refit(drawn), fit)
        values = [loss(fit.prediction, y) for loss in self.measures]
        sums = [dot(self.weight.at[row].set(0), each) for each in values]
        return Errors(fit.prediction[row], [each[row] for each in values], sums, fit.info)


@once(runs_in_numpy)
def _smoother_of(learner: BaseLearner, sample: Sample) -> Smoother:
    return cast(HasSmoother, learner)._smoother(sample)


@deferred
def _errors(
    smoother: Smoother, y: jax.Array, measures: tuple[Loss, ...], weight: jax.Array
) -> tuple[Errors, jax.Array]:
    """Squared loss is exact to second order. For the others, leaving out one of many rows changes next to nothing."""
    zero = jnp.zeros_like(smoother.residual)
    changes = smoother.squared_changes(weight)
    exact = smoother.exact

    def training_sums(loss: Loss) -> jax.Array:
        values, pull = jax.vjp(partial(loss, zero), smoother.residual)
        sums = smoother.training_sums(weight, values, *pull(jnp.ones_like(values)))
        return jnp.maximum(sums + changes * loss._traits.quadratic, 0)

    if not all(loss._traits.quadratic for loss in measures):
        exact &= changes * weight.sum() <= _NEGLIGIBLE * dot(weight, jnp.abs(smoother.residual)).min() ** 2
    tests = [loss(zero, smoother.held_out) for loss in measures]
    return Errors(y - smoother.held_out.reshape(y.shape), tests, list(map(training_sums, measures)), {}), exact


@on_host
def as_scored(problem: Problem, errors: Errors) -> Tally:
    """What `Scorer` would have made of these errors."""
    weight = problem.test_weight
    xp = namespace(*errors.tests)
    ones = xp.ones_like(weight)
    rest = weight.sum() - weight
    scores = []
    rows = []
    for test, others in zip(errors.tests, errors.training_sums, strict=True):
        failed = ~xp.isfinite(test + others)
        shown = xp.where(weight > 0, test, np.nan)
        scores.append(Scores(ratio(others, rest), shown, None, failed, rest, weight, problem.drop))
        times = ones * ~failed if problem.drop else ones
        rows.append(RowSums(xp.where(times > 0, test, 0), times))
    held_out = (errors.prediction, ones) if problem.keeps_predictions else None
    return Tally(
        Sums(tuple(rows), ones, held_out), (), Kept(tuple(scores), errors.info, errors.model), xp.int32(len(weight))
    )


def left_out_tally(key: jax.Array, learner: BaseLearner, problem: Problem, run: Run) -> Tally:
    job = job_of(key, learner, problem.for_fitting(), Unshared())  # It only refits, so it needs no shared work.
    fits = _Predictions(job, _smoother_of(learner, job.problem.sample))
    n, width = shapes_of(fits.smoother.left).shape
    of_residuals = all(isinstance(m, Loss) and m._traits.takes == "values" for m in problem.measures)
    # A row changes the others by about `width / n**2` of their square.
    if not of_residuals or not all(m._traits.quadratic or 10 * width < _NEGLIGIBLE * n**2 for m in problem.measures):
        return replicate(Scorer.of(problem), problem.count, run, fits)
    measures = cast(tuple[Loss, ...], problem.measures)
    weight = problem.test_weight
    stages = _Errors(fits, measures, weight, *_errors(fits.smoother, problem.sample.y, measures, weight))
    return as_scored(problem, replicate(Partial(kept_errors), problem.count, run, stages).kept)
