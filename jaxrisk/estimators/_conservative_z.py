"""The conservative Z interval, from splits of the data and of its halves (Nadeau and Bengio 2003).

A half tests as many units as the whole does. By default the splits are folds; given `repeats`, they are random.
"""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._numerics.compiling import deferred
from jaxrisk._numerics.host import namespace, special
from jaxrisk._numerics.masked import safe_sqrt, weighted_mean
from jaxrisk._pytree import replace, take
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.plans._random import stream_of
from jaxrisk.plans._random_split import subset, tested_count
from jaxrisk.plans._units import Units
from jaxrisk.resampling._intervals import Interval, Shape
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._overlap import FOLDS, PASSES, SPLIT_TEST, Estimate, error_of_mean, fold_sizes
from jaxrisk.resampling._problem import Problem
from jaxrisk.resampling._scoring import Scores

_FOLD_HALVINGS = 100  # The standard error then varies over keys by under a tenth.
_RANDOM_HALVINGS = 10


def with_halves(problem: Problem) -> Problem:
    def train_units(units: int) -> list[int]:
        if units < 4:
            raise ValueError(f"conservative_z needs at least 4 rows or groups to halve, but there are {units}.")
        if isinstance(problem.plan, plans.KFold):
            folds = fold_sizes(units)
            return [sum(part) - fold for part in (folds, folds[::2], folds[1::2]) for fold in part]
        return [size - tested_count(SPLIT_TEST, units) for size in (units, units // 2, units - units // 2)]

    return problem.with_sizes(train_units)


def _draw_fold(splitter: Splitter, b: jax.Array) -> Draw:
    """After the passes over all the data, the even folds of a pass are one half and the odd folds the other."""
    repeat, fold = jnp.divmod(b, FOLDS)
    folds = jnp.arange(FOLDS)[:, None]
    tests = cast(plans.KFold, splitter.plan)._tests(splitter.seed, splitter.units, repeat, folds)
    trains = (folds != fold) & ((repeat < PASSES) | (folds % 2 == fold % 2))
    return Draw(b, Split(jnp.any(tests & trains, axis=0), tests[fold]))


@deferred
def _blocks(job: Job) -> Units:
    """Stacked: the units of all the data, then those of each half, in pairs."""
    plan = job.splitter.plan
    n = len(job.problem.test_weight)
    halving = replace(plans.KFold(2, _RANDOM_HALVINGS), strata=plan.strata, groups=plan.groups)
    halves = jax.vmap(Splitter.of(halving, job.spare_key, n))(jnp.arange(2 * _RANDOM_HALVINGS)).test > 0
    return jax.vmap(lambda rows: plan._units(n, rows))(jnp.concatenate([jnp.ones((1, n), bool), halves]))


def _draw_random(splitter: Splitter, blocks: Units, repeats: jax.Array, b: jax.Array) -> Draw:
    units = take(blocks, b // repeats)
    test = subset(stream_of(splitter.seed, b), units, tested_count(SPLIT_TEST, splitter.units.total))
    return Draw(b, Split(units.active & ~test, test))


def draws(job: Job, count: int, in_passes: bool) -> tuple[Callable[[jax.Array], Draw], int]:
    """The draw stage and its number of fits, where `count` of them are on all the data."""
    if in_passes:
        return Partial(_draw_fold, job.splitter), count + FOLDS * _FOLD_HALVINGS
    return Partial(_draw_random, job.splitter, _blocks(job), np.int32(count)), count * (1 + 2 * _RANDOM_HALVINGS)


def estimate(scores: Scores, in_passes: bool) -> Estimate:
    test = scores.test
    present = scores.has_value(scores.test)
    whole = FOLDS * PASSES if in_passes else len(test) // (1 + 2 * _RANDOM_HALVINGS)

    def by_half(values: jax.Array) -> jax.Array:
        """Of shape (halvings, 2, splits)."""
        return (
            values[whole:].reshape(-1, FOLDS // 2, 2).swapaxes(1, 2)
            if in_passes
            else values[whole:].reshape(-1, 2, whole)
        )

    halves = weighted_mean(by_half(test), by_half(present))
    both = by_half(present).any(axis=2).all(axis=1)
    gaps = namespace(halves).where(both, halves[:, 0] - halves[:, 1], 0)
    error = safe_sqrt(weighted_mean(gaps**2, both) / 2)
    test = test[:whole]
    present = present[:whole]
    return Estimate(weighted_mean(test, present), error, error_of_mean(test, present, in_passes))


def interval(shape: Shape, centre: jax.Array, error: jax.Array, level: jax.Array) -> Interval:
    """The paper's, cut to the range, and stretched where the shape of an estimate from twice the rows asks for more."""
    xp = namespace(centre)
    z = special(centre).ndtri((1 + level) / 2)
    low, high = shape.interval(centre, error / 2**0.5, z, level)
    return Interval(xp.clip(centre - z * error, shape.least, low), xp.clip(centre + z * error, high, shape.most))
