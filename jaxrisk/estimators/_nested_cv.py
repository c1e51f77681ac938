"""The nested cross-validation interval (Bates, Hastie and Tibshirani 2023)."""

from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.masked import root, weighted_mean
from jaxrisk._pytree import Tree, take
from jaxrisk.estimators._problem import Job
from jaxrisk.estimators._replicates import Means
from jaxrisk.estimators._spread import Spread, unit_sums
from jaxrisk.losses._loss import Measure
from jaxrisk.plans._plan import Split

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


def split(job: Job, b: jax.Array) -> tuple[Split, jax.Array]:
    """Fit `b`'s split, and its two test folds `(2, n)`. For an outer fit they are the same."""
    repeat, pair = jnp.divmod(b, FITS)
    folds = jax.vmap(job.splitter)(repeat * FOLDS + jnp.asarray(_PAIRS)[pair]).test
    test = jnp.maximum(*folds)
    return Split(1 - test, test), folds


def _unit(job: Job) -> jax.Array | None:
    return None if job.splitter.plan.groups is None else job.splitter.units.position


def fold_losses(job: Job, loss: Measure, prediction: Tree, folds: jax.Array) -> Spread:
    values, weight = loss(prediction, job.problem.sample.y), job.problem.test_weight
    return jax.vmap(Spread.of, (None, 0, None))(values, folds * (weight / weight.max()), _unit(job))


def estimate(job: Job, means: Means, losses: Spread) -> tuple[jax.Array, jax.Array, Any]:
    """The centre, the standard error, and None for the normal quantile."""
    # Entry [repeat, i, j]: the losses on fold j of the fit without folds i and j.
    pair = np.zeros((FOLDS, FOLDS), int)
    pair[tuple(_PAIRS.T)] = pair[tuple(_PAIRS.T[::-1])] = np.arange(FITS)
    fit = np.arange(0, len(means.failed), FITS)[:, None, None] + pair
    table = take(losses, (fit, np.triu(np.ones_like(pair))))
    counts, is_outer = (table.units > 0) & ~means.failed[fit], np.eye(FOLDS, dtype=bool)

    inner, outer = table.pooled(counts & ~is_outer, axis=2), table.pooled(counts & is_outer, axis=2)
    usable = (inner.units > 0) & (outer.units > 1)
    excess = jnp.where(usable, inner.mean - outer.mean, 0) ** 2 - outer.variance
    error = root((FOLDS - 1) / FOLDS * weighted_mean(excess.ravel(), usable.ravel()))

    inner, outer = inner.pooled(inner.units > 0), outer.pooled(outer.units > 0)
    n = jnp.sum(unit_sums(job.problem.test_weight, _unit(job)) > 0)
    naive = root(inner.variance * inner.units / n)
    centre = inner.mean - (1 + (FOLDS - 2) / FOLDS) * (inner.mean - outer.mean)
    return centre, jnp.clip(error, naive, FOLDS**0.5 * naive), None
