"""The draw and fit stages of a learner's replicates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxrisk._numerics.blocks import Weights, are_many
from jaxrisk._numerics.compiling import deferred
from jaxrisk._pytree import Flag, Tree, pytree, replace, take
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample, plain_fit, prepared
from jaxrisk.learners.adapters._functions import check_stackable
from jaxrisk.plans import Explicit, Plan, TimeSeries
from jaxrisk.plans._plan import Split, Splitter, as_weights, keys
from jaxrisk.resampling._problem import Problem


class Shuffle(NamedTuple):
    """For each row: the rows whose target and whose weight it takes."""

    targets: jax.Array
    weights: jax.Array


class Draw(NamedTuple):
    replicate: jax.Array  # It picks the fit's key.
    counts: Split  # In narrow types, since it is carried from one stage to the next. Without `test`, the rest tests.
    extra: Tree = None  # For a method's own scoring.
    shuffle: Shuffle | None = None

    @property
    def split(self) -> Split:
        train, test = self.counts
        return as_weights(Split(train, train == 0 if test is None else test))


def within(sample: Sample, plan: Plan) -> Sample:
    """With what plans inside a learner must know of the outer one."""
    periods = plan.groups is not None and (
        isinstance(plan, TimeSeries) or (sample.periods and plan.groups is sample.groups)
    )
    return replace(sample, groups=plan.groups, gap=sample.gap if plan._gap is None else plan._gap, periods=periods)


@sequential_vmap
def _in_turn(splitter: Splitter, replicate: jax.Array) -> Split:
    """A split of many rows, made while no other takes up the cache."""
    counts = splitter.counts(replicate)
    return counts._replace(test=None) if splitter.plan._is_bootstrap and splitter.units.active is None else counts  # type: ignore[arg-type]


@pytree
class Job:
    """A learner with its shared work, and a problem with its splits: the engine's `Fitting`."""

    learner: BaseLearner
    state: Tree
    problem: Problem
    splitter: Splitter
    fit_key: jax.Array
    spare_key: jax.Array  # For whatever else the method draws.
    own_draw: Callable[[jax.Array], Draw] | None = None  # A method's own splits, in place of the plan's.
    centre: jax.Array | None = None  # If given, a fit's `prediction` is a `Linear` model of the features less this.

    @staticmethod
    def of(key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree = None) -> "Job":
        """A given `state` is shared work that was done beforehand, on these rows and more."""
        plan_key, fit_key, state_key, spare_key = keys(key)
        sample, plan = problem.sample, problem.plan
        active = sample.weight > 0 if problem.inner else None
        splitter = Splitter.of(plan, plan_key, len(sample.weight), active)
        sample = within(sample, plan)
        if state is None:
            sample = replace(sample.without_lineage(), whole=True)
            state = prepared(learner, state_key, replace(sample, whole=False))
        return Job(learner, state, replace(problem, sample=sample), splitter, fit_key, spare_key)

    def draw(self, replicate: jax.Array) -> Draw:
        if self.own_draw:
            return self.own_draw(replicate)
        if not are_many(len(self.problem.test_weight)) or isinstance(self.splitter.plan, Explicit):
            return Draw(replicate, self.splitter.counts(replicate))
        return Draw(replicate, _in_turn(self.splitter, replicate))

    def _inputs(self, drawn: Draw) -> tuple[jax.Array, Sample]:
        sample = self.problem.sample
        assert drawn.counts.train.shape == sample.weight.shape
        if (shuffle := drawn.shuffle) is not None:
            sample = replace(sample, y=take(sample.y, shuffle.targets), weight=sample.weight[shuffle.weights])
            sample = sample.telling_host(shuffle=jnp.stack(shuffle))
        if self.centre is not None:
            sample = replace(sample, factors=Weights((drawn.counts.train, sample.weight)))
        outer = {} if self.problem.inner else {"replicate": drawn.replicate}
        sample = sample.telling_host(keeps_models=self.problem.keeps_models, **outer)
        sample = sample.resampled(drawn.split.train, self.problem.sizes)
        return jax.random.fold_in(self.fit_key, drawn.replicate), sample

    def _handed_on(self, fit: Fit) -> Fit:
        def predict(row: jax.Array) -> jax.Array:
            return self.learner._predict(fit.model, row[None])[0]

        model, prediction = check_stackable(fit.model) if self.problem.keeps_models else None, fit.prediction
        if self.centre is not None:
            prediction = Linear(jnp.moveaxis(jax.jacrev(predict)(self.centre), -1, 0), predict(self.centre))
        return Fit(model, prediction, fit.info, None)

    def fit(self, drawn: Draw) -> tuple[Fit, Flag]:
        fit = self.learner._train(self.state, *self._inputs(drawn))
        return self._handed_on(fit), fit.exact

    def refit(self, drawn: Draw) -> Fit:
        return self._handed_on(plain_fit(self.learner, *self._inputs(drawn)))

    def fit_all_rows(self) -> Fit:
        key, sample = jax.random.fold_in(self.fit_key, jnp.uint32(2**32 - 1)), self.problem.sample
        return self.learner._train(self.state, key, sample) if sample.whole else plain_fit(self.learner, key, sample)


job_of = deferred(Job.of)


@deferred
def job_and_whole(key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree) -> tuple[Job, Fit]:
    """Also the fit on all rows."""
    job = Job.of(key, learner, problem, state)
    return job, job.fit_all_rows()._replace(exact=None)
