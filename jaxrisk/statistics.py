"""Statistics for `jaxrisk.bootstrap`: `statistic(data, weight)`, where a row of weight 2 is there twice.

`data` has its rows first. Each column, and each array of a tree, gets its own value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.branching import unfused
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean, weighted_sum
from jaxrisk._numerics.ordered import fetched, running_sum
from jaxrisk._pytree import Tree, assign, is_traced, pytree
from jaxrisk.data._arrays import float_type, is_array_like
from jaxrisk.data._options import hyperparameter

__all__ = ["correlation", "mean", "median", "quantile", "trimmed_mean", "variance"]


def _rows_last(data: Tree) -> Tree:
    return jax.tree.map(lambda a: jnp.moveaxis(jnp.asarray(a, float_type()), 0, -1), data, is_leaf=is_array_like)


def _weights(weight: Any, values: jax.Array) -> jax.Array:
    weight = jnp.ones(values.shape[-1]) if weight is None else jnp.asarray(weight, float_type())
    if weight.shape != values.shape[-1:]:
        raise ValueError(f"weight must have shape ({values.shape[-1]},), one for each row: got {weight.shape}.")
    return weight


def _origin(values: jax.Array) -> jax.Array:
    """The point of the data's range nearest to 0. Subtracting it removes an offset and never costs a digit."""
    nearest = jnp.clip(0, values.min(axis=-1), values.max(axis=-1))
    return lax.stop_gradient(jnp.where(jnp.isfinite(nearest), nearest, 0))


def _centred(values: jax.Array, weight: jax.Array) -> jax.Array:
    # From a value that is present, so that a sample of equal values has a spread of exactly 0.
    start = jnp.min(jnp.where(weight > 0, jnp.abs(values), jnp.inf), axis=-1, keepdims=True)
    start = jnp.where(weighted_sum(values, weight)[..., None] < 0, -start, start)
    shifted = values - lax.stop_gradient(start)
    return shifted - weighted_mean(shifted, weight)[..., None]


def mean(data: Tree, weight: ArrayLike | None = None) -> Tree:
    """The mean of the rows.

    Args:
        data: an array with its rows first, or a tree of them.
        weight: how often each row is there; by default once.

    Returns:
        One value for each column, in the structure of `data`.

    >>> float(mean([1.0, 4.0], [2, 1]))
    2.0
    """

    def of(values: jax.Array) -> jax.Array:
        origin = _origin(values)
        return origin + weighted_mean(values - origin[..., None], _weights(weight, values))

    return jax.tree.map(of, _rows_last(data))


def _mean_of_finite(values: jax.Array, weight: jax.Array) -> jax.Array:
    """For one column that has no NaN to mask, which takes a pass of its own."""
    values = values.astype(float_type())
    origin = _origin(values)
    return origin + ratio(jnp.sum((values - origin) * weight), weight.sum())


def _mean_of_drawn(values: jax.Array, rows: jax.Array) -> jax.Array:
    """For one column, fetching the drawn values is quicker than counting how often each was drawn."""
    values = values.astype(float_type())
    origin = _origin(values)

    def fetched() -> jax.Array:
        return (values - origin).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False).mean()

    return origin + unfused(fetched, rows)  # Or the rows would be drawn inside the gather's loop.


def variance(data: Tree, weight: ArrayLike | None = None) -> Tree:
    """The variance of the rows, with ddof 1.

    Args:
        data: an array with its rows first, or a tree of them.
        weight: how often each row is there; by default once.

    Returns:
        One value for each column, in the structure of `data`.

    >>> float(variance([1.0, 4.0], [2, 1]))
    3.0
    """

    def of(values: jax.Array) -> jax.Array:
        counts = _weights(weight, values)
        return ratio(weighted_sum(_centred(values, counts) ** 2, counts), jnp.maximum(counts.sum() - 1, 0))

    return jax.tree.map(of, _rows_last(data))


def correlation(data: Tree, weight: ArrayLike | None = None) -> jax.Array:
    """Pearson's correlation.

    Args:
        data: a pair `(x, y)`, or an `(n, 2)` array.
        weight: how often each row is there; by default once.

    Returns:
        A number from -1 to 1; NaN if a column is constant.

    >>> round(float(correlation(([1, 2, 3], [1, 3, 2]))), 4)
    0.5
    """
    arrays = jax.tree.leaves(_rows_last(dict(enumerate(data)) if isinstance(data, tuple) else data))
    pair = jnp.concatenate([a.reshape(-1, a.shape[-1]) for a in arrays])
    if len(pair) != 2:
        raise ValueError(f"correlation takes two columns, as a pair (x, y) or an (n, 2) array: got {len(pair)}.")
    counts = _weights(weight, pair)
    centred = _centred(pair, counts)
    sizes = safe_sqrt(weighted_mean(centred**2, counts))
    return jnp.clip(ratio(weighted_mean(centred[0] * centred[1], counts), sizes[0] * sizes[1]), -1, 1)


def _blocks(values: jax.Array, fill: float) -> jax.Array:
    width = math.isqrt(len(values))
    return jnp.pad(values, (0, -len(values) % width), constant_values=fill).reshape(-1, width)


def _column_quantile(q: jax.Array, ordered: jax.Array, counts: jax.Array) -> jax.Array:
    """Finds a rank's block and then its place there, because XLA's running sum over all rows is slow on CPU."""
    blocks = _blocks(counts, 0)
    ends = jnp.cumsum(blocks.sum(axis=1))

    def value(rank: jax.Array) -> jax.Array:
        passed = ends <= rank
        block = passed.sum()
        within = jnp.cumsum(blocks[block]) + jnp.max(jnp.where(passed, ends, 0))
        return ordered[block * blocks.shape[1] + jnp.sum(within <= rank)]

    place = q * (ends[-1] - 1)
    below, above = jax.vmap(value)(jnp.stack([jnp.floor(place), jnp.minimum(jnp.floor(place) + 1, ends[-1] - 1)]))
    return jnp.where(ends[-1] > 0, below + (place - jnp.floor(place)) * (above - below), jnp.nan)


@pytree
class _Sorted:
    values: jax.Array  # Rows last.
    order: jax.Array


def _mean_between(ordered: jax.Array, weight: jax.Array, window: Callable[..., Any]) -> jax.Array:
    """The rows lie along a line, each as long as its weight. This is their mean over a stretch of it.

    `window(total, row)` gives its start and its length. One row is 1 long, or the mean weight if that is less.
    """
    ends = running_sum(weight)
    row = lax.stop_gradient(jnp.minimum(ratio(ends[-1], jnp.sum(weight > 0), 1), 1))
    start, length = window(ends[-1], row)
    share = jnp.clip(ends - start, 0, length) - jnp.clip(ends - weight - start, 0, length)
    # Measured from a value in the stretch, the mean of ties is exactly their value.
    pivot = lax.stop_gradient(ordered[jnp.argmax(share)])
    return pivot + weighted_mean(ordered - pivot, share)


class _OfOrder:
    """A statistic of the sorted rows. `bootstrap` sorts once, and hands every replicate the sorted data."""

    @staticmethod
    def _sorted(data: Tree) -> Tree:
        def of(values: jax.Array) -> _Sorted:
            order = jnp.argsort(values, axis=-1)
            return _Sorted(jnp.take_along_axis(values, order, axis=-1), order)

        return jax.tree.map(of, _rows_last(data))

    def _of_columns(self, ordered: jax.Array, weight: jax.Array, are_counts: bool) -> jax.Array:
        """The rows are last in both."""
        raise NotImplementedError

    def _of_sorted(self, data: Tree, weight: Any, are_counts: bool = True) -> Tree:
        def of(column: _Sorted) -> jax.Array:
            return self._of_columns(column.values, fetched(_weights(weight, column.values), column.order), are_counts)

        return jax.tree.map(of, data, is_leaf=lambda node: isinstance(node, _Sorted))

    def _of_weighted(self, data: Tree, weight: Any) -> Tree:
        return self._of_sorted(data, weight, False)

    def __call__(self, data: Tree, weight: ArrayLike | None = None) -> Tree:
        ordered = self._sorted(data)
        counts = _weights(weight, jax.tree.leaves(ordered)[0])

        def checked(value: jax.Array, column: _Sorted) -> jax.Array:
            return jnp.where(jnp.any(jnp.isnan(column.values) & (counts[column.order] > 0), axis=-1), jnp.nan, value)

        return jax.tree.map(checked, self._of_weighted(ordered, counts), ordered)


def _weighted_quantile(q: jax.Array, ordered: jax.Array, weight: jax.Array) -> jax.Array:
    """It is NumPy's for whole weights. A gradient by them would show only the nearest step, so it has none."""
    return _mean_between(ordered, lax.stop_gradient(weight), lambda total, row: (q * (total - row), row))


@pytree
class _Quantile(_OfOrder):
    q: ArrayLike

    def _of_columns(self, ordered: jax.Array, weight: jax.Array, are_counts: bool) -> jax.Array:
        q = jnp.asarray(self.q, float_type())
        q = q.reshape(q.shape + (1,) * (weight.ndim - 1))
        of_column = _column_quantile if are_counts else _weighted_quantile
        return jnp.vectorize(of_column, signature="(),(n),(n)->()")(q, ordered, weight)


@pytree
class _TrimmedMean(_OfOrder):
    share: ArrayLike

    def _of_columns(self, ordered: jax.Array, weight: jax.Array, are_counts: bool) -> jax.Array:
        def window(total: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            cut = self.share * total
            cut += lax.stop_gradient(jnp.floor(cut / row * (1 + 4e-6)) * row - cut)  # Whole rows, however sums round.
            return cut, total - 2 * cut

        return jnp.vectorize(partial(_mean_between, window=window), signature="(n),(n)->()")(ordered, weight)


def trimmed_mean(share: ArrayLike = 0.25) -> Callable[..., Tree]:
    """The statistic that equals `scipy.stats.trim_mean(rows, share)`. The default is the interquartile mean.

    Args:
        share: of the rows that are left out at each end, from 0 to under 0.5. It is rounded down to whole rows.

    Returns:
        A statistic, `statistic(data, weight)`.

    References:
        Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".

    >>> float(trimmed_mean()([1.0, 2.0, 4.0, 100.0]))
    3.0
    """
    if not is_traced(share := hyperparameter(share, "share")) and not share < 0.5:
        raise ValueError(f"share is left out at each end, so it must be under 0.5, but it is {share}.")
    return _TrimmedMean(share)


def quantile(q: ArrayLike) -> Callable[..., Tree]:
    """The statistic that equals `numpy.quantile(rows, q, axis=0)`.

    Args:
        q: a number from 0 to 1, or several.

    Returns:
        A statistic, `statistic(data, weight)`. It is continuous in weights that are not whole.

    References:
        Hyndman and Fan (1996), "Sample quantiles in statistical packages".

    >>> float(quantile(0.75)([1.0, 4.0], [2, 1]))
    2.5
    """
    if not is_traced(q):
        q = np.asarray(q, float)
        if not np.all((q >= 0) & (q <= 1)):
            raise ValueError(f"q must lie between 0 and 1, as in 0.25, but it is {q.tolist()}.")
    return _Quantile(q)


median = quantile(0.5)
assign(
    median,
    __doc__="""The median of the rows: `quantile(0.5)`.

    Args:
        data: an array with its rows first, or a tree of them.
        weight: how often each row is there; by default once.

    Returns:
        One value for each column, in the structure of `data`.
    """,
)
