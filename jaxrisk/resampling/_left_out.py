"""Approximate leave-one-out: the stages of replicates that each take one step from the fit on all rows."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.masked import weighted_sum
from jaxrisk._pytree import Tree, take
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Stepper, Unshared, one_step
from jaxrisk.losses._measure import Loss
from jaxrisk.resampling._job import Job, job_of
from jaxrisk.resampling._problem import Problem


class Errors(NamedTuple):
    """All that the scores of the fit without a row need."""

    prediction: Tree  # For that row.
    tests: list[jax.Array]  # For each loss: that row's, and the other rows' weighted sum.
    training_sums: list[jax.Array]
    info: dict[str, jax.Array]
    model: Tree = None


def is_approximate(plan: plans.Plan) -> bool:
    return isinstance(plan, plans.LeaveOneOut) and plan.approximate


class _Steps(NamedTuple):
    job: Job
    stepper: Stepper
    measures: tuple[Loss, ...]
    weight: jax.Array
    training_sums: list[jax.Array]  # Of the other rows' losses, which a small step leaves as they were.
    info: dict[str, jax.Array]

    @property
    def numpy_refits(self) -> int:
        return 0

    def draw(self, row: jax.Array) -> jax.Array:
        return row

    def fit(self, row: jax.Array) -> tuple[Errors, jax.Array]:
        problem = self.job.problem
        x, y = take((problem.sample.x, problem.sample.y), row[None])
        model, exact = self.stepper.without(row)
        prediction = self.job.learner._predict(model, x)
        tests = [loss(prediction, y)[0] for loss in self.measures]
        sums = take(self.training_sums, row)
        return Errors(take(prediction, 0), tests, sums, self.info, model if problem.keeps_models else None), exact

    def refit(self, row: jax.Array) -> Errors:
        fit = self.job.refit(self.job.draw(row))
        values = [loss(fit.prediction, self.job.problem.sample.y) for loss in self.measures]
        sums = [weighted_sum(each, self.weight.at[row].set(0)) for each in values]
        return Errors(take(fit.prediction, row), take(values, row), sums, fit.info, fit.model)


@deferred
def _steps(job: Job, measures: tuple[Loss, ...], weight: jax.Array) -> _Steps | None:
    sample = job.problem.sample
    if (found := one_step(job.learner, job.fit_key, sample)) is None:
        return None
    fit, stepper = found
    losses = [jnp.where(weight > 0, weight * loss._where(weight > 0, fit.prediction, sample.y), 0) for loss in measures]
    return _Steps(job, stepper, measures, weight, [each.sum() - each for each in losses], fit.info)


def kept_errors(row: jax.Array, errors: Errors) -> Output:
    return Output(kept=errors)


def stepped(key: jax.Array, learner: BaseLearner, problem: Problem, run: Run) -> tuple[Job, Errors] | None:
    """Those of every row. None if the learner has no such step, but exact refits serve."""
    if not all(isinstance(measure, Loss) for measure in problem.measures):
        raise ValueError("LeaveOneOut(approximate=True) takes a loss for each row, and no Score. Use plans.KFold.")
    if problem.plan.groups is not None:  # Those of an outer plan.
        return None
    job = job_of(key, learner, problem.for_fitting(), Unshared())  # It only refits, so it needs no shared work.
    steps: Tree = _steps(job, cast(tuple[Loss, ...], problem.measures), problem.test_weight)
    return steps and (job, replicate(Partial(kept_errors), problem.count, run, steps).kept)
