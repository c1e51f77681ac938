"""The draw and fit stages of a learner's replicates."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, are_many
from jaxrisk._numerics.compiling import deferred, shapes_of
from jaxrisk._numerics.host import once
from jaxrisk._pytree import Tree, byte_count, pytree, replace, static, take
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Fit, plain_fit, replicate_fit, runs_in_numpy, shared_work
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._terms import numbers_of
from jaxrisk.learners.adapters._functions import check_stackable
from jaxrisk.plans import Explicit, Plan, TimeSeries
from jaxrisk.plans._plan import Split, Splitter, as_weights, keys
from jaxrisk.resampling._problem import Problem

# The most refits of a run that NumPy takes, and the most bytes of features in all of them. Warm calls pay for them.
_NUMPY_REFITS = 64
_NUMPY_REFIT_BYTES = 2**22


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
    outer = sample.outer
    periods = plan.groups is not None and (
        isinstance(plan, TimeSeries) or (outer.periods and plan.groups is outer.groups)
    )
    return sample.told(groups=plan.groups, gap=outer.gap if plan._gap is None else plan._gap, periods=periods)


@sequential_vmap
def _in_turn(splitter: Splitter, replicate: jax.Array) -> Split:
    """A split of many rows, made while no other takes up the cache."""
    counts = splitter.counts(replicate)
    return counts._replace(test=None) if splitter.plan._is_bootstrap and splitter.units.active is None else counts  # type: ignore[arg-type]


@partial(deferred, static_argnums=2)
def _keyed(key: jax.Array, plan: Plan, rows: int, active: jax.Array | None) -> tuple[Splitter, list[jax.Array]]:
    """The plan's splits, and the keys of the fits, the shared work, the summary and the fit on all rows."""
    plan_key, *others = keys(key)
    return Splitter.of(plan, plan_key, rows, active), [*others, jax.random.fold_in(others[0], jnp.uint32(2**32 - 1))]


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
    keeps_coefficients: bool = static(default=False)  # A fit's `model` is then the `numbers_of` it.

    def draw(self, replicate: jax.Array) -> Draw:
        if self.own_draw:
            return self.own_draw(replicate)
        if not are_many(len(self.problem.test_weight)) or isinstance(self.splitter.plan, Explicit):
            return Draw(replicate, self.splitter.counts(replicate))
        return Draw(replicate, _in_turn(self.splitter, replicate))

    def _inputs(self, drawn: Draw) -> tuple[jax.Array, Sample]:
        sample = self.problem.sample
        chex.assert_equal_shape([drawn.counts.train, sample.weight])
        if (shuffle := drawn.shuffle) is not None:
            sample = replace(sample, y=take(sample.y, shuffle.targets), weight=sample.weight[shuffle.weights])
            sample = sample.telling_host(shuffle=xp.stack(shuffle))
        factors = None if self.centre is None else Weights((drawn.counts.train, sample.weight))
        outer = {} if self.problem.inner else {"replicate": drawn.replicate}
        sample = sample.telling_host(keeps_models=self.problem.keeps_models, **outer)
        sample = sample.drawn(self.splitter.plan, drawn.split.train, self.problem.sizes).told(factors=factors)
        is_random = not (self.learner._tags.runs_in_numpy and self.learner._last._tags.runs_in_numpy)
        return jax.random.fold_in(self.fit_key, drawn.replicate) if is_random else self.fit_key, sample

    def _handed_on(self, fit: Fit) -> Fit:
        def predict(row: jax.Array) -> jax.Array:
            return self.learner._predict(fit.model, row[None])[0]

        model = check_stackable(fit.model) if self.problem.keeps_models else None
        model = numbers_of(fit.model) if self.keeps_coefficients else model
        prediction = fit.prediction
        if self.centre is not None:
            prediction = Linear(jnp.moveaxis(jax.jacrev(predict)(self.centre), -1, 0), predict(self.centre))
        return Fit(model, prediction, fit.info)

    def fit(self, drawn: Draw) -> tuple[Fit, jax.Array | None]:
        fit = replicate_fit(self.learner, self.state, *self._inputs(drawn))
        chex.assert_tree_shape_prefix(fit.prediction, drawn.counts.train.shape)
        if self.problem.leaves_inexact and fit.exact is not None:
            return self._handed_on(fit._replace(info=fit.info | {"exact": fit.exact})), None
        return self._handed_on(fit), fit.exact

    def refit(self, drawn: Draw) -> Fit:
        return self._handed_on(plain_fit(self.learner, *self._inputs(drawn)))

    @property
    def numpy_refits(self) -> int:
        sample = self.problem.sample
        if not (runs_in_numpy(self.learner, sample) and self.learner._last._tags.runs_in_numpy):
            return 0
        return min(_NUMPY_REFITS, _NUMPY_REFIT_BYTES // max(byte_count(shapes_of(sample.x)), 1))


def _suits_numpy(with_fit: bool, key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree) -> bool:
    return runs_in_numpy(learner, problem.sample)


@once(_suits_numpy, static_argnums=0)
def _prepared(
    with_fit: bool, key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree
) -> tuple[Job, Fit | None, jax.Array]:
    sample = within(problem.sample, problem.plan)
    active = sample.weight > 0 if problem.inner else None
    splitter, (fit_key, state_key, spare_key, all_rows_key) = _keyed(key, problem.plan, len(sample.weight), active)
    all_rows = None
    if state is None:
        sample = replace(sample, lineage=None)
        state, all_rows = shared_work(learner, state_key, sample)
    job = Job(learner, state, replace(problem, sample=sample), splitter, fit_key, spare_key)
    return job, all_rows if with_fit else None, all_rows_key


_fit_all_rows = once(lambda learner, key, sample: runs_in_numpy(learner, sample))(plain_fit)


def job_of(key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree = None) -> Job:
    """A given `state` is shared work that was done beforehand, on these rows and more."""
    return _prepared(False, key, learner, problem, state)[0]


def job_and_fit(key: jax.Array, learner: BaseLearner, problem: Problem, state: Tree = None) -> tuple[Job, Fit]:
    """Also the fit on all rows. Unless the shared work has made it, it has a program of its own."""
    job, all_rows, all_rows_key = _prepared(True, key, learner, problem, state)
    return job, all_rows or _fit_all_rows(learner, all_rows_key, job.problem.sample)
