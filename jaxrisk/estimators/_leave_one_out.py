"""Leave-one-out from one fit: the stages of a linear smoother's replicates."""

from typing import NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import replace
from jaxrisk.data._arrays import columns
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._protocol import BaseLearner, Fit
from jaxrisk.learners._smoother import HasSmoother, Smoother
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Kept, RowSums, Scorer, Scores, Sums

_Errors = tuple[jax.Array, jax.Array, dict[str, jax.Array]]  # A fit's held-out residual, training error and info.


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
        return Fit(None, prediction, self.smoother.info, None), self.smoother.exact[drawn.replicate]

    def refit(self, drawn: Draw) -> Fit:
        return self.job.refit(drawn)


class _SquaredErrors(NamedTuple):
    """Under squared loss a fit needs no predictions: the left-out row's residual and one sum say it all."""

    job: Job
    smoother: Smoother
    training_errors: jax.Array

    def draw(self, row: jax.Array) -> jax.Array:
        return row

    def fit(self, row: jax.Array) -> tuple[_Errors, jax.Array]:
        return (self.smoother.held_out[row], self.training_errors[row], self.smoother.info), self.smoother.exact[row]

    def refit(self, row: jax.Array) -> _Errors:
        problem, fit = self.job.problem, self.job.refit(self.job.draw(row))
        residual = columns(problem.sample.y) - columns(fit.prediction)
        return residual[row], dot(problem.test_weight.at[row].set(0), residual**2).mean(), fit.info


@deferred
def _prepare(key: jax.Array, learner: BaseLearner, problem: Problem) -> _Predictions:
    job = Job.of(key, learner, problem)
    smoother = cast(HasSmoother, learner)._smoother(job.state, job.problem.sample)
    # A refit takes the plain path, so most of the shared work need never be computed.
    return _Predictions(replace(job, state=None), smoother)


_training_errors = deferred(Smoother.training_errors)


def _keep_errors(row: jax.Array, errors: _Errors) -> Output:
    return Output(kept=errors)


@on_host
def _as_scored(problem: Problem, tally: Tally) -> Tally:
    """What `Scorer` would have made of these errors."""
    (residual, others, info), xp = tally.kept, namespace(tally.used)
    y, weight = problem.sample.y, problem.test_weight
    test, ones, rest = xp.mean(residual**2, axis=1), xp.ones_like(weight), weight.sum() - weight
    failed = ~xp.isfinite(test + others)
    scores = Scores(ratio(others, rest), xp.where(weight > 0, test, np.nan), None, failed, rest, weight, problem.drop)
    times, each = ones * ~failed if problem.drop else ones, len(problem.measures)
    held_out = (y - residual.reshape(y.shape), ones) if problem.keeps_predictions else None
    sums = Sums((RowSums(xp.where(times > 0, test, 0), times),) * each, ones, held_out)
    return tally._replace(sums=sums, kept=Kept((scores,) * each, info))


def left_out_tally(key: jax.Array, learner: BaseLearner, problem: Problem, run: Run) -> Tally:
    fits = _prepare(key, learner, problem.for_fitting())
    if not all(measure._traits.quadratic for measure in problem.measures):
        return replicate(Scorer.of(problem), problem.count, run, fits)
    errors = _SquaredErrors(*fits, _training_errors(fits.smoother, problem.test_weight))
    return _as_scored(problem, replicate(Partial(_keep_errors), problem.count, run, errors))
