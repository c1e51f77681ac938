"""Splits that test a tenth of the data, and the t statistic that allows for their overlap (Nadeau and Bengio 2003)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk import plans
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, safe_sqrt, weighted_mean
from jaxrisk._pytree import Count, replace
from jaxrisk.data._options import whole_number
from jaxrisk.plans._plan import Splitter
from jaxrisk.plans._random_split import tested_count
from jaxrisk.resampling._problem import Problem

FOLDS = 10
SPLIT_TEST = 1 / FOLDS
# However unstable the learner, this many passes leave a Monte-Carlo error of under a fifth of the standard error.
PASSES = 20
# Passes count as this many splits. With all 200, the test rejects a true null too often for unstable learners.
_ALLOWANCE = 25


def with_splits(problem: Problem, repeats: int | None) -> Problem:
    """`repeats` random splits; by default passes of ten folds, which are steadier as they test all rows equally.

    The problem's plan is a hold-out with the user's strata and groups. Of ten folds, some may have no group to test.
    """
    ids = {"strata": problem.plan.strata, "groups": problem.plan.groups}
    if repeats is not None:
        return replace(problem, plan=replace(plans.MonteCarlo(whole_number(repeats, "repeats", 2), SPLIT_TEST), **ids))
    problem = replace(problem, plan=replace(plans.KFold(FOLDS, PASSES), **ids))
    return problem.with_sizes(lambda units: [units - fold for fold in fold_sizes(units)])


def fold_sizes(units: int) -> list[int]:
    return [units // FOLDS + (fold < units % FOLDS) for fold in range(FOLDS)]


class Estimate(NamedTuple):
    centre: jax.Array
    standard_error: jax.Array
    monte_carlo_error: jax.Array  # The deviation of `centre` over keys.
    freedom: jax.Array | float = np.inf


def error_of_mean(values: jax.Array, present: jax.Array, in_passes: bool = False) -> jax.Array:
    """Over independent values, or over passes of ten folds."""
    if in_passes:
        values, present = (part.reshape(*part.shape[:-1], -1, FOLDS) for part in (values, present))
        values, present = weighted_mean(values, present), present.any(axis=-1)
    return deviation(values, present) / safe_sqrt(present.sum(axis=-1, dtype=values.dtype))


@compiled
def tested_for_trained(splitter: Splitter, count: Count) -> jax.Array:
    """The test rows for each training row, over a few of a plan's `count` splits."""
    train, test = jax.vmap(splitter)(jnp.arange(FOLDS) * (count / FOLDS) // 1)
    return jnp.sum(test > 0) / jnp.sum(train > 0)


def overlapping_t(values: jax.Array, present: jax.Array, overlap: jax.Array) -> Estimate:
    """The mean over any plan's splits, along the last axis. `overlap` is from `tested_for_trained`."""
    xp = namespace(values, overlap)
    splits = present.sum(axis=-1).astype(values.dtype)
    counted = xp.minimum(splits, _ALLOWANCE / (FOLDS - 1) / overlap)  # In the proportion that ten folds have.
    error = deviation(values, present) * (1 / counted + overlap) ** 0.5
    return Estimate(weighted_mean(values, present), error, np.nan * error, splits - 1)


def corrected_t(values: jax.Array, present: jax.Array, undefined: Count, units: Count, in_passes: bool) -> Estimate:
    """The mean of the splits' values that are `present`. In `undefined` others, a score had no value."""
    xp, counts = namespace(values), (present.sum(axis=-1), undefined, tested_count(SPLIT_TEST, units), units)
    splits, undefined, tested, units = (xp.asarray(count, values.dtype) for count in counts)
    # A class too rare to reach every test set is tested in larger parts by those that it does reach.
    tested = xp.minimum(tested * (1 + undefined / splits), xp.maximum(units / 2, tested))
    error = (
        deviation(values, present)
        * (1 / (xp.minimum(splits, _ALLOWANCE) if in_passes else splits) + tested / (units - tested)) ** 0.5
    )
    freedom = (xp.minimum(splits, units) if in_passes else splits) - 1
    return Estimate(weighted_mean(values, present), error, error_of_mean(values, present, in_passes), freedom)
