"""Scores of each pass's held-out predictions taken together.

Most scores are biased on the few rows of a fold: on ten rows R² is far too low, and average precision too high. So a
pass is scored whole, and again without each fold, which gives the folds their jackknife pseudo-values.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import Tree, by_row, replace, take
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output, Tally, folded
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Measure, Score
from jaxrisk.plans._plan import Splitter
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._overlap import FOLDS
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Scorer, Scores


def is_of_pairs(measure: Measure) -> bool:
    """A mean over pairs of rows has no bias in a fold, and pooling would pair the predictions of different models."""
    return measure._traits.name in ("auc", "concordance")


def is_pooled(measure: Measure) -> bool:
    return isinstance(measure, Score) and not is_of_pairs(measure)


class _Pass(NamedTuple):
    prediction: Tree
    fold: jax.Array  # Of each row, from 1. It is 0 if the fit that tested the row failed.


def _draw(splitter: Splitter, passes: jax.Array, b: jax.Array) -> Draw:
    """The passes take turns, so that each has one of the engine's buckets to itself."""
    fold, repeat = jnp.divmod(b, passes)
    split = repeat * FOLDS + fold
    return Draw(split, splitter.counts(split))


def _score(scorer: Scorer, drawn: Draw, fit: Fit) -> Output:
    sums, _, kept = scorer(drawn, fit)
    failed = [scores.failed for measure, scores in zip(scorer.measures, kept.scores, strict=True) if is_pooled(measure)]
    tested = (drawn.split.test > 0) & ~jnp.stack(failed).any()
    held_out = jax.tree.map(lambda leaf: jnp.where(by_row(tested, leaf), leaf, 0), fit.prediction)
    return Output(sums.rows, _Pass(held_out, tested * (1 + drawn.replicate % FOLDS)), kept)


def _jackknife(scorer: Scorer, passes: _Pass, b: jax.Array) -> Output:
    """Each score of pass `b`: on all rows, and then without each fold."""
    prediction, fold = take(passes, b)
    weights = scorer.weight * ((fold > 0) & (fold != jnp.arange(FOLDS + 1)[:, None]))
    return Output(
        kept=[
            jax.vmap(cast(Score, measure), (None, None, 0))(prediction, scorer.y, weights)
            if is_pooled(measure)
            else None
            for measure in scorer.measures
        ]
    )


def _with_pseudo_values(scores: Scores, jackknife: jax.Array) -> Scores:
    """Those of a pass have its score for their mean. For a mean loss they would be the folds' own values."""
    xp = namespace(jackknife)
    jackknife = xp.moveaxis(jackknife, (0, 1), (-2, -1))  # Any entries of the score come first.
    all_rows = jackknife[..., :1]
    without = jackknife[..., 1:]
    present = ((scores.test_mass > 0) & ~scores.failed).reshape(-1, FOLDS) & xp.isfinite(without)
    others = present.sum(axis=-1, keepdims=True, dtype=without.dtype) - 1
    without = xp.where(present, without, 0)
    values = all_rows - others * (without - weighted_mean(without, present)[..., None])
    values = xp.where(present, values, xp.nan).reshape(*values.shape[:-2], -1)
    return replace(scores, test=xp.moveaxis(values, -1, 0))


@on_host
def _as_folds(tally: Tally, jackknives: list[jax.Array | None]) -> Tally:
    def in_order(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(FOLDS, -1, *leaf.shape[1:]).swapaxes(0, 1).reshape(leaf.shape)

    kept = jax.tree.map(in_order, tally.kept)
    scores = tuple(
        own if jackknife is None else _with_pseudo_values(own, jackknife)
        for own, jackknife in zip(kept.scores, jackknives, strict=True)
    )
    return tally._replace(kept=kept._replace(scores=scores))


def pooled_tally(job: Job, problem: Problem, run: Run) -> Tally:
    """That of the problem's passes of ten folds, with pseudo-values as the test values of pooled scores."""
    scorer = Scorer.of(problem)
    count = problem.count // FOLDS
    job = replace(job, own_draw=Partial(_draw, job.splitter, jnp.int32(count)))
    tally = replicate(Partial(_score, scorer), problem.count, run, job, buckets=count)
    passes = jax.tree.map(lambda rows: folded(rows, count), tally.buckets)
    jackknives = replicate(Partial(_jackknife, scorer, passes), count, Run()).kept
    return _as_folds(tally._replace(buckets=()), jackknives)
