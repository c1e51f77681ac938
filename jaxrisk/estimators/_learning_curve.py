"""Training and test risk against the size of the training set."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk import plans
from jaxrisk._inputs.options import random_key
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import deviation
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk.engine._batch import Output, Tally
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.estimators._problem import Job, Problem, checked_problem, named
from jaxrisk.estimators._replicates import (
    Means,
    Replicates,
    delivered,
    has_value,
    mean_over_replicates,
    scored,
    troubles,
    unless_failed,
)
from jaxrisk.estimators._subsets import fit_on, with_sizes
from jaxrisk.learners._base import BaseLearner
from jaxrisk.losses._loss import Loss, Measure
from jaxrisk.plans._plan import Split
from jaxrisk.plans._random import seed_of, stream_of
from jaxrisk.plans._random_split import subset, tested_count
from jaxrisk.plans._units import Units


@pytree
class LearningCurve(Report):
    """The result of `learning_curve`. The first five fields have one entry for each fraction."""

    fractions: jax.Array
    sizes: jax.Array  # The mean number of training rows.
    train_risk: jax.Array
    risk: jax.Array  # On the plan's test rows, as in `cross_validate`.
    std: jax.Array  # Of `replicates.test`, ddof 1. It gives no interval.
    replicates: Replicates  # Of shape (fractions, the plan's replicates).
    used: jax.Array  # This and the two below count fits, over all fractions.
    failed: jax.Array
    undefined: jax.Array

    _title = "Learning curve"
    _shown = ("fractions", "sizes", "train_risk", "risk", "std")

    def _table(self) -> dict[str, list[Any]]:
        if is_traced(self) or self.risk.ndim > 1:
            return super()._table()
        return {name: list(np.asarray(getattr(self, name))) for name in self._shown}

    def _notes(self) -> list[str]:
        return troubles(self)


@pytree
class _Curve:
    job: Job
    seed: jax.Array
    fractions: tuple[float, ...] = static()


def _kept(fraction: float, units: Any) -> Any:
    return units if fraction == 1 else tested_count(fraction, units)


@partial(compiled, static_argnums=2)
def _prepare(key: jax.Array, problem: Problem, fractions: tuple[float, ...]) -> _Curve:
    job = Job.of(key, problem)
    return _Curve(job, seed_of(job.spare_key), fractions)


def _replicate(curve: _Curve, b: jax.Array) -> Output:
    job, problem, plan = curve.job, curve.job.problem, curve.job.splitter.plan
    point, b = jnp.divmod(b, job.splitter.count)
    train, test = job.splitter(b)
    units = Units.of(len(train), plan.strata, plan.groups, train > 0)
    count = jnp.stack([_kept(fraction, units.total) for fraction in curve.fractions])[point]
    if isinstance(plan, plans.TimeSeries):
        split = Split(train * (units.rank >= units.total - count), test)
    else:
        split = Split(train * subset(stream_of(curve.seed, b), units, count), test)
    _, prediction, info = fit_on(job, split, b)
    means = [scored(problem, m, prediction, split, full=False)[0] for m in problem.measures]
    masses = tuple(jnp.sum(part * problem.test_weight) for part in split)
    return Output(kept=(means, masses, jnp.sum(split.train * (problem.sample.weight > 0)), info))


@compiled
def _summary(curve: _Curve, tally: Tally) -> tuple[LearningCurve, ...]:
    problem, points = curve.job.problem, len(curve.fractions)
    all_means, (train_mass, test_mass), rows, info = jax.tree.map(
        lambda leaf: leaf.reshape(points, -1, *leaf.shape[1:]), tally.kept
    )
    has_test = test_mass > 0
    mean = jax.vmap(lambda values, failed, mass: mean_over_replicates(values, failed, problem.drop, mass))

    def result(measure: Measure, means: Means) -> LearningCurve:
        masses = (train_mass * has_test, test_mass) if isinstance(measure, Loss) else (has_test, has_test)
        counts = has_value(means.test, means.failed)
        return LearningCurve(
            fractions=jnp.array(curve.fractions),
            sizes=jnp.sum(rows * has_test, axis=1) / has_test.sum(axis=1),
            train_risk=mean(means.train, means.failed, masses[0]),
            risk=mean(means.test, means.failed, masses[1]),
            std=jax.vmap(unless_failed, (0, 0, None))(deviation(means.test, counts), means.failed, problem.drop),
            replicates=Replicates(means.train, means.test, None, info),
            used=tally.used,
            failed=means.failed.sum(),
            undefined=jnp.sum(has_test & ~counts & ~means.failed),
        )

    return tuple(map(result, problem.measures, all_means))


def _checked_fractions(fractions: Any) -> tuple[float, ...]:
    if is_traced(fractions):
        raise ValueError("fractions fix the training sizes, so they cannot be traced. Pass a list of numbers.")
    array = np.asarray(fractions, float)
    if array.ndim != 1 or not array.size or not np.all((array > 0) & (array <= 1)):
        raise ValueError(f"fractions must list shares above 0 and up to 1, as in [0.2, 0.5, 1]: got {fractions!r}.")
    return tuple(array.tolist())


def learning_curve(
    key: jax.Array,
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    fractions: Any = (0.2, 0.4, 0.6, 0.8, 1.0),
    plan: plans.Plan = plans.KFold(10),
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Any:
    """Training and test risk when each replicate trains on only a part of its rows, as a `LearningCurve`.

    `fractions` are shares of a replicate's training rows (or groups), rounded up. The part is random and
    follows the plan's strata; with `TimeSeries` it is the latest rows. The test rows stay the same, so a
    fraction of 1 gives the result of `cross_validate`, whose other arguments these are.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> learning_curve(jax.random.key(0), learners.constant(), x, x, loss=losses.squared,
    ...                fractions=[0.5, 1], plan=plans.KFold(5)).sizes.tolist()
    [8.0, 16.0]
    """
    fractions = _checked_fractions(fractions)
    problem, labels = checked_problem(learner, x, y, loss, plan, weight, test_weight, (), on_failure)
    if plan._is_bootstrap or isinstance(plan, plans.Explicit):  # Rows may repeat, so chance decides the sizes.
        problem = replace(problem, sizes=None)
    else:
        problem = with_sizes(problem, lambda n: [_kept(f, u) for f in fractions for u in plan._train_units(n)])
    curve = _prepare(random_key(key), problem, fractions)
    tally = replicate(_replicate, curve, len(fractions) * curve.job.splitter.count, run)
    return named(loss, delivered(_summary(curve, tally), labels))
