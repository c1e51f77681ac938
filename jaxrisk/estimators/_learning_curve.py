"""Training and test risk against the size of the training set."""

from collections.abc import Iterable
from typing import Any, Unpack, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import REPLICATE_CHECKS
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import on_host
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Count, Tree, is_traced, pytree, replace, static
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._options import Key, OnFailure, random_key, real_numbers
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._base import LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import Fit
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.plans._random import seed_of, stream_of
from jaxrisk.plans._random_split import subset, tested_count
from jaxrisk.plans._units import Units
from jaxrisk.resampling._job import Draw, job_of
from jaxrisk.resampling._problem import Losses, LossFunction, Options, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates, Scorer, Scores


@pytree
class LearningCurve(Report):
    """The result of `learning_curve`. The first five fields have one entry for each fraction.

    Attributes:
        fractions: as given.
        sizes: the mean number of training rows.
        train_risk: the risk on those rows.
        risk: the risk on the plan's test rows, as in `cross_validate`.
        std: the deviation of `replicates.test`, ddof 1. It gives no interval.
        replicates: of shape `(fractions, the plan's replicates)`.
        used: the number of fits, over all fractions.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    fractions: jax.Array
    sizes: jax.Array
    train_risk: jax.Array
    risk: jax.Array
    std: jax.Array
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    _caption: Caption = static(default=Caption())

    _title = "Learning curve"
    _shown = ("fractions", "sizes", "train_risk", "risk", "std")
    _checks = REPLICATE_CHECKS

    def _table(self) -> Columns:
        if is_traced(self) or self.risk.ndim > 1:
            return super()._table()
        return {name: list(np.asarray(getattr(self, name))) for name in self._shown}


def _kept(part: float, units: Count) -> Any:
    return units if part == 1 else tested_count(part, units)


@pytree
class _Subsets:
    """The draw stage. Fit `b` is of the plan's replicate `b // points`, so more replicates only add fits."""

    splitter: Splitter
    seed: jax.Array
    weight: jax.Array
    fractions: tuple[float, ...] = static()

    def __call__(self, b: jax.Array) -> Draw:
        replicate, point = jnp.divmod(b, len(self.fractions))
        plan = self.splitter.plan
        train, test = self.splitter(replicate)
        units = Units.of(len(train), plan.strata, plan.groups, train > 0)
        count = jnp.stack([_kept(part, units.total) for part in self.fractions])[point]
        if isinstance(plan, plans.TimeSeries):
            train *= units.rank >= units.total - count
        else:
            train *= subset(stream_of(self.seed, replicate), units, count)
        return Draw(replicate, Split(train, test), extra=jnp.sum(train * (self.weight > 0)))


_seed_of = deferred(seed_of)


def _score(scorer: Scorer, drawn: Draw, fit: Fit) -> Output:
    return Output(kept=scorer(drawn, fit).kept._replace(extra=drawn.extra))


@on_host
def _summary(fractions: jax.Array, tally: Tally) -> list[LearningCurve]:
    kept = jax.tree.map(lambda leaf: leaf.reshape(-1, len(fractions), *leaf.shape[1:]).swapaxes(0, 1), tally.kept)

    def result(scores: Scores) -> LearningCurve:
        return LearningCurve(
            fractions=fractions,
            sizes=weighted_mean(kept.extra, scores.test_mass > 0),
            train_risk=scores.train_risk,
            risk=scores.mean(scores.test, scores.test_mass),
            std=scores.std,
            **scores.fields(tally._replace(kept=kept)),
        )

    return [scores.by_entry(result) for scores in kept.scores]


class _Options(Options, total=False):
    fractions: Iterable[float]
    plan: plans.Plan


def _checked_fractions(fractions: object) -> tuple[float, ...]:
    if is_traced(fractions):
        raise ValueError("fractions fix the training sizes, so they cannot be traced. Pass a list of numbers.")
    array = real_numbers(fractions, "fractions")
    if array.ndim != 1 or not array.size or not np.all((array > 0) & (array <= 1)):
        raise ValueError(f"fractions must list shares above 0 and up to 1, as in [0.2, 0.5, 1]: got {fractions!r}.")
    return tuple(array.tolist())


@overload
def learning_curve(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[_Options]
) -> LearningCurve: ...
@overload
def learning_curve(
    key: Key, learner: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, LearningCurve]: ...
@public
def learning_curve(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    fractions: Iterable[float] = (0.2, 0.4, 0.6, 0.8, 1.0),
    plan: plans.Plan = plans.KFold(10),
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> LearningCurve | dict[Any, LearningCurve]:
    """Training and test risk when each replicate trains on only a part of its rows.

    The part is random and follows the plan's strata; with `TimeSeries` it is the latest rows. The test rows stay the
    same, so a fraction of 1 gives the result of `cross_validate`.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        fractions: shares of a replicate's training rows or groups, which are rounded up.
        plan: who trains and who tests: one of `jaxrisk.plans`.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `LearningCurve`, with `.sizes`, `.train_risk` and `.risk` for each fraction.

    References:
        Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", chapter 7.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> learning_curve(jax.random.key(0), learners.constant(), x, x, loss=losses.squared,
    ...                fractions=[0.5, 1], plan=plans.KFold(5)).sizes.tolist()
    [8.0, 16.0]
    """
    key = random_key(key)
    learner = checked_learner(learner)
    fractions = _checked_fractions(fractions)
    problem, schema = checked_problem([learner], x, y, loss, plan, weight, test_weight, (), on_failure)
    if plan._draws_samples:  # Rows may repeat, so chance decides the sizes.
        problem = replace(problem, sizes=None)
    else:
        problem = problem.with_sizes(lambda n: [_kept(f, u) for f in fractions for u in plan._train_units(n)])
    with running(run, "learning_curve", key=key, learner=learner, fractions=fractions, **problem.parts()) as run:
        job = job_of(key, learner, problem.for_fitting())
        seed = _seed_of(job.spare_key)
        job = replace(job, own_draw=_Subsets(job.splitter, seed, problem.sample.weight, fractions))
        tally = replicate(Partial(_score, Scorer.of(problem)), len(fractions) * problem.count, run, job)
    return reported(loss, _summary(cast(jax.Array, np.array(fractions)), tally), schema, problem.sample.y)
