"""What each column adds to a model, by held-out risk (Breiman 2001; Lei et al. 2018)."""

import math
from collections import OrderedDict
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS
from jaxrisk._numerics.compiling import compiled, under_trace
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.modes import public
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Number, Tree, pytree, replace, static, take
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._arrays import columns
from jaxrisk.data._frames import Table
from jaxrisk.data._options import Key, OnFailure, one_of, random_key
from jaxrisk.data._schema import Schema, header_of
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import new_rows
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._hosting import with_moved_column
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import sign
from jaxrisk.plans._random import seed_of, shuffled, stream_of
from jaxrisk.resampling._intervals import Interval, t_interval
from jaxrisk.resampling._job import Draw, job_of
from jaxrisk.resampling._overlap import overlapping_t, tested_for_trained
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates, Scorer
from jaxrisk.selection._assess import checked_criterion
from jaxrisk.selection._candidates import Names, by_name


@pytree
class Importance(Report):
    """The result of `importance`.

    Attributes:
        risk: with all columns: the mean over splits.
        replicates: each replicate's training and test value, and what its fit reported.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    risk: jax.Array
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    _values: jax.Array
    _errors: jax.Array
    _degrees_of_freedom: jax.Array
    _names: Names = static()
    _caption: Caption = static(default=Caption())

    _title = "Importance"
    _checks = (*SPLIT_CHECKS, "columns_failed")

    @property
    def importance(self) -> OrderedDict[Any, Any]:
        """By column: how much worse the held-out risk is without it. Positive is worse, also for a score."""
        return by_name(self._names, self._values)

    @property
    def standard_errors(self) -> OrderedDict[Any, Any]:
        """By column: those of `importance`, which allow for the overlap of the splits."""
        return by_name(self._names, self._errors)

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """Each column's interval by itself, for its importance on new rows to the model fitted on these.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`, by column.
        """
        return Interval(
            *(
                by_name(self._names, side)
                for side in t_interval(self._values, self._errors, self._degrees_of_freedom, level)
            )
        )

    def _table(self) -> Columns:
        parts = zip(("importance", "low", "high"), (self.importance, *self.interval()), strict=True)
        return {"column": list(map(str, self._names)), **{name: list(part.values()) for name, part in parts}}


def _moved(x: Tree, column: jax.Array, rows: jax.Array) -> Tree:
    """With the values of these rows in one column."""
    leaves, structure = jax.tree.flatten(x)
    starts = np.cumsum([0, *(math.prod(leaf.shape[1:]) for leaf in leaves)])
    chosen = [
        (jnp.arange(a, b) == column).reshape(leaf.shape[1:])
        for a, b, leaf in zip(starts, starts[1:], leaves, strict=False)
    ]
    return jax.tree.unflatten(
        structure, [jnp.where(mark, take(leaf, rows), leaf) for mark, leaf in zip(chosen, leaves, strict=True)]
    )


@pytree
class _Shuffling:
    """The score stage, which also keeps the test risk with each column shuffled among the test rows.

    With groups it is shuffled among all rows: a test set holds few groups, perhaps one, and many columns hardly vary
    within a group.
    """

    scorer: Scorer
    learner: BaseLearner
    x: Tree
    key: jax.Array
    width: int = static()
    among_all: bool = static()

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        tested = (1 if self.among_all else drawn.split.test) * self.scorer.weight > 0
        n = len(tested)
        rank = jnp.cumsum(tested) - 1
        members = (
            jnp.zeros(n, jnp.int32).at[jnp.where(tested, rank, n)].set(jnp.arange(n, dtype=jnp.int32), mode="drop")
        )
        order = shuffled(stream_of(seed_of(self.key), drawn.replicate), rank, tested.sum(dtype=jnp.int32))
        rows = jnp.where(tested, members[order], jnp.arange(n))

        def risk(column: jax.Array) -> jax.Array:
            prediction = self.learner._predict(with_moved_column(fit.model, column, rows), _moved(self.x, column, rows))
            return self.scorer(drawn, fit._replace(prediction=prediction)).kept.scores[0].test

        return Output(
            kept=self.scorer(drawn, fit).kept._replace(model=None, extra=lax.map(risk, jnp.arange(self.width)))
        )


@compiled
def _without(x: Tree, column: jax.Array) -> Tree:
    """A constant column, which no learner can use, keeps the shapes and names that a dropped one would change."""
    values = columns(x)[:, column]
    return _moved(x, column, jnp.full(len(values), first_true(~jnp.isnan(values))))


def _kept(scorer: Scorer, drawn: Draw, fit: Fit) -> Output:
    return Output(kept=scorer(drawn, fit).kept)


def _dropping(key: jax.Array, learner: BaseLearner, problem: Problem, width: int, run: Run) -> Tally:
    """A run for each column, so that each has its shared work."""

    def tally_of(sample: Sample) -> Tally:
        job = job_of(key, learner, replace(problem, sample=sample).for_fitting())
        return replicate(Partial(_kept, Scorer.of(problem)), problem.count, run, job)

    def risks(column: Any) -> jax.Array:
        sample = problem.sample.telling_host(constant=column)
        x = _without(sample.x, column) if learner._target.reads_arrays else sample.x
        return tally_of(replace(sample, x=x)).kept.scores[0].test

    tally = tally_of(problem.sample)
    places = np.arange(width, dtype=np.int32)
    each = lax.map(risks, places) if under_trace((key, learner, problem)) else np.stack(list(map(risks, places)))
    return tally._replace(kept=tally.kept._replace(extra=each.T))


@on_host
def _summary(direction: Number, overlap: jax.Array, tally: Tally) -> dict[str, Any]:
    (scores,) = tally.kept.scores
    xp = namespace(tally.used)
    if scores.test.ndim > 1:
        raise ValueError("importance needs a score that is one number.")
    gaps = direction * (tally.kept.extra.T - scores.test)
    present = scores.has_value(scores.test)
    found = overlapping_t(gaps, present & (xp.isfinite(gaps) | (not scores.drop)), overlap)
    values, errors = map(scores.unless_failed, found[:2])
    return {
        "risk": scores.mean(scores.test),
        "_values": values,
        "_errors": errors,
        "_degrees_of_freedom": found.degrees_of_freedom,
        **scores.fields(tally),
    }


def _names(learner: BaseLearner, problem: Problem, schema: Schema, x: Tree) -> Names:
    if learner._target.reads_arrays:
        return (schema.x or header_of(problem.sample.x)).column_names
    if isinstance(table := Table.of(x), Table):
        return table.names
    if (not hasattr(x, "__array__") and not isinstance(x, list)) or np.ndim(x) != 2:
        raise ValueError("importance takes x as a frame or a dense matrix, whose columns are its features.")
    return tuple(range(np.shape(x)[1]))


@public
def importance(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    plan: plans.Plan = plans.KFold(5, repeats=10),
    method: Literal["permute", "drop"] = "permute",
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> Importance:
    """How much the held-out risk suffers without each column of `x`, however many features the steps make of it.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        plan: who trains and who tests: one of `jaxrisk.plans`.
        method: "permute" shuffles the column among the test rows (with groups, among all), and shows what the fitted
            model leans on. "drop" refits with the column held constant, and shows what no other column can make up
            for.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `Importance`, with `.importance` by column name and `.interval(level)`.

    References:
        - Breiman (2001), "Random forests".
        - Lei et al. (2018), "Distribution-free predictive inference for regression".

    >>> from jaxrisk import learners, losses
    >>> x = {"signal": np.arange(40.0), "noise": np.cos(np.arange(40.0))}
    >>> result = importance(0, learners.ridge(), x, x["signal"], loss=losses.absolute)
    >>> {name: bool(low > 1) for name, low in result.interval().low.items()}
    {'noise': False, 'signal': True}
    """
    key = random_key(key)
    learner = checked_learner(learner)
    method = one_of(method, "method", ("permute", "drop"))
    measure = checked_criterion(loss, learner._target, plan)
    if method == "permute" and isinstance(plan, plans.LeaveOneOut) and plan.groups is None:
        raise ValueError('One test row cannot be shuffled. Use plans.KFold, or method="drop".')
    problem, schema = checked_problem([learner], x, y, measure, plan, weight, test_weight, (), on_failure)
    names = _names(learner, problem, schema, x)
    with running(run, "importance", key=key, learner=learner, way=method, **problem.parts()) as run:
        job = job_of(key, learner, replace(problem, keeps_models=method == "permute").for_fitting())
        if method == "permute":
            if learner._target.hosted:
                new_rows(learner, schema, x)
            score = _Shuffling(
                Scorer.of(problem), learner, problem.sample.x, job.spare_key, len(names), plan.groups is not None
            )
            tally = replicate(score, problem.count, run, job)
        else:
            tally = _dropping(key, learner, problem, len(names), run)
    fields = _summary(sign(measure), tested_for_trained(job.splitter, problem.count), tally)
    return reported(loss, [Importance(**fields, _names=names)], schema, problem.sample.y)
