"""Intervals, and Student's quantiles for them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

from jaxrisk._inputs.options import share
from jaxrisk._pytree import is_traced


class Interval(NamedTuple):
    low: Any
    high: Any


def t_tail(t: Any, freedom: Any) -> jax.Array:
    """The chance that Student's t exceeds `t` in absolute value."""
    t, freedom = jnp.abs(jnp.asarray(t, float)), jnp.asarray(freedom, float)
    # The incomplete beta function loses digits in float32 at many degrees of freedom, where Hill's
    # normalising transformation is good to rounding.
    few = jax.scipy.special.betainc(freedom / 2, 0.5, freedom / (freedom + t**2))
    scale = 48 * (freedom - 0.5) ** 2
    z = jnp.sqrt((freedom - 0.5) * jnp.log1p(t**2 / freedom))
    return jnp.where(freedom < 100, few, 2 * jax.scipy.special.ndtr(-z * (1 + (z**2 + 3) / scale)))


def t_quantile(level: Any, freedom: Any) -> Any:
    """The `t` that `abs(T)` stays below with chance `level`. NaN without a degree of freedom."""
    share(level, "level")
    if not is_traced((level, freedom)):
        return scipy.special.stdtrit(np.asarray(freedom, float), (1 + np.asarray(level, float)) / 2)
    level, freedom = jnp.broadcast_arrays(*lax.stop_gradient((jnp.asarray(level, float), jnp.asarray(freedom, float))))

    def halve(step: jax.Array, log_t: jax.Array) -> jax.Array:
        return log_t + jnp.where(t_tail(jnp.exp(log_t), freedom) > 1 - level, 8.0, -8.0) / 2.0**step

    return jnp.where(freedom > 0, jnp.exp(lax.fori_loop(0, 30, halve, jnp.zeros_like(level))), jnp.nan)


def t_interval(centre: Any, error: Any, freedom: Any, level: Any) -> Interval:
    margin = t_quantile(level, freedom) * error
    return Interval(centre - margin, centre + margin)
