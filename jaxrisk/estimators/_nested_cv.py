"""The nested cross-validation interval (Bates, Hastie and Tibshirani 2024)."""

from itertools import combinations
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.learners._protocol import Fit
from jaxrisk.plans import KFold
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._moments import Moments
from jaxrisk.resampling._overlap import Estimate, error_of_mean
from jaxrisk.resampling._scoring import RowSums, Scorer, Scores

FOLDS = 5
REPEATS = 100
_DEALS = 2000
# The folds that each fit of a repeat leaves out. The fit without i and j is an inner fit for both.
_PAIRS = np.stack(np.triu_indices(FOLDS), axis=1).astype(np.int32)
FITS = len(_PAIRS)


def train_units(units: int) -> list[int]:
    if units < 2 * FOLDS:
        raise ValueError(
            f"nested_cv needs at least {2 * FOLDS} rows or groups, two for each fold, but there are {units}."
        )
    folds = [(units + k) // FOLDS for k in range(FOLDS)]
    return [units - sum(out) for size in (1, 2) for out in combinations(folds, size)]


def draw(splitter: Splitter, b: jax.Array) -> Draw:
    """With the fit's two test folds `(2, n)` as the extra. For an outer fit they are the same."""
    repeat, pair = jnp.divmod(b, FITS)
    folds = jax.vmap(splitter)(repeat * FOLDS + jnp.asarray(_PAIRS)[pair]).test
    test = jnp.maximum(*folds)
    return Draw(b, Split(1 - test, test), folds)


def fold_losses(scorer: Scorer, unit: jax.Array | None, drawn: Draw, fit: Fit) -> list[Moments]:
    weights = drawn.extra * (scorer.weight / scorer.weight.max())
    return [
        jax.vmap(Moments.of, (None, 0, None))(loss(fit.prediction, scorer.y), weights, unit) for loss in scorer.measures
    ]


def _gaps(splitter: Splitter, rows: tuple[RowSums, ...], weight: jax.Array, repeat: jax.Array) -> Output:
    """For each loss: the mean squared gap between a fold and the rest, if each row had its mean loss in every fit."""
    values = jnp.stack([ratio(each.loss, each.times, 0) for each in rows])[:, None]
    tests = cast(KFold, splitter.plan)._tests(splitter.seed, splitter.units, repeat, jnp.arange(FOLDS)[:, None])
    fold, rest = (jnp.where(side, weight, 0) for side in (tests, ~tests))
    usable = (fold.sum(axis=1) > 0) & (rest.sum(axis=1) > 0)
    return Output(
        kept=weighted_mean(jnp.where(usable, weighted_mean(values, fold) - weighted_mean(values, rest), 0) ** 2, usable)
    )


def luck(splitter: Splitter, rows: tuple[RowSums, ...], weight: jax.Array) -> jax.Array:
    """How far the squared gaps of the repeats that ran exceed those of far more repeats, which need no fits.

    Most of a gap is the luck of which rows a fold got. Taking that out steadies the standard error over keys.
    """
    gaps = replicate(Partial(_gaps, splitter, rows, weight), _DEALS, Run()).kept
    return gaps[:REPEATS].mean(axis=0) - gaps.mean(axis=0)


def estimate(scores: Scores, losses: Moments, luck: jax.Array, units: jax.Array, ends: tuple[float, float]) -> Estimate:
    xp = namespace(scores.test)
    # Entry [repeat, i, j]: the losses on fold j of the fit without folds i and j.
    pair = np.zeros((FOLDS, FOLDS), int)
    pair[tuple(_PAIRS.T)] = pair[tuple(_PAIRS.T[::-1])] = np.arange(FITS)
    fit = np.arange(0, len(scores.failed), FITS)[:, None, None] + pair
    table = Moments(*(field[fit, np.triu(np.ones_like(pair))] for field in losses))
    present = (table.units > 0) & ~scores.failed[fit]
    is_outer = np.eye(FOLDS, dtype=bool)

    inner = table.pooled(present & ~is_outer, axis=2)
    outer = table.pooled(present & is_outer, axis=2)
    usable = (inner.units > 0) & (outer.units > 1)
    excess = xp.where(usable, inner.mean - outer.mean, 0) ** 2 - outer.variance
    error = safe_sqrt((FOLDS - 1) / FOLDS * (weighted_mean(excess.ravel(), usable.ravel()) - luck))

    def centre(inner: jax.Array, outer: jax.Array) -> jax.Array:
        """Past the outer fits, to a fit on all rows; but never over half of the way to an end of the range."""
        return xp.clip(outer + (FOLDS - 2) / FOLDS * (outer - inner), (outer + ends[0]) / 2, (outer + ends[1]) / 2)

    each = centre(*(side.pooled(side.units > 0, axis=1).mean for side in (inner, outer)))
    inner = inner.pooled(inner.units > 0)
    outer = outer.pooled(outer.units > 0)
    naive = safe_sqrt(inner.variance * inner.units / units)
    error = xp.clip(error, naive, FOLDS**0.5 * naive)
    return Estimate(centre(inner.mean, outer.mean), error, error_of_mean(each, ~xp.isnan(each)))
