"""The bias-corrected and accelerated interval (Efron 1987)."""

import jax
import numpy as np

from jaxrisk._numerics.host import namespace, special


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
