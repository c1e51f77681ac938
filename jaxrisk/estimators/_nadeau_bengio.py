"""The corrected t and conservative Z intervals, from random splits (Nadeau and Bengio 2003)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._numerics.masked import deviation, root, weighted_mean
from jaxrisk._pytree import replace, take
from jaxrisk.estimators._problem import Job
from jaxrisk.estimators._replicates import Means, has_value
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.plans._random import stream_of
from jaxrisk.plans._random_split import subset, tested_count
from jaxrisk.plans._units import Units

TEST = 0.1
HALVINGS = 10
BLOCKS = 1 + 2 * HALVINGS  # Conservative Z splits all the data, and then each half.


def corrected_t(job: Job, means: Means) -> tuple[jax.Array, jax.Array, Any]:
    """The centre, the standard error and its degrees of freedom."""
    counts, units = has_value(means.test, means.failed), job.splitter.units.total
    tested, splits = tested_count(TEST, units), counts.sum()
    error = deviation(means.test, counts) * jnp.sqrt(1 / splits + tested / (units - tested))
    return weighted_mean(means.test, counts), error, splits - 1


def train_units(units: int) -> list[int]:
    if units < 4:
        raise ValueError(f"conservative_z needs at least 4 rows or groups to halve, but there are {units}.")
    return [size - tested_count(TEST, units) for size in (units, units // 2, units - units // 2)]


def blocks(job: Job) -> Units:
    """Stacked: the units of all the data, then those of each half, in pairs."""
    plan, n = job.splitter.plan, len(job.problem.test_weight)
    halving = replace(plans.KFold(2, HALVINGS), strata=plan.strata, groups=plan.groups)
    halves = jax.vmap(Splitter.of(halving, job.spare_key, n))(jnp.arange(2 * HALVINGS)).test > 0
    active = jnp.concatenate([jnp.ones((1, n), bool), halves])
    return jax.vmap(lambda rows: Units.of(n, plan.strata, plan.groups, rows))(active)


def split(job: Job, blocks: Units, b: jax.Array) -> Split:
    """A half tests as many units as the whole does."""
    units, count = take(blocks, b // job.splitter.count), tested_count(TEST, job.splitter.units.total)
    test = subset(stream_of(job.splitter.seed, b), units, count)
    return Split((units.active & ~test).astype(float), test.astype(float))


def conservative_z(means: Means) -> tuple[jax.Array, jax.Array, Any]:
    """The centre, the standard error, and None for the normal quantile."""
    counts = has_value(means.test, means.failed).reshape(BLOCKS, -1)
    block = weighted_mean(means.test.reshape(BLOCKS, -1), counts)
    both = counts[1::2].any(axis=1) & counts[2::2].any(axis=1)
    return block[0], root(weighted_mean(jnp.where(both, block[1::2] - block[2::2], 0) ** 2, both) / 2), None
