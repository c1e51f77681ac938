"""Whether a learner finds any link between `x` and `y` (Ojala and Garriga 2010)."""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, Tree, pytree, replace, static, take
from jaxrisk._report import Caption, Report
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import Key, OnFailure, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import as_measure, sign
from jaxrisk.plans._plan import Splitter
from jaxrisk.plans._random import seed_of, shuffled, stream_of
from jaxrisk.plans._units import Units, dense
from jaxrisk.resampling._job import Draw, Job, Shuffle, job_of
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates, Scorer


@pytree
class PermutationTest(Report):
    """The result of `permutation_test`.

    Attributes:
        risk: as `cross_validate` gives it.
        null: the same for each permutation.
        p_value: the share of all these, `risk` included, that are as good as it or better.
        replicates: of shape `(1 + permutations, the plan's replicates)`.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    risk: jax.Array
    null: jax.Array
    p_value: jax.Array
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    _between: jax.Array | None  # With groups: whether they were permuted whole.
    _caption: Caption = static(default=Caption())

    _title = "Permutation test"
    _checks = (*SPLIT_CHECKS, "nothing_permuted", "permuted_within")

    def _table(self) -> dict[str, list]:
        values = [self.risk, jnp.nanmean(self.null, axis=-1), self.p_value, self.null.shape[-1]]
        return {"quantity": ["risk", "mean of null", "p_value", "permutations"], "value": values}


def _is_constant_within(values: jax.Array, ids: jax.Array) -> jax.Array:
    first = jax.ops.segment_min(jnp.arange(len(ids)), ids, len(ids))
    return jnp.all(values == values[first[ids]])


@pytree
class _Shuffles:
    """The draw stage. Fit `b` is of permutation `b // splits`, and permutation 0 moves nothing."""

    splitter: Splitter
    seed: jax.Array
    units: Units  # What is permuted, within its strata.
    members: jax.Array  # A row of each unit.
    moves_weights: jax.Array  # With the labels, as an exposure must. Groups can trade only one weight each.
    between: jax.Array | None
    splits: int = static()

    @staticmethod
    def of(job: Job, splits: int) -> "_Shuffles":
        sample = job.problem.sample
        groups = job.problem.plan.groups
        n = len(sample.weight)
        labels = dense(*columns(sample.y).T)
        rows = jnp.arange(n, dtype=jnp.int32)
        active = (sample.weight > 0) | (job.problem.test_weight > 0)
        between = None
        moves_weights = jnp.array(True)
        if groups is None:
            units = Units.of(n, None, None, active)
        else:  # Whole groups trade labels if each has one. Otherwise rows do, within their group.
            between = _is_constant_within(labels, group := dense(groups))
            units = Units.of(n, jnp.where(between, 0, group), jnp.where(between, group, rows), active)
            moves_weights = ~between | _is_constant_within(
                jnp.stack([sample.weight, job.problem.test_weight], 1), group
            )
        members = jnp.zeros(n, jnp.int32).at[jnp.where(active, units.position, n)].set(rows, mode="drop")
        return _Shuffles(job.splitter, seed_of(job.spare_key), units, members, moves_weights, between, splits)

    def __call__(self, b: jax.Array) -> Draw:
        permutation, split = jnp.divmod(b, self.splits)
        units = self.units
        rows = jnp.arange(len(self.members))
        rank = shuffled(stream_of(self.seed, permutation), units.rank, units.size, units.start)
        order = jnp.where((permutation > 0) & cast(jax.Array, units.active), self.members[units.start + rank], rows)
        counts = self.splitter.counts(split)
        if self.splitter.plan.strata is not None:  # They are mostly the labels, so the splits follow those.
            counts = take(counts, order)
        return Draw(split, counts, shuffle=Shuffle(order, jnp.where(self.moves_weights, order, rows)))


_shuffles_of = deferred(_Shuffles.of, static_argnums=1)


def _prepare(key: jax.Array, learner: BaseLearner, problem: Problem, splits: int) -> Job:
    job = job_of(key, learner, replace(problem, sample=problem.sample.told(shuffles_y=True)))
    return replace(job, own_draw=_shuffles_of(job, splits))


def _score(scorer: Scorer, drawn: Draw, fit: Fit) -> Output:
    targets, weights = cast(Shuffle, drawn.shuffle)
    return Output(kept=replace(scorer, y=take(scorer.y, targets), weight=scorer.weight[weights])(drawn, fit).kept)


@partial(on_host, static_argnums=0)
def _summary(splits: int, direction: Number, between: jax.Array | None, tally: Tally) -> PermutationTest:
    kept = jax.tree.map(lambda leaf: leaf.reshape(-1, splits, *leaf.shape[1:]), tally.kept)
    xp = namespace(tally.used)
    if (scores := kept.scores[0]).test.ndim > 2:
        raise ValueError("permutation_test needs a score that is one number.")
    risks = scores.mean(scores.test, scores.test_mass)
    # Rounding must not break a tie, and a permutation without a risk counts against the learner.
    worse = direction * (risks[1:] - risks[0]) > 8 * np.finfo(risks.dtype).eps * abs(risks[0])
    p_value = xp.where(xp.isnan(risks[0]), np.nan, 1 - worse.sum(dtype=risks.dtype) / len(risks))
    return PermutationTest(risks[0], risks[1:], p_value, **scores.fields(tally._replace(kept=kept)), _between=between)


@public
def permutation_test(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree,
    *,
    loss: LossFunction,
    plan: plans.Plan = plans.KFold(5),
    permutations: int = 999,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> PermutationTest:
    """Test whether the learner does better than it would if `y` had nothing to do with `x`.

    It shuffles `y` and repeats the whole procedure, steps and tuning included. If the plan has groups, whole groups
    trade labels where each has one label, and otherwise labels move within groups. Strata and weights move with the
    labels. Rows in time order are not exchangeable, so such plans are refused.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        plan: the splits of each permutation.
        permutations: their number. The p-value is at least `1 / (1 + permutations)`.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `PermutationTest`, with `.risk`, `.null` and `.p_value`.

    References:
        Ojala and Garriga (2010), "Permutation tests for studying classifier performance".

    >>> from jaxrisk import learners, losses
    >>> x = np.arange(20.0)
    >>> round(float(permutation_test(0, learners.knn(1), x, x, loss=losses.squared, permutations=99).p_value), 3)
    0.01
    """
    if y is None:
        raise ValueError("permutation_test shuffles the targets, so it needs y.")
    key = random_key(key)
    learner = checked_learner(learner)
    count = 1 + whole_number(permutations, "permutations")
    problem, schema = checked_problem([learner], x, y, as_measure(loss), plan, weight, test_weight, (), on_failure)
    direction = sign(problem.measures[0])
    if plan._gap is not None:
        raise ValueError(
            "Shuffling y would break its order in time, and make any trend look like skill. To test a backtest, "
            "compare the learner with learners.constant() under this plan."
        )
    with running(run, "permutation_test", key=key, learner=learner, **problem.parts() | {"plan": plan}) as run:
        job = _prepare(key, learner, problem.for_fitting(), problem.count)
        tally = replicate(Partial(_score, Scorer.of(problem)), count * problem.count, run, job)
    between = cast(_Shuffles, job.own_draw).between
    return reported(loss, [_summary(problem.count, direction, between, tally)], schema, problem.sample.y)
