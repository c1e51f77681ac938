"""The sampling variance of a mean loss, taken over units: rows, or whole groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._backends import xp as backend
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import ratio, weighted_mean


def unit_sums(values: jax.Array, unit: jax.Array | None) -> jax.Array:
    """`unit` codes each row's group as a number below `n`; None makes every row a unit."""
    if unit is None:
        return values
    xp = namespace(values, unit)
    return xp.bincount(unit, values, len(unit)) if xp is np else backend.segment_sum(values, unit, len(unit))


class Moments(NamedTuple):
    """A weighted mean, and sums over units of their weight `w` and their weighted residual `r`."""

    mean: jax.Array
    units: jax.Array  # Of positive weight.
    w: jax.Array
    ww: jax.Array
    rw: jax.Array
    rr: jax.Array

    @staticmethod
    def of(values: jax.Array, weight: jax.Array, unit: jax.Array | None) -> "Moments":
        mean = weighted_mean(values, weight)
        residual = jnp.where((weight == 0) & ~jnp.isfinite(values - mean), 0, values - mean)
        w = unit_sums(weight, unit)
        r = unit_sums(weight * residual, unit)
        return Moments(mean, jnp.sum(w > 0, dtype=w.dtype), w.sum(), jnp.sum(w * w), jnp.sum(r * w), jnp.sum(r * r))

    @property
    def variance(self) -> jax.Array:
        """Of `mean`. For units of equal weight it is their variance (ddof 1) over their number."""
        return ratio(self.rr * self.units, self.w**2 * namespace(self.units).maximum(self.units - 1, 0))

    def pooled(self, present: jax.Array, axis: int | None = None) -> "Moments":
        """Of the stacked parts where `present` is true, as if they were one sample."""
        xp = namespace(self.mean)
        parts = Moments(*(xp.where(present, field, 0) for field in self))
        mean = ratio((parts.mean * parts.w).sum(axis, keepdims=True), parts.w.sum(axis, keepdims=True))
        gap = xp.where(present, parts.mean - mean, 0)
        rw = parts.rw + gap * parts.ww
        rr = parts.rr + gap * (2 * parts.rw + gap * parts.ww)
        return Moments(mean.squeeze(axis), *(a.sum(axis) for a in (parts.units, parts.w, parts.ww, rw, rr)))
