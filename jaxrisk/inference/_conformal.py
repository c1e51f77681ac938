"""Intervals and sets for single predictions, from held-out errors (Barber, Candès, Ramdas and Tibshirani 2021)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import troubles, warn_or_raise
from jaxrisk._numerics.compiling import awaited, compiled
from jaxrisk._numerics.linalg import dot, einsum
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._numerics.ordered import least_reaching
from jaxrisk._pytree import Tree, by_row, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk.data._options import Key, fraction, random_key
from jaxrisk.data._schema import Labels, Schema
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import features_for, ready_model
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._probabilities import as_logits
from jaxrisk.plans._plan import Splitter
from jaxrisk.plans._units import dense
from jaxrisk.resampling._forms import Kind, averageable, kind_of
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._job import Draw, job_of
from jaxrisk.resampling._left_out import is_approximate, stepped
from jaxrisk.resampling._moments import unit_sums
from jaxrisk.resampling._problem import Problem, checked_problem
from jaxrisk.resampling._scoring import Kept, Replicates

_NUMBERS = 2**22  # In a table of old rows by new ones.
_CHUNK = 64  # Replicates whose splits are drawn at once.
_LEAST_LOG = -60.0  # Of a probability that float32 can still add up and average.
_ROUNDING = 1e-5  # Scores that differ by a smaller share are tied.


@pytree
class Conformal(Report):
    """The result of `conformal`. It holds every replicate's model.

    Attributes:
        errors: for each row, that of its held-out prediction: the absolute residual, or minus its class's score.
        replicates: only its `info` is filled.
        used: the number of replicates that ran.
    """

    errors: jax.Array
    replicates: Replicates
    used: jax.Array
    _mass: jax.Array  # What each row counts for: 1 for a unit on average, and 0 if it was never held out.
    _learner: BaseLearner
    _models: Tree
    _splitter: Splitter
    _schema: Schema = static()
    _kind: Kind = static()
    _count: int = static()

    _title = "Conformal prediction"
    _checks = ("errors_not_finite", *troubles("replicates"))

    @property
    def labels(self) -> Labels | None:
        """The labels of the columns of `sets`."""
        return self._schema.labels

    def _table(self) -> dict[str, list]:
        return {"quantity": ["held-out units", "used"], "value": [self._mass.sum(axis=-1), self.used]}

    def _apply(self, rule: Callable[..., Tree], x: Tree, level: float) -> Tree:
        needed = fraction(level, "level") * (self._mass.sum() + 1) * (1 - 1e-6)
        warn_or_raise([needed / self._mass.sum()], ["level_unreachable"])
        models = ready_model(self._learner, self._models, x, self._schema)
        x = features_for(self._learner, self._schema, x)
        return jax.block_until_ready(_for_rows(Partial(rule), replace(self, _models=models), x, needed))

    @public
    def interval(self, x: Tree, level: float = 0.9) -> Interval:
        """Prediction intervals of a regression.

        Args:
            x: new rows, with the columns of the old ones.
            level: the chance that a row's `y` lies in its interval.

        Returns:
            Its `.low` and `.high`, for each row.
        """
        if self._kind != "values":
            raise ValueError("The learner is a classifier. Use .sets(x).")
        return self._apply(_interval, x, level)

    @public
    def sets(self, x: Tree, level: float = 0.9) -> jax.Array:
        """Prediction sets of a classifier.

        Args:
            x: new rows, with the columns of the old ones.
            level: the chance that a row's class is in its set.

        Returns:
            Booleans `(rows, classes)`. A set may be empty.
        """
        if self._kind == "values":
            raise ValueError("The learner predicts values. Use .interval(x).")
        return self._apply(_members, x, level)


def _scores(prediction: jax.Array, kind: Kind) -> jax.Array:
    """Predictions in the form that is averaged and ranked. For logits that is probabilities.

    A confident model's smallest ones would all round to 0 and tie. They go on below 0 instead, in their order.
    """
    if kind != "logits":
        return averageable(prediction, kind)
    logs = jax.nn.log_softmax(as_logits(prediction.astype(float)))
    shortfall = jnp.clip(_LEAST_LOG - logs, 0, jnp.finfo(logs.dtype).max)
    return jnp.where(shortfall > 0, math.exp(_LEAST_LOG) * (1 - jnp.log1p(shortfall)), jnp.exp(logs))


def _interval(predictions: jax.Array, errors: jax.Array, mass: jax.Array, needed: jax.Array) -> Interval:
    """`predictions` have the old rows along the last axis: each is by the models that did not see that row."""
    return Interval(
        -least_reaching(errors - predictions, mass, needed), least_reaching(errors + predictions, mass, needed)
    )


def _members(scores: jax.Array, errors: jax.Array, mass: jax.Array, needed: jax.Array) -> jax.Array:
    return dot((-scores > errors + _ROUNDING * jnp.abs(errors)).astype(mass.dtype), mass) < needed


@compiled
def _for_rows(rule: Callable[..., Tree], result: Conformal, x: Tree, needed: jax.Array) -> Tree:
    def predicted(_: None, model: Tree) -> tuple[None, jax.Array]:
        return None, _scores(result._learner._predict(model, x), result._kind)

    table = lax.scan(predicted, None, result._models, result._count)[1]
    count = len(table)
    n = len(result._mass)
    size = min(len(table), _CHUNK)
    table = jnp.pad(table, [(0, -count % size)] + [(0, 0)] * (table.ndim - 1)).reshape(-1, size, *table.shape[1:])
    numbers = jnp.arange(table.shape[0] * size).reshape(-1, size)
    errors = jnp.moveaxis(jnp.where(by_row(result._mass > 0, result.errors), result.errors, 0), 0, -1)

    def of_row(predictions: jax.Array) -> Tree:
        def add(sums: Tree, chunk: tuple[jax.Array, jax.Array]) -> tuple[Tree, None]:
            test = jax.vmap(result._splitter)(jnp.minimum(chunk[0], count - 1)).test * (chunk[0] < count)[:, None]
            return (sums[0] + einsum("b...,bn->...n", chunk[1], test), sums[1] + test.sum(axis=0)), None

        zero = jnp.zeros((*predictions.shape[2:], n), table.dtype), jnp.zeros(n, table.dtype)
        total, times = lax.scan(add, zero, (numbers, predictions))[0]
        return rule(ratio(total, times, 0), errors, result._mass, needed)

    found = lax.map(of_row, jnp.moveaxis(table, 2, 0), batch_size=min(max(_NUMBERS // n, 1), table.shape[2]))
    broken = ~jnp.isfinite(errors).all() | ~jnp.isfinite(table).all(axis=(0, 1))
    return jax.tree.map(lambda part: jnp.where(broken, True if part.dtype == bool else jnp.nan, part), found)


@pytree
class _HeldOut:
    kind: Kind = static()

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        test = drawn.split.test
        prediction = _scores(fit.prediction, self.kind)
        terms = jnp.where(by_row(test, prediction) > 0, prediction, 0) * by_row(test, prediction)
        return Output(sums=(terms, test), kept=Kept((), fit.info, fit.model))


@partial(compiled, static_argnums=0)
def _errors(kind: Kind, problem: Problem, total: jax.Array, times: jax.Array) -> tuple[jax.Array, jax.Array]:
    prediction = ratio(total, by_row(times, total))
    y = problem.sample.y
    groups = problem.plan.groups
    errors = (
        jnp.abs(y - prediction)
        if kind == "values"
        else -jnp.take_along_axis(prediction, y.astype(int)[:, None], 1)[:, 0]
    )
    mass = problem.test_weight * (times > 0)
    if groups is None:
        return errors, mass * jnp.sum(mass > 0) / mass.sum()
    return errors, ratio(mass, unit_sums(mass, dense(groups))[dense(groups)], 0)


@public
def conformal(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree,
    *,
    plan: plans.Plan = plans.KFold(10),
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Conformal:
    """Prediction intervals, or for a classifier sets of classes, that assume nothing but exchangeable rows.

    At a level of `1 - a`, the chance over both old and new rows is at least `1 - 2a` and usually about `1 - a`. It
    holds on average, not for each kind of row.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row.
        plan: `KFold` gives CV+, `LeaveOneOut` jackknife+, `Bootstrap` jackknife+-after-bootstrap and `HoldOut` split
            conformal prediction. With groups, each counts once, and the chance is for a row of a new group.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' held-out errors; by default `weight`.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Conformal`, with `.interval(x, level)` or `.sets(x, level)` for new rows.

    References:
        - Barber, Candès, Ramdas and Tibshirani (2021), "Predictive inference with the jackknife+".
        - Kim, Xu and Barber (2020), "Predictive inference is free with the jackknife+-after-bootstrap".

    >>> from jaxrisk import learners
    >>> x = jnp.arange(40.0)
    >>> low, high = conformal(0, learners.ridge(), x, x + jnp.cos(x)).interval([50.0])
    >>> round(float(low[0])), round(float(high[0]))
    (49, 51)
    """
    key = random_key(key)
    learner = checked_learner(learner)
    problem, schema = checked_problem([learner], x, y, None, plan, weight, test_weight, "models")
    if (kind := kind_of(learner, problem)) in ("labels", "hazards"):
        raise ValueError("conformal needs predictions shaped like y, or scores of shape (rows, classes).")
    with running(run, "conformal", key=key, learner=learner, **problem.parts()) as run:
        if is_approximate(plan) and (found := stepped(key, learner, replace(problem, measures=()), run)):
            job, each = found
            sums = _scores(jnp.asarray(each.prediction), kind), np.ones(problem.count, np.float32)
            tally = Tally(sums, (), Kept((), each.info, jax.device_put(each.model)), np.int32(problem.count))
        else:
            job = job_of(key, learner, problem.for_fitting())
            tally = replicate(_HeldOut(kind), problem.count, run, job)
    errors, mass = _errors(kind, problem, *tally.sums)
    replicates: Any = Replicates(None, None, None, tally.kept.info)  # type: ignore[arg-type]
    result = Conformal(
        errors,
        replicates,
        tally.used,
        mass,
        learner,
        with_schema(tally.kept.model, Schema()),
        awaited(job.splitter),
        schema,
        kind,
        problem.count,
    )
    warn_or_raise([result], result._checks)
    return result
