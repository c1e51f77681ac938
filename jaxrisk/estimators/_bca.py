"""The bias-corrected and accelerated interval (Efron 1987), and the quantiles of a bootstrap distribution."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri

from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, by_row
from jaxrisk.engine._batch import Output
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.estimators._statistic import Statistic, unit_count
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._units import Units

_Jackknife = tuple[Statistic, jax.Array, jax.Array | None]


@compiled
def _prepare(statistic: Statistic, plan: Plan) -> _Jackknife:
    unit = Units.of(statistic.n, None, plan.groups, None).position
    return statistic, unit, statistic.members(unit)


def _deleted(context: _Jackknife, b: jax.Array) -> Output:
    statistic, unit, members = context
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
    context = _prepare(statistic, plan)
    return _skewness(plan, context[1], replicate(_deleted, context, unit_count(plan, statistic.n), run).kept)


def adjusted(z: jax.Array, values: jax.Array, estimate: jax.Array, error: jax.Array, a: jax.Array) -> jax.Array:
    """The share of the distribution that BCa puts in place of the normal quantile `z`."""
    # Ties count half, and rounding must not break them.
    slack = 2 * jnp.finfo(values.dtype).eps * (jnp.abs(estimate) + error)
    below = jnp.sum(values < estimate - slack, axis=0) + jnp.sum(values <= estimate + slack, axis=0)
    bias = ndtri(below / (2 * jnp.sum(~jnp.isnan(values), axis=0)))
    stretch = jnp.maximum(1 - a * (bias + z), 1e-6)  # Past its pole, the formula would change tails.
    return jnp.where(jnp.isfinite(bias), ndtr(bias + (bias + z) / stretch), jnp.nan)


def quantile(ordered: jax.Array, share: jax.Array) -> jax.Array:
    """NumPy's linear quantile along sorted rows that end in their NaNs, with a `share` for each entry."""
    last = jnp.sum(~jnp.isnan(ordered), axis=0) - 1
    place = share * last
    index = jnp.floor(place).astype(last.dtype)
    below, above = jnp.take_along_axis(ordered, jnp.stack([index, jnp.minimum(index + 1, last)]), axis=0)
    return below + (place - index) * (above - below)
