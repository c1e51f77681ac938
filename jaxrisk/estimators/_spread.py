"""The sampling variance of a mean loss, taken over units: rows, or whole groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrisk._numerics.masked import ratio, weighted_mean


def unit_sums(values: jax.Array, unit: jax.Array | None) -> jax.Array:
    """`unit` codes each row's group as a number below `n`; None makes every row a unit."""
    return values if unit is None else jax.ops.segment_sum(values, unit, len(unit))


class Spread(NamedTuple):
    """A weighted mean, and sums over units of their weight `w` and their weighted residual `r`."""

    mean: jax.Array
    units: jax.Array  # Of positive weight.
    w: jax.Array
    ww: jax.Array
    rw: jax.Array
    rr: jax.Array

    @staticmethod
    def of(values: jax.Array, weight: jax.Array, unit: jax.Array | None) -> "Spread":
        mean = weighted_mean(values, weight)
        residual = jnp.where((weight == 0) & ~jnp.isfinite(values - mean), 0, values - mean)
        w, r = unit_sums(weight, unit), unit_sums(weight * residual, unit)
        return Spread(mean, jnp.sum(w > 0, dtype=w.dtype), w.sum(), jnp.sum(w * w), jnp.sum(r * w), jnp.sum(r * r))

    @property
    def variance(self) -> jax.Array:
        """Of `mean`. For units of equal weight it is their variance (ddof 1) over their number."""
        return ratio(self.rr * self.units, self.w**2 * jnp.maximum(self.units - 1, 0))

    def pooled(self, counts: jax.Array, axis: int | None = None) -> "Spread":
        """Of the stacked parts where `counts` is true, as if they were one sample."""
        parts = Spread(*(jnp.where(counts, field, 0) for field in self))
        mean = ratio(jnp.sum(parts.mean * parts.w, axis, keepdims=True), parts.w.sum(axis, keepdims=True))
        gap = jnp.where(counts, parts.mean - mean, 0)
        rw, rr = parts.rw + gap * parts.ww, parts.rr + gap * (2 * parts.rw + gap * parts.ww)
        return Spread(mean.squeeze(axis), *(a.sum(axis) for a in (parts.units, parts.w, parts.ww, rw, rr)))
