"""Running sums, and weighted quantiles and modes of columns that were sorted once."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio

BLOCK = 32


def running_sum(values: jax.Array, reverse: bool = False) -> jax.Array:
    """`cumsum` along the last axis, as products with a triangle of ones, which on CPU are several times quicker."""
    *lead, n = values.shape
    ones = np.tri(min(n, BLOCK), dtype=values.dtype)
    ones = ones if reverse else ones.T
    if n <= BLOCK:
        return dot(values, ones)
    within = dot(xp.pad(values, [(0, 0)] * len(lead) + [(0, -n % BLOCK)]).reshape(*lead, -1, BLOCK), ones)
    totals = running_sum(within[..., 0 if reverse else -1], reverse)
    nothing = xp.zeros((*lead, 1), values.dtype)
    others = xp.concatenate([totals[..., 1:], nothing] if reverse else [nothing, totals[..., :-1]], axis=-1)
    return (within + others[..., None]).reshape(*lead, -1)[..., :n]


def running_sum_within(values: jax.Array, segments: jax.Array | None, reverse: bool = False) -> jax.Array:
    """The same, begun anew wherever `segments` changes. No value of one segment costs another a digit."""
    if segments is None:
        return running_sum(values, reverse)
    if reverse:
        return running_sum_within(values[..., ::-1], segments[::-1])[..., ::-1]
    *lead, n = values.shape
    blocks = xp.pad(values, [(0, 0)] * len(lead) + [(0, -n % BLOCK)]).reshape(*lead, -1, BLOCK)
    ids = xp.pad(segments, (0, -n % BLOCK)).reshape(-1, BLOCK)
    adds = (ids[:, :, None] == ids[:, None, :]) & np.tri(BLOCK, dtype=bool).T
    within = xp.einsum("...bi,bij->...bj", blocks, adds.astype(values.dtype))
    if n > BLOCK:
        carried = xp.roll(running_sum_within(within[..., -1], ids[:, -1]), 1, -1)
        goes_on = (ids == xp.roll(ids[:, -1], 1)[:, None]) & (np.arange(len(ids)) > 0)[:, None]
        within += xp.where(goes_on, carried[..., None], 0)
    return within.reshape(*lead, -1)[..., :n]


def fetched(values: jax.Array, places: jax.Array) -> jax.Array:
    """`values[places]`, without the checks that cost as much as the fetching."""
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def runs(ordered: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry, the places of the first and the last of its equal neighbours along the last axis."""
    places = xp.broadcasted_iota(xp.int32, ordered.shape, ordered.ndim - 1)
    axis = ordered.ndim - 1
    first = xp.cummax(xp.where(ordered != xp.roll(ordered, 1, -1), places, 0), axis)
    ends = xp.where(ordered != xp.roll(ordered, -1, -1), places, ordered.shape[-1] - 1)
    return first, xp.cummin(ends, axis, reverse=True)


def ordered_bits(values: jax.Array) -> jax.Array:
    """Floats as integers in the same order."""
    return flipped(xp.bitcast_convert_type(xp.stop_gradient(values), np.dtype(f"i{values.dtype.itemsize}")))


def flipped(bits: jax.Array) -> jax.Array:
    """Floats' bits in the order of their values, and back."""
    return xp.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def sorted_and_ranks(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values in rising order, and how many lie below each.

    On CPU, sorting their bits and then searching takes a fifth of an `argsort`.
    """
    keys = ordered_bits(values)
    ordered = xp.sort(keys, stable=False)
    n = len(keys)

    def halved(turn: jax.Array, rank: jax.Array) -> jax.Array:
        further = rank + (1 << (n.bit_length() - 1 - turn))
        return xp.where(fetched(ordered, xp.minimum(further, n) - 1) < keys, further, rank)

    ranks = xp.fori_loop(xp.int32(0), xp.int32(n.bit_length()), halved, xp.zeros(n, xp.int32))
    return xp.bitcast_convert_type(flipped(ordered), values.dtype), ranks


def least_reaching(values: jax.Array, weight: jax.Array, needed: jax.Array) -> jax.Array:
    """Along the last axis, the least value up to which the weights sum to `needed`, or inf. It never sorts."""
    keys = ordered_bits(values)

    def halved(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] >> 1) + (ends[1] >> 1) + (ends[0] & ends[1] & 1)
        reached = dot((keys <= middle[..., None]).astype(weight.dtype), weight) >= needed
        return xp.where(reached, ends[0], middle + 1), xp.where(reached, middle, ends[1])

    found = xp.fori_loop(0, 8 * keys.dtype.itemsize, halved, (keys.min(axis=-1), keys.max(axis=-1)))[1]
    return xp.where(
        weight.sum() >= needed, xp.max(xp.where(keys <= found[..., None], values, -xp.inf), axis=-1), xp.inf
    )


def quantile(ordered: jax.Array, level: jax.Array) -> jax.Array:
    """NumPy's linear quantile along sorted rows that end in their NaNs, with a `level` for each entry."""
    xp = namespace(ordered)
    last = xp.sum(~xp.isnan(ordered), axis=0) - 1
    place = level * last
    index = xp.floor(xp.nan_to_num(place)).astype(last.dtype)
    below, above = xp.take_along_axis(ordered, xp.stack([index, xp.minimum(index + 1, last)]), axis=0)
    return below + (place - index) * (above - below)


class Sorted(NamedTuple):
    """Each column of a matrix as a row in rising order, padded to whole blocks."""

    values: jax.Array
    order: jax.Array  # Row `n`, which has no weight, stands for missing values and padding.

    @staticmethod
    def of(x: jax.Array) -> "Sorted":
        padded = xp.pad(x.T, ((0, 0), (0, -len(x) % BLOCK)), constant_values=xp.nan)
        order = xp.argsort(padded, axis=1)
        values = xp.take_along_axis(padded, order, axis=1)
        return Sorted(xp.where(xp.isnan(values), 0, values), xp.where(xp.isnan(values), len(x), order))

    def _weights(self, weight: jax.Array) -> jax.Array:
        return fetched(xp.pad(weight, (0, 1)), self.order)

    def quantiles(self, weight: jax.Array, levels: tuple[float, ...]) -> jax.Array:
        """Of shape `(columns, levels)`: NumPy's for whole weights, and continuous in the weights. 0 without any.

        The rows lie along a line, each as long as its weight. A quantile is the mean value in a window of one row.
        """
        return self._quantiles(
            self._weights(weight), xp.minimum(weight.sum() / xp.sign(xp.stop_gradient(weight)).sum(), 1), levels
        )

    def distinct_quantiles(self, weight: jax.Array, levels: tuple[float, ...]) -> jax.Array:
        """The same of the distinct values that the rows of positive weight have, each counted once."""
        present = self._weights(weight) > 0
        reached = xp.cummax(xp.stop_gradient(xp.where(present, self.values, -xp.inf)), axis=1)
        is_new = reached > xp.pad(reached[:, :-1], ((0, 0), (1, 0)), constant_values=-xp.inf)
        return self._quantiles(is_new.astype(weight.dtype), 1, levels)

    def _quantiles(self, weights: jax.Array, window: jax.Array | int, levels: tuple[float, ...]) -> jax.Array:
        ends = running_sum(weights)

        def at(level: float) -> jax.Array:
            start = level * (ends[:, -1:] - window)
            share = xp.maximum(xp.minimum(ends, start + window) - xp.maximum(ends - weights, start), 0)
            # Measured from a value in the window, a quantile among ties is exactly their value.
            pivot = xp.stop_gradient(xp.max(xp.where(share > 0, self.values, -xp.inf), axis=1))
            pivot = xp.where(pivot > -xp.inf, pivot, 0)
            return pivot + ratio(xp.sum(share * (self.values - pivot[:, None]), axis=1), share.sum(axis=1), 0)

        return xp.stack([at(level) for level in levels], axis=1)

    def modes(self, weight: jax.Array) -> jax.Array:
        """The value of most weight in each column, and of equals the least."""
        weights = self._weights(xp.stop_gradient(weight))
        first, last = runs(self.values)
        ends = running_sum(weights)
        totals = xp.vmap(fetched)(ends, last) - xp.vmap(fetched)(ends - weights, first)
        return _heaviest(self.values, xp.where(weights > 0, totals, 0), weight.sum())


class Tallied(NamedTuple):
    """Columns whose few values are known. A batch finds all their weights in one product."""

    values: jax.Array  # (columns, levels), padded with NaN.
    marks: jax.Array  # (n, columns * levels)

    @staticmethod
    def of(x: jax.Array, levels: list[np.ndarray]) -> "Tallied":
        most = max(map(len, levels))
        values = xp.array([np.pad(each, (0, most - len(each)), constant_values=np.nan) for each in levels], x.dtype)
        return Tallied(values, (x[:, :, None] == values).reshape(len(x), -1).astype(x.dtype))

    def modes(self, weight: jax.Array) -> jax.Array:
        return _heaviest(self.values, dot(weight, self.marks).reshape(self.values.shape), weight.sum())


def _heaviest(values: jax.Array, totals: jax.Array, total: jax.Array) -> jax.Array:
    most = totals.max(axis=1, keepdims=True) - 4 * xp.finfo(totals.dtype).eps * total
    modes = xp.min(xp.where((totals >= most) & (totals > 0), values, xp.inf), axis=1)
    return xp.where(modes < xp.inf, modes, 0)
