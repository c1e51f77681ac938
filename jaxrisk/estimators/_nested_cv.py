"""The nested cross-validation interval (Bates, Hastie and Tibshirani 2023)."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import safe_sqrt, weighted_mean
from jaxrisk.estimators._moments import Moments
from jaxrisk.learners._protocol import Fit
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._scoring import Scorer, Scores

FOLDS = 5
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


def estimate(scores: Scores, losses: Moments, units: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The centre and the standard error."""
    xp = namespace(scores.test)
    # Entry [repeat, i, j]: the losses on fold j of the fit without folds i and j.
    pair = np.zeros((FOLDS, FOLDS), int)
    pair[tuple(_PAIRS.T)] = pair[tuple(_PAIRS.T[::-1])] = np.arange(FITS)
    fit = np.arange(0, len(scores.failed), FITS)[:, None, None] + pair
    table = Moments(*(field[fit, np.triu(np.ones_like(pair))] for field in losses))
    present, is_outer = (table.units > 0) & ~scores.failed[fit], np.eye(FOLDS, dtype=bool)

    inner, outer = table.pooled(present & ~is_outer, axis=2), table.pooled(present & is_outer, axis=2)
    usable = (inner.units > 0) & (outer.units > 1)
    excess = xp.where(usable, inner.mean - outer.mean, 0) ** 2 - outer.variance
    error = safe_sqrt((FOLDS - 1) / FOLDS * weighted_mean(excess.ravel(), usable.ravel()))

    inner, outer = inner.pooled(inner.units > 0), outer.pooled(outer.units > 0)
    naive = safe_sqrt(inner.variance * inner.units / units)
    centre = inner.mean - (1 + (FOLDS - 2) / FOLDS) * (inner.mean - outer.mean)
    return centre, xp.clip(error, naive, FOLDS**0.5 * naive)
