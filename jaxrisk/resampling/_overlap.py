"""Splits that test a tenth of the data, and t statistics that allow for their overlap (Nadeau and Bengio 2003)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk import plans
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, ratio, safe_sqrt, weighted_mean
from jaxrisk._pytree import Count, replace
from jaxrisk.data._options import whole_number
from jaxrisk.plans._plan import Splitter
from jaxrisk.plans._random_split import tested_count
from jaxrisk.resampling._problem import Problem

FOLDS = 10
SPLIT_TEST = 1 / FOLDS
# However unstable the learner, this many passes leave a Monte-Carlo error of under a fifth of the standard error.
PASSES = 20
# In the corrected t statistic, passes count as this many splits. With all 200, it would be too bold.
ALLOWANCE = 25
# The overlap of the training sets adds at most this share to the variance of a difference. The nearest neighbour, which
# is as unstable as learners get, needs all of it.
_MOST_OVERLAP = 0.7


def with_splits(problem: Problem, repeats: int | None, passes: int = PASSES) -> Problem:
    """`repeats` random splits; by default passes of ten folds, which are steadier as they test all rows equally.

    The problem's plan is a hold-out with the user's strata and groups. Of ten folds, some may have no group to test.
    """
    ids = {"strata": problem.plan.strata, "groups": problem.plan.groups}
    if repeats is not None:
        return replace(problem, plan=replace(plans.MonteCarlo(whole_number(repeats, "repeats", 2), SPLIT_TEST), **ids))
    problem = replace(problem, plan=replace(plans.KFold(FOLDS, passes), **ids))
    return problem.with_sizes(lambda units: [units - fold for fold in fold_sizes(units)])


def fold_sizes(units: int) -> list[int]:
    return [units // FOLDS + (fold < units % FOLDS) for fold in range(FOLDS)]


class Estimate(NamedTuple):
    centre: jax.Array
    standard_error: jax.Array
    monte_carlo_error: jax.Array  # The deviation of `centre` over keys.
    degrees_of_freedom: jax.Array | float = np.inf


def error_of_mean(values: jax.Array, present: jax.Array, in_passes: bool = False) -> jax.Array:
    """Over independent values, or over passes of ten folds."""
    if in_passes:
        values, present = (part.reshape(*part.shape[:-1], -1, FOLDS) for part in (values, present))
        values = weighted_mean(values, present)
        present = present.any(axis=-1)
    return deviation(values, present) / safe_sqrt(present.sum(axis=-1, dtype=values.dtype))


class Passes(NamedTuple):
    """The mean of the folds' values over several passes, and two variances that the passes show."""

    centre: jax.Array
    of_rows: jax.Array  # From the gaps among a pass's folds: that of its mean, if they all tested one model.
    of_passes: jax.Array  # Among the passes' means. All test the same rows, so they differ only by their models.
    repeats: jax.Array
    degrees_of_freedom: jax.Array  # Of `of_rows`, if the passes were independent.

    @staticmethod
    def of(values: jax.Array, mass: jax.Array, folds: int) -> "Passes":
        """Along the last axis. `mass` is what each value counts for, and 0 where there is none."""
        xp = namespace(values, mass)
        mass = xp.asarray(mass, values.dtype)
        values = xp.where(mass > 0, values, 0)
        centre = weighted_mean(values, mass)
        values, mass = (part.reshape(*part.shape[:-1], -1, folds) for part in (values, mass))
        means = weighted_mean(values, mass)
        sizes = xp.sum(mass > 0, axis=-1, dtype=values.dtype)
        count = xp.sum(sizes > 0, axis=-1, dtype=values.dtype)
        degrees_of_freedom = sizes.sum(axis=-1) - count
        shares = ratio(mass, mass.sum(axis=-1, keepdims=True), 0)
        gaps = sizes[..., None] * shares * xp.where(mass > 0, values - means[..., None], 0)
        of_rows = ratio(count * xp.sum(gaps**2, axis=(-2, -1)), degrees_of_freedom * sizes.sum(axis=-1))
        return Passes(centre, of_rows, deviation(means, sizes > 0) ** 2, count, degrees_of_freedom)

    def estimate(self, error: jax.Array, units: Count) -> Estimate:
        xp = namespace(error)
        degrees_of_freedom = xp.minimum(self.degrees_of_freedom, xp.asarray(units, error.dtype) - 1)
        return Estimate(self.centre, error, safe_sqrt(self.of_passes / self.repeats), degrees_of_freedom)


def difference_t(gaps: jax.Array, present: jax.Array, units: Count, folds: int = FOLDS) -> Estimate:
    """The mean gap between two learners over passes of folds, with as much room for the overlap as they show need of.

    Take the terms by which one row's training moves another's loss. They add to the variance of the mean, and over
    `folds - 1` they make that among the passes. The factor between the two comes from `steadiness.py`.
    """
    passes = Passes.of(gaps, present, folds)
    overlap = namespace(gaps).minimum(4 / 9 * (folds - 1) * passes.of_passes, _MOST_OVERLAP * passes.of_rows)
    return passes.estimate(safe_sqrt(passes.of_rows + overlap), units)


@compiled
def tested_for_trained(splitter: Splitter, count: Count) -> jax.Array:
    """The test rows for each training row, over a few of a plan's `count` splits."""
    train, test = jax.vmap(splitter)(jnp.arange(FOLDS) * (count / FOLDS) // 1)
    return jnp.sum(test > 0) / jnp.sum(train > 0)


def overlapping_t(values: jax.Array, present: jax.Array, overlap: jax.Array, allowance: int = ALLOWANCE) -> Estimate:
    """The mean over any plan's splits, along the last axis. `overlap` is from `tested_for_trained`."""
    xp = namespace(values, overlap)
    splits = present.sum(axis=-1).astype(values.dtype)
    counted = xp.minimum(splits, allowance / (FOLDS - 1) / overlap)  # In the proportion that ten folds have.
    error = deviation(values, present) * (1 / counted + overlap) ** 0.5
    return Estimate(weighted_mean(values, present), error, np.nan * error, splits - 1)


def corrected_t(values: jax.Array, present: jax.Array, undefined: Count, units: Count, in_passes: bool) -> Estimate:
    """The mean of the splits' values that are `present`. In `undefined` others, a score had no value."""
    xp = namespace(values)
    counts = (present.sum(axis=-1), undefined, tested_count(SPLIT_TEST, units), units)
    splits, undefined, tested, units = (xp.asarray(count, values.dtype) for count in counts)
    # A class too rare to reach every test set is tested in larger parts by those that it does reach.
    tested = xp.minimum(tested * (1 + undefined / splits), xp.maximum(units / 2, tested))
    error = (
        deviation(values, present)
        * (1 / (xp.minimum(splits, ALLOWANCE) if in_passes else splits) + tested / (units - tested)) ** 0.5
    )
    degrees_of_freedom = (xp.minimum(splits, units) if in_passes else splits) - 1
    return Estimate(
        weighted_mean(values, present), error, error_of_mean(values, present, in_passes), degrees_of_freedom
    )
