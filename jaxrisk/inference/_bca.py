"""The bias-corrected and accelerated interval (Efron 1987), and the quantiles of a bootstrap distribution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace, special
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, by_row
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.inference._statistic import Statistic, unit_count
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._units import Units


@compiled
def _prepare(statistic: Statistic, plan: Plan) -> tuple[Statistic, jax.Array, jax.Array | None]:
    unit = Units.of(statistic.n, None, plan.groups, None).position
    return statistic, unit, statistic.members(unit)


def _deleted(statistic: Statistic, unit: jax.Array, members: jax.Array | None, b: jax.Array) -> Output:
    return Output(kept=statistic.without(unit, members, b))


@compiled
def _skewness(plan: Plan, unit: jax.Array, deleted: Tree) -> Tree:
    count, units = len(jax.tree.leaves(deleted)[0]), Units.of(len(unit), plan.strata, plan.groups, None)
    stratum, size = (jnp.zeros(count, jnp.int32).at[unit].set(v) for v in (units.start, units.size))
    member = jnp.zeros(count, jnp.int32).at[stratum].max(jnp.where(size > 0, jnp.arange(count, dtype=jnp.int32), 0))

    def of(values: jax.Array) -> jax.Array:
        sizes = by_row(jnp.maximum(size, 1), values)
        # A stratum of one unit never varies. Equal values must give exactly 0, not the skewness of rounding.
        gaps = jnp.where(sizes > 1, values - values[member[stratum]], 0)
        influence = (sizes - 1) / sizes * (jax.ops.segment_sum(gaps, stratum, count)[stratum] / sizes - gaps)
        influence = ratio(influence, lax.stop_gradient(jnp.abs(influence).max(axis=0)), 0)
        return jnp.sum(influence**3, axis=0) / (6 * jnp.maximum(jnp.sum(influence**2, axis=0), 1) ** 1.5)

    return jax.tree.map(of, deleted)


def acceleration(statistic: Statistic, plan: Plan, run: Run) -> Tree:
    """From a jackknife that deletes whole groups and centres within strata."""
    statistic, unit, members = _prepare(statistic, plan._uncounted())
    deleted = replicate(Partial(_deleted, statistic, unit, members), unit_count(plan, statistic.n), run).kept
    return _skewness(plan._uncounted(), unit, deleted)


def bias(values: jax.Array, estimate: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The median bias in normal units, and whether it is left at 0 because the estimate lies at a bound."""
    xp = namespace(values)
    # Ties count half, and rounding must not break them.
    slack = 2 * np.finfo(values.dtype).eps * (xp.abs(estimate) + error)
    sides = values < estimate - slack, values <= estimate + slack, ~xp.isnan(values)
    below, up_to, count = (xp.sum(side, axis=0, dtype=values.dtype) for side in sides)
    at_bound = (up_to > below) & ((below == 0) != (up_to == count))
    return xp.where(at_bound, 0, special(values).ndtri((below + up_to) / (2 * count))), at_bound


def adjusted(z: jax.Array, bias: jax.Array, a: jax.Array) -> jax.Array:
    """The level of the quantile that BCa puts in place of the normal quantile `z`."""
    xp = namespace(bias)
    stretch = xp.maximum(1 - a * (bias + z), 1e-6)  # Past its pole, the formula would change tails.
    return xp.where(xp.isfinite(bias), special(bias).ndtr(bias + (bias + z) / stretch), np.nan)


def quantile(ordered: jax.Array, level: jax.Array) -> jax.Array:
    """NumPy's linear quantile along sorted rows that end in their NaNs, with a `level` for each entry."""
    xp = namespace(ordered)
    last = xp.sum(~xp.isnan(ordered), axis=0) - 1
    place = level * last
    index = xp.floor(xp.nan_to_num(place)).astype(last.dtype)
    below, above = xp.take_along_axis(ordered, xp.stack([index, xp.minimum(index + 1, last)]), axis=0)
    return below + (place - index) * (above - below)
