"""What each row does for a model, from fits with and without it (Feldman and Zhang 2020; Wang and Jia 2023)."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS
from jaxrisk._numerics import memory
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, replace, row_count, static
from jaxrisk._report import Caption, Columns, Report, as_python
from jaxrisk.data._options import Key, OnFailure, random_key
from jaxrisk.data._schema import Schema
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Outer, Output, Tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import checked_sample, new_rows
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss, as_measure
from jaxrisk.plans._units import dense
from jaxrisk.resampling._job import Draw, job_of
from jaxrisk.resampling._moments import unit_sums
from jaxrisk.resampling._problem import LossFunction, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Kept, Replicates, Scorer

_PILOT = 200  # The replicates that give each row's usual loss.
_SHOWN = 10
_dense = compiled(dense)


@pytree
class Attribution(Report):
    """The result of `attribution`.

    For each row, a figure is a mean over the fits without the row, less that over the fits with it.

    Attributes:
        value: of the mean loss on other rows, each counted from its usual loss. A helpful row has a positive value.
        value_error: its standard error, which more replicates would shrink.
        memorization: of the row's own loss.
        memorization_error: its standard error.
        influence: `(rows, rows of at)`: of the loss on each row of `at`; None without it.
        replicates: each replicate's training and test value, and what its fit reported.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    value: jax.Array
    value_error: jax.Array
    memorization: jax.Array
    memorization_error: jax.Array
    influence: jax.Array | None
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    _one_sided: jax.Array  # The number of rows that were always, or never, trained on.
    _caption: Caption = static(default=Caption())

    _title = "Attribution, for the rows of lowest value"
    _shown = ("value", "value_error", "memorization", "memorization_error")
    _checks = (*SPLIT_CHECKS, "rows_one_sided", "values_are_noise")

    def _of_rows(self, rows: np.ndarray) -> Columns:
        return {"row": rows.tolist(), **{name: list(np.asarray(getattr(self, name))[rows]) for name in self._shown}}

    def _table(self) -> Columns:
        return (
            super()._table()
            if is_traced(self) or self.value.ndim > 1
            else self._of_rows(np.argsort(self.value)[:_SHOWN])
        )

    def to_dict(self) -> Columns:
        """A table of all rows, in their order: `pandas.DataFrame(result.to_dict())`."""
        return as_python(self._of_rows(np.arange(len(self.value))))


class _Sums(NamedTuple):
    """For each row, along a first axis: over the fits without it, and over those with it."""

    fits: jax.Array
    total: jax.Array
    square: jax.Array

    @staticmethod
    def of(sides: jax.Array, values: jax.Array) -> "_Sums":
        values = jnp.where(sides, values, 0)
        return _Sums(sides.astype(values.dtype), values, values**2)

    def gap(self) -> tuple[jax.Array, jax.Array]:
        """Also its standard error."""
        mean = ratio(self.total, self.fits)
        variance = ratio(self.square - self.total * mean, self.fits * (self.fits - 1))
        return mean[0] - mean[1], safe_sqrt(variance[0] + variance[1])


class _Terms(NamedTuple):
    own: _Sums
    others: _Sums
    at: jax.Array | None
    at_without: Outer | jax.Array | None


@pytree
class _Watcher:
    """The score stage. Losses count from their `usual` values, so that it adds no noise which rows are held out."""

    scorer: Scorer
    learner: BaseLearner
    unit: jax.Array | None
    at: tuple[Tree, Tree] | None
    usual: Tree
    usual_at: Tree

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        loss = cast(Loss, self.scorer.measures[0])
        train, test = drawn.split
        sums, own = self.scorer.loss_sums(loss, fit.prediction, drawn.split)
        scores = sums.scores(self.scorer.drop)
        own = own - self.usual
        at = None
        if self.at is None:
            tested = jnp.stack([test * self.scorer.weight * own, test * self.scorer.weight])
            same = tested if self.unit is None else jax.vmap(lambda a: unit_sums(a, self.unit)[self.unit])(tested)
            total, mass = tested.sum(axis=1, keepdims=True) - same
            others = ratio(total, mass, 0)
            has_others = mass > 1e-5 * tested[1].sum()
        else:
            at = loss(self.learner._predict(fit.model, self.at[0]), self.at[1]) - self.usual_at
            scores = replace(scores, failed=scores.failed | ~jnp.isfinite(at).all())
            at = jnp.where(scores.failed, 0, at)
            others = at.mean()
            has_others = jnp.array(True)
        sides = jnp.stack([train == 0, train > 0]) & ~scores.failed
        without = None if at is None else Outer(sides[0].astype(at.dtype), at)
        terms = _Terms(_Sums.of(sides, own), _Sums.of(sides & has_others, others), at, without)
        return Output(sums=terms, kept=Kept((scores,), fit.info))


@on_host
def _usual(pilot: Tally) -> tuple[jax.Array, jax.Array | None]:
    own, _, at, _ = pilot.sums
    return ratio(own.total[0], own.fits[0], 0), None if at is None else ratio(at, own.fits[:, 0].sum(), 0)


@on_host
def _summary(tally: Tally) -> Attribution:
    own, others, at, without = tally.sums
    (scores,) = tally.kept.scores
    influence = None
    if at is not None:
        outside, inside = own.fits[..., None]
        influence = scores.unless_failed(ratio(without, outside) - ratio(at - without, inside))
    gaps = [scores.unless_failed(part) for sums in (others, own) for part in sums.gap()]
    one_sided = namespace(tally.used).sum((own.fits == 0).any(axis=0), dtype=np.int32)
    return Attribution(*gaps, influence, **scores.fields(tally), _one_sided=one_sided)  # type: ignore[call-arg,misc]


def _checked_at(learner: BaseLearner, schema: Schema, at: Any, n: int) -> tuple[Tree, Tree]:
    if not isinstance(at, tuple) or len(at) != 2:
        raise ValueError("at must be a tuple (x, y) of the rows on which to measure the loss.")
    target = learner._target._replace(labels=schema.labels)
    y = checked_sample([learner], *at, fitted=schema, target=target)[0].y
    memory.require(40 * n * row_count(y), f"The influence of {n:,} rows on {row_count(y):,}", "Pass fewer rows as at.")
    return new_rows(learner, schema, at[0]), y


@public
def attribution(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    plan: plans.Plan = plans.MonteCarlo(10_000, test=0.3),
    at: tuple[Tree, Tree] | None = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> Attribution:
    """Which training rows help or harm a model, by comparing the fits that lack a row with those that have it.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss for each row.
        plan: many random splits. With groups, a row's value is that of its whole group.
        at: `(x, y)`, the rows whose loss gives the value. By default it is that of the other held-out rows.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `Attribution`, with each row's `.value` and `.memorization` and their standard errors. With `at`, also the
        `.influence` of each row on each of those.

    References:
        - Feldman and Zhang (2020), "What neural networks memorize and why".
        - Wang and Jia (2023), "Data Banzhaf: a robust data valuation framework for machine learning".

    >>> from jaxrisk import learners, losses
    >>> x, y = np.arange(20.0), np.where(np.arange(20) == 7, 50, np.arange(20.0))
    >>> int(attribution(0, learners.ridge(), x, y, loss=losses.absolute).value.argmin())
    7
    """
    key = random_key(key)
    learner = checked_learner(learner)
    if not isinstance(as_measure(loss), Loss):
        raise ValueError("attribution needs a loss for each row, such as losses.log_loss, and not a score.")
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, (), on_failure)
    n = len(problem.test_weight)
    zeros = partial(np.zeros, dtype=problem.test_weight.dtype)
    at = None if at is None else _checked_at(learner, schema, at, n)
    unit = None if plan.groups is None else _dense(plan.groups)
    with running(run, "attribution", key=key, learner=learner, at=at, **problem.parts()) as run:
        job = job_of(key, learner, replace(problem, keeps_models=at is not None).for_fitting())
        watcher = _Watcher(Scorer.of(problem), learner, unit, at, zeros(n), at and zeros(row_count(at)))
        usual, usual_at = _usual(replicate(watcher, min(problem.count, _PILOT), run, job))
        tally = replicate(replace(watcher, usual=usual, usual_at=usual_at), problem.count, run, job)
    return reported(loss, [_summary(tally)], schema, problem.sample.y)
