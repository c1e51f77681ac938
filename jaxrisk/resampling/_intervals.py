"""Student's distribution, and intervals that keep to the range of what they estimate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.host import namespace, special, stop_gradient
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, is_traced, pytree
from jaxrisk.data._options import fraction


class Interval(NamedTuple):
    """Two limits, each shaped like the estimate.

    Attributes:
        low: the lower one.
        high: the upper one.
    """

    low: Tree
    high: Tree


def t_tail(t: jax.Array, degrees_of_freedom: jax.Array) -> jax.Array:
    """The chance that Student's t exceeds `t` in absolute value."""
    if namespace(t, degrees_of_freedom) is np:
        return 2 * scipy.special.stdtr(degrees_of_freedom, -abs(t))
    t = jnp.abs(jnp.asarray(t, float))
    degrees_of_freedom = jnp.asarray(degrees_of_freedom, float)
    # The incomplete beta function loses digits in float32 at many degrees of freedom, where Hill's
    # normalising transformation is good to rounding.
    few = jax.scipy.special.betainc(degrees_of_freedom / 2, 0.5, degrees_of_freedom / (degrees_of_freedom + t**2))
    scale = 48 * (degrees_of_freedom - 0.5) ** 2
    z = jnp.sqrt((degrees_of_freedom - 0.5) * jnp.log1p(t**2 / degrees_of_freedom))
    return jnp.where(degrees_of_freedom < 100, few, 2 * jax.scipy.special.ndtr(-z * (1 + (z**2 + 3) / scale)))


def two_sided(difference: jax.Array, error: jax.Array, degrees_of_freedom: jax.Array) -> jax.Array:
    """The p-value of the t test. Without any spread, it is 1 for no difference and else 0."""
    xp = namespace(difference, error)
    tail = t_tail(stop_gradient(ratio(difference, error, 0)), degrees_of_freedom)
    return xp.where(error == 0, xp.where(difference == 0, 1, 0.0), tail)


def t_quantile(level: ArrayLike, degrees_of_freedom: ArrayLike) -> Any:
    """The `t` that `abs(T)` stays below with chance `level`. NaN without a degree of freedom."""
    fraction(level, "level")
    if not is_traced((level, degrees_of_freedom)):
        return scipy.special.stdtrit(np.asarray(degrees_of_freedom, float), (1 + np.asarray(level, float)) / 2)
    level, degrees_of_freedom = jnp.broadcast_arrays(
        *lax.stop_gradient((jnp.asarray(level, float), jnp.minimum(jnp.asarray(degrees_of_freedom, float), 1e9)))
    )

    def halve(step: jax.Array, log_t: jax.Array) -> jax.Array:
        return log_t + jnp.where(t_tail(jnp.exp(log_t), degrees_of_freedom) > 1 - level, 8.0, -8.0) / 2.0**step

    return jnp.where(degrees_of_freedom > 0, jnp.exp(lax.fori_loop(0, 30, halve, jnp.zeros_like(level))), jnp.nan)


def t_interval(centre: jax.Array, error: jax.Array, degrees_of_freedom: ArrayLike, level: ArrayLike) -> Interval:
    margin = t_quantile(level, degrees_of_freedom) * error
    return Interval(centre - margin, centre + margin)


def simultaneous_z(deviations: jax.Array, level: ArrayLike) -> jax.Array:
    """The size that this share of the replicates stay within in every entry, and at least that for one normal entry.

    `deviations` is `(replicates, entries)`, in standard errors. Those that are not finite have no say.
    """
    xp = namespace(deviations)
    largest = xp.max(xp.where(xp.isfinite(deviations), abs(stop_gradient(deviations)), -1), axis=1)
    ordered = xp.sort(xp.where(largest >= 0, largest, np.inf))
    place = xp.ceil(level * xp.sum(largest >= 0)).astype(int) - 1
    return xp.maximum(xp.where(place >= 0, ordered[place], 0), special(deviations).ndtri((1 + level) / 2))


def _skewed(quantile: jax.Array, skewness: jax.Array) -> jax.Array:
    """A quantile of the t statistic of skewed terms, by Hall's (1992) cubic transformation."""
    shifted = quantile - skewness / 6
    root = namespace(shifted).cbrt(1 + skewness * shifted)
    return 3 * shifted / (root**2 + root + 1)


@pytree
class Shape:
    """What makes the interval round an estimate asymmetric."""

    least: jax.Array  # The range of the measure.
    most: jax.Array
    skewness: jax.Array  # Of the estimate.
    units: jax.Array  # One more row or group could move a bounded measure by its range over this.
    heaviest: jax.Array  # The fraction of an unbounded loss that one unit holds, if that is too much to trust; else 0.

    def interval(self, centre: jax.Array, error: jax.Array, quantile: jax.Array, level: ArrayLike) -> Interval:
        """The widest of three: Student's on a scale without ends, Hall's, and room for rows of a kind not seen."""
        xp = namespace(centre, error, quantile)
        # The scale is log(x - least) - log(most - x), without the term of an end that is infinite.
        below, above = (ratio(xp.ones_like(centre), gap, 0) for gap in (centre - self.least, self.most - centre))
        margin = xp.minimum(quantile * error * (below + above), 30)
        squared = special(centre).ndtri((1 - level) / 2) ** 2
        unseen = xp.where(xp.isfinite(self.most - self.least), squared / (self.units + squared), 0)

        def reach(side: int, end: jax.Array) -> jax.Array:
            scaled = side * ratio(xp.expm1(side * margin), above * xp.exp(side * margin) + below, 0)
            # Without skewness Hall's is the symmetric interval, which serves only if the range has no end.
            skewed = xp.where((self.skewness == 0) & (margin > 0), 0, error * _skewed(quantile, side * -self.skewness))
            return xp.maximum(xp.maximum(scaled, skewed), unseen * xp.where(unseen > 0, side * (end - centre), 0))

        low = centre - reach(-1, self.least)
        high = centre + reach(1, self.most)
        return Interval(xp.maximum(low, self.least), xp.minimum(high, self.most))
