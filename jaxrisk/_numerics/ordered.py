"""Running sums, and weighted quantiles and modes of columns that were sorted once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio

_BLOCK = 32


def running_sum(values: jax.Array, reverse: bool = False) -> jax.Array:
    """`cumsum` along the last axis, as products with a triangle of ones, which on CPU are several times quicker."""
    *lead, n = values.shape
    ones = np.tri(min(n, _BLOCK), dtype=values.dtype)
    ones = ones if reverse else ones.T
    if n <= _BLOCK:
        return dot(values, ones)
    blocks = jnp.pad(values, [(0, 0)] * len(lead) + [(0, -n % _BLOCK)]).reshape(*lead, -1, _BLOCK)
    within = dot(blocks, ones)
    totals, nothing = running_sum(within[..., 0 if reverse else -1], reverse), jnp.zeros((*lead, 1), values.dtype)
    others = jnp.concatenate([totals[..., 1:], nothing] if reverse else [nothing, totals[..., :-1]], axis=-1)
    return (within + others[..., None]).reshape(*lead, -1)[..., :n]


def fetched(values: jax.Array, places: jax.Array) -> jax.Array:
    """`values[places]`, without the checks that cost as much as the fetching."""
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def runs(ordered: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry, the places of the first and the last of its equal neighbours along the last axis."""
    places, axis = lax.broadcasted_iota(jnp.int32, ordered.shape, ordered.ndim - 1), ordered.ndim - 1
    first = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, -1), places, 0), axis)
    ends = jnp.where(ordered != jnp.roll(ordered, -1, -1), places, ordered.shape[-1] - 1)
    return first, lax.cummin(ends, axis, reverse=True)


class Sorted(NamedTuple):
    """Each column of a matrix as a row in rising order. Missing values have no weight."""

    values: jax.Array
    present: jax.Array
    order: jax.Array

    @staticmethod
    def of(x: jax.Array) -> "Sorted":
        order = jnp.argsort(x.T, axis=1)
        values = jnp.take_along_axis(x.T, order, axis=1)
        return Sorted(jnp.where(jnp.isnan(values), 0, values), ~jnp.isnan(values), order)

    def _weights(self, weight: jax.Array) -> jax.Array:
        return jnp.where(self.present, fetched(weight, self.order), 0)

    def quantiles(self, weight: jax.Array, levels: tuple[float, ...]) -> jax.Array:
        """Of shape `(columns, levels)`: NumPy's for whole weights, and continuous in the weights. 0 without any.

        The rows lie along a line, each as long as its weight. A quantile is the mean value in a window of one row.
        """
        weights = self._weights(weight)
        ends, window = running_sum(weights), jnp.minimum(weight.sum() / jnp.sum(weight > 0), 1)

        def at(level: float) -> jax.Array:
            start = level * (ends[:, -1:] - window)
            share = jnp.maximum(jnp.minimum(ends, start + window) - jnp.maximum(ends - weights, start), 0)
            # Measured from a value in the window, a quantile among ties is exactly their value.
            pivot = lax.stop_gradient(jnp.max(jnp.where(share > 0, self.values, -jnp.inf), axis=1))
            pivot = jnp.where(pivot > -jnp.inf, pivot, 0)
            return pivot + ratio(jnp.sum(share * (self.values - pivot[:, None]), axis=1), share.sum(axis=1), 0)

        return jnp.stack([at(level) for level in levels], axis=1)

    def modes(self, weight: jax.Array) -> jax.Array:
        """The value of most weight in each column, and of equals the least."""
        weights, (first, last) = self._weights(lax.stop_gradient(weight)), runs(self.values)
        ends = running_sum(weights)
        totals = jax.vmap(fetched)(ends, last) - jax.vmap(fetched)(ends - weights, first)
        most = totals.max(axis=1, keepdims=True) - 4 * jnp.finfo(ends.dtype).eps * ends[:, -1:]
        modes = jnp.min(jnp.where((totals >= most) & (weights > 0), self.values, jnp.inf), axis=1)
        return jnp.where(modes < jnp.inf, modes, 0)
