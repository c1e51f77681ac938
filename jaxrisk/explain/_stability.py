"""How much a model would change with other rows, or with another seed."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import flags, troubles, warn_or_raise
from jaxrisk._numerics.compiling import awaited, compiled
from jaxrisk._numerics.host import on_host
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._options import Key, OnFailure, random_key, whole_number
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import new_rows, predictions
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import Fit
from jaxrisk.plans._plan import Splitter
from jaxrisk.resampling._forms import Kind, kind_of
from jaxrisk.resampling._job import Draw, job_and_fit
from jaxrisk.resampling._problem import Losses, LossFunction, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Scorer
from jaxrisk.resampling._stability import PredictionChanges, Stability, anchored, shown, summarised

_anchored = compiled(anchored, static_argnums=1)
_shown = compiled(shown, static_argnums=1)


def _draw(splitter: Splitter, seeds: jax.Array, b: jax.Array) -> Draw:
    return Draw(b, splitter.counts(b // seeds))


@pytree
class _StabilityScorer:
    scorer: Scorer
    learner: BaseLearner
    at: Tree
    reference: jax.Array
    kind: Kind = static()

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        kept = self.scorer(drawn, fit).kept._replace(model=None)
        prediction = fit.prediction if self.at is None else self.learner._predict(fit.model, self.at)
        prediction = anchored(prediction, self.kind, fit, self.scorer.weight)
        return Output(
            sums=PredictionChanges.of(prediction, self.reference, self.kind, ~kept.scores[0].failed), kept=kept
        )


@partial(on_host, static_argnums=0)
def _summary(seeds: int, reference: jax.Array, tally: Tally) -> list[Stability]:
    return [s.by_entry(lambda entry: summarised(reference, tally.sums, entry, seeds, tally)) for s in tally.kept.scores]


@public
def stability(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    plan: plans.Plan = plans.Bootstrap(200),
    seeds: int = 1,
    at: Tree = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> Any:
    """How much each row's prediction, and the risk, vary over refits.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        plan: the samples to refit on. `Bayesian` tests no rows, so the variances of the risk are then NaN.
        seeds: the number of fits of each split, each with its own key. With two or more, a one-way analysis of variance
            parts the risk's variance into that from the data and that from the seed.
        at: the rows whose predictions are watched, in the form of `x`; by default `x`.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Stability`, with each row's `.spread`, `.mape` and `.flips`.

    References:
        Riley and Collins (2023), "Stability of clinical prediction models developed using statistical or machine
        learning methods".

    >>> from jaxrisk import learners, losses
    >>> y = np.arange(100.0)
    >>> result = stability(0, learners.constant(), y, y, loss=losses.squared, at=[0.0])
    >>> round(float(result.spread[0]))  # The standard error of the mean.
    3
    """
    key = random_key(key)
    learner = checked_learner(learner)
    seeds = whole_number(seeds, "seeds")
    problem, schema = checked_problem(
        [learner], x, y, loss, plan, weight, test_weight, (), on_failure, shows_scores=True, needs_test_rows=False
    )
    kind = kind_of(learner, problem)
    rows = None if at is None else new_rows(learner, schema, at)
    with running(run, "stability", key=key, learner=learner, seeds=seeds, at=rows, **problem.parts()) as run:
        job, all_rows = job_and_fit(key, learner, replace(problem, keeps_models=at is not None).for_fitting())
        reference = all_rows.prediction if at is None else predictions(learner, all_rows.model, rows)
        reference = _anchored(reference, kind, all_rows, problem.test_weight)
        job = replace(job, own_draw=Partial(_draw, job.splitter, np.int32(seeds)))
        tally = replicate(
            _StabilityScorer(Scorer.of(problem), learner, rows, reference, kind), seeds * problem.count, run, job
        )
    results = _summary(seeds, _shown(reference, kind), tally)
    warn_or_raise([flags(awaited(all_rows.info))], troubles("fit"))
    return reported(loss, results, schema, problem.sample.y)
