"""Intervals, Student's distribution, and the t statistic of overlapping splits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, weighted_mean
from jaxrisk._pytree import Count, Tree, is_traced
from jaxrisk.data._options import fraction
from jaxrisk.plans._random_split import tested_count

SPLIT_TEST = 0.1  # The fraction of the rows, or groups, that each of the corrected t's random splits tests.


class Interval(NamedTuple):
    """Two limits, each shaped like the estimate."""

    low: Tree
    high: Tree


def t_tail(t: jax.Array, freedom: jax.Array) -> jax.Array:
    """The chance that Student's t exceeds `t` in absolute value."""
    if namespace(t, freedom) is np:
        return 2 * scipy.special.stdtr(freedom, -abs(t))
    t, freedom = jnp.abs(jnp.asarray(t, float)), jnp.asarray(freedom, float)
    # The incomplete beta function loses digits in float32 at many degrees of freedom, where Hill's
    # normalising transformation is good to rounding.
    few = jax.scipy.special.betainc(freedom / 2, 0.5, freedom / (freedom + t**2))
    scale = 48 * (freedom - 0.5) ** 2
    z = jnp.sqrt((freedom - 0.5) * jnp.log1p(t**2 / freedom))
    return jnp.where(freedom < 100, few, 2 * jax.scipy.special.ndtr(-z * (1 + (z**2 + 3) / scale)))


def t_quantile(level: ArrayLike, freedom: ArrayLike) -> Any:
    """The `t` that `abs(T)` stays below with chance `level`. NaN without a degree of freedom."""
    fraction(level, "level")
    if not is_traced((level, freedom)):
        return scipy.special.stdtrit(np.asarray(freedom, float), (1 + np.asarray(level, float)) / 2)
    level, freedom = jnp.broadcast_arrays(*lax.stop_gradient((jnp.asarray(level, float), jnp.asarray(freedom, float))))

    def halve(step: jax.Array, log_t: jax.Array) -> jax.Array:
        return log_t + jnp.where(t_tail(jnp.exp(log_t), freedom) > 1 - level, 8.0, -8.0) / 2.0**step

    return jnp.where(freedom > 0, jnp.exp(lax.fori_loop(0, 30, halve, jnp.zeros_like(level))), jnp.nan)


def t_interval(centre: jax.Array, error: jax.Array, freedom: ArrayLike, level: ArrayLike) -> Interval:
    margin = t_quantile(level, freedom) * error
    return Interval(centre - margin, centre + margin)


def corrected_t(values: jax.Array, present: jax.Array, units: Count) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean over random splits, its standard error and degrees of freedom (Nadeau and Bengio 2003)."""
    tested, splits = tested_count(SPLIT_TEST, units), present.sum()
    error = deviation(values, present) * (1 / splits + tested / (units - tested)) ** 0.5
    return weighted_mean(values, present), error, splits - 1
