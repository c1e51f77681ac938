"""The conservative Z interval, from random splits of the data and of its halves (Nadeau and Bengio 2003)."""

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import safe_sqrt, weighted_mean
from jaxrisk._pytree import replace, take
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.plans._random import stream_of
from jaxrisk.plans._random_split import subset, tested_count
from jaxrisk.plans._units import Units
from jaxrisk.resampling._intervals import SPLIT_TEST
from jaxrisk.resampling._job import Draw, Job
from jaxrisk.resampling._scoring import Scores

_HALVINGS = 10
BLOCKS = 1 + 2 * _HALVINGS  # All the data is split, and then each half.


def train_units(units: int) -> list[int]:
    if units < 4:
        raise ValueError(f"conservative_z needs at least 4 rows or groups to halve, but there are {units}.")
    return [size - tested_count(SPLIT_TEST, units) for size in (units, units // 2, units - units // 2)]


def blocks(job: Job) -> Units:
    """Stacked: the units of all the data, then those of each half, in pairs."""
    plan, n = job.splitter.plan, len(job.problem.test_weight)
    halving = replace(plans.KFold(2, _HALVINGS), strata=plan.strata, groups=plan.groups)
    halves = jax.vmap(Splitter.of(halving, job.spare_key, n))(jnp.arange(2 * _HALVINGS)).test > 0
    active = jnp.concatenate([jnp.ones((1, n), bool), halves])
    return jax.vmap(lambda rows: Units.of(n, plan.strata, plan.groups, rows))(active)


def draw(splitter: Splitter, blocks: Units, repeats: jax.Array, b: jax.Array) -> Draw:
    """A half tests as many units as the whole does."""
    units = take(blocks, b // repeats)
    test = subset(stream_of(splitter.seed, b), units, tested_count(SPLIT_TEST, splitter.units.total))
    return Draw(b, Split(units.active & ~test, test))


def estimate(scores: Scores) -> tuple[jax.Array, jax.Array]:
    """The centre and the standard error."""
    present = scores.has_value(scores.test).reshape(BLOCKS, -1)
    block = weighted_mean(scores.test.reshape(BLOCKS, -1), present)
    both = present[1::2].any(axis=1) & present[2::2].any(axis=1)
    gaps = namespace(block).where(both, block[1::2] - block[2::2], 0)
    return block[0], safe_sqrt(weighted_mean(gaps**2, both) / 2)
