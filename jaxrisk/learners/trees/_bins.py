"""The bins of a fit, which come from its training rows alone, and the splits that a tree may choose from."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import in_turn, unfused
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.ordered import fetched, running_sum, sorted_and_ranks
from jaxrisk._numerics.scalar_loops import entry, with_entry
from jaxrisk._pytree import pytree, static
from jaxrisk.data._columns import Columns

_LEVELLINGS = 8  # Each finds more of the values that deserve a bin to themselves.


class Splits(NamedTuple):
    """A row goes left if its feature is below the threshold, or is missing and `missing_left`."""

    feature: jax.Array
    threshold: jax.Array
    missing_left: jax.Array

    def of(self, places: jax.Array) -> "Splits":
        return Splits(*(fetched(part, places) for part in self))

    def sends_left(self, values: jax.Array) -> jax.Array:
        return (values < self.threshold) | (jnp.isnan(values) & self.missing_left)


class Ranked(NamedTuple):
    """All that fits share. Both have shape `(columns, n)`."""

    values: jax.Array  # Each column in rising order, with inf for missing values.
    ranks: jax.Array  # The first place there of each row's value.

    @staticmethod
    def of(x: jax.Array) -> "Ranked":
        return Ranked(*xp.vmap(sorted_and_ranks)(xp.where(xp.isnan(x), xp.inf, x).T))


def _codes(mass: jax.Array, bins: int) -> jax.Array:
    """The bin of each value of a column, from their weights. Of equal values, the first has all.

    Bins have equal weight, except that no value counts for more than one bin. So ties leave no bin empty.
    """

    def levelled(_: jax.Array, share: jax.Array) -> jax.Array:
        is_heavy = mass >= share
        return jnp.sum(mass * ~is_heavy) / (bins - is_heavy.sum(dtype=mass.dtype))

    share = lax.fori_loop(0, _LEVELLINGS, levelled, mass.sum() / bins)
    is_heavy = mass >= share
    parts = jnp.stack([mass * ~is_heavy, is_heavy, mass > 0])
    light, heavy, distinct = running_sum(parts) - parts
    codes = jnp.clip(heavy + light / share + 1e-3, 0, bins - 1).astype(jnp.int32)  # Rounding must not move an edge.
    # A heavy value is the last of its bin. The others there join the bin before, so that it can be split off.
    has_heavy = jnp.zeros(bins, mass.dtype).at[codes].add(is_heavy, mode="promise_in_bounds") > 0
    codes -= fetched(has_heavy, codes) & ~is_heavy & (codes > 0)
    return jnp.where(jnp.sum(mass > 0) <= bins, distinct.astype(jnp.int32), codes)


def _binned(column: Ranked, weight: jax.Array, bins: int) -> tuple[jax.Array, jax.Array]:
    """Each training row's bin, or `bins` if its value is missing; and the least value above each bin."""
    is_present = column.values < jnp.inf
    mass = jnp.zeros_like(weight).at[column.ranks].add(weight, mode="promise_in_bounds") * is_present
    codes = unfused(lambda: jnp.where(mass > 0, _codes(mass, bins), bins), column.ranks)
    least = jnp.full(bins + 1, jnp.inf, weight.dtype).at[codes].min(jnp.where(mass > 0, column.values, jnp.inf))
    return fetched(codes, column.ranks), lax.cummin(least[1:], reverse=True)


def _summed_down(tables: jax.Array) -> jax.Array:
    """`cumsum` along the last axis but one. On CPU, a loop over the rows is thrice as quick as `running_sum`."""
    if not on_cpu():
        return jnp.cumsum(tables, axis=-2)
    rows = tables.reshape(-1, tables.shape[-1])

    def add_last(place: jax.Array, rows: jax.Array) -> jax.Array:
        above = jnp.where(place % tables.shape[-2] > 0, entry(rows, place - 1), 0)
        return with_entry(rows, place, entry(rows, place) + above)

    return lax.fori_loop(np.uint32(1), np.uint32(len(rows)), add_last, rows).reshape(tables.shape)


class _Group(NamedTuple):
    """Columns that have equally many bins. Their part of a histogram has a row for each bin."""

    columns: tuple[int, ...]
    bins: int
    has_missing: bool  # Then every edge makes two splits, one for each side that missing values may take.


def _groups(columns: Columns, bins: int) -> tuple[_Group, ...]:
    kinds = [(2 if column.kind == "binary" else bins, column.missing is not False) for column in columns]
    return tuple(_Group(tuple(k for k, own in enumerate(kinds) if own == kind), *kind) for kind in dict.fromkeys(kinds))


@pytree
class Bins:
    """A histogram is flat, with a cell for each bin of each column, and a last one for all missing values."""

    columns: jax.Array  # The features, transposed.
    cells: jax.Array  # (n, columns): where a training row's values fall.
    rows: jax.Array  # The places of the training rows come first, with room for a second such list.
    count: jax.Array  # They are so many.
    splits: Splits  # In the order of preference among equals: by column, missing values right, falling thresholds.
    preference: jax.Array  # Each of `left_sums` has this place among them.
    positions: jax.Array  # And the reverse.
    groups: tuple[_Group, ...] = static()

    @staticmethod
    def of(ranked: Ranked, x: jax.Array, described: Columns, weight: jax.Array, bins: int) -> "Bins":
        weight = lax.stop_gradient(weight)
        groups = _groups(described, max(min(bins, len(x)), 2))
        last = sum(group.bins * len(group.columns) for group in groups)
        start = 0
        cells = []
        splits = []
        for group in groups:
            places = np.array(group.columns, np.int32)
            own = Ranked(*(part[places] for part in ranked))
            codes, edges = jax.vmap(in_turn(partial(_binned, bins=group.bins)), (0, None))(own, weight)
            cell = start + len(places) * codes.T + np.arange(len(places), dtype=np.int32)
            cells.append(jnp.where(group.bins > codes.T, cell, last).astype(np.min_scalar_type(last)))
            start += group.bins * len(places)
            for missing_left in (False, True)[: 1 + group.has_missing]:
                splits.append((np.tile(places, group.bins), edges.T.ravel(), np.full(edges.size, missing_left)))
        features, thresholds, sides = zip(*splits, strict=True)
        feature = np.concatenate(features)
        side = np.concatenate(sides)
        order = np.lexsort((-np.arange(len(feature)), side, feature))
        preferred = Splits(jnp.asarray(feature[order]), jnp.concatenate(thresholds)[order], jnp.asarray(side[order]))
        return Bins(
            columns=lax.stop_gradient(x.T),
            cells=jnp.concatenate(cells, axis=1),
            rows=jnp.nonzero(weight, size=2 * len(weight))[0].astype(jnp.uint32),
            count=jnp.count_nonzero(weight),
            splits=preferred,
            preference=jnp.asarray(np.argsort(order), jnp.int32),
            positions=jnp.asarray(order),
            groups=groups,
        )

    @property
    def size(self) -> int:
        """Of a histogram."""
        return 1 + sum(group.bins * len(group.columns) for group in self.groups)

    def left_sums(self, histogram: jax.Array, total: jax.Array) -> jax.Array:
        """For each split, from a node's histogram and its total. Both may have leading axes."""
        lead = total.shape
        parts = []
        start = 0
        for group in self.groups:
            stop = start + group.bins * len(group.columns)
            left = _summed_down(histogram[..., start:stop].reshape(*lead, group.bins, -1))
            parts += [left, left + (total[..., None, None] - left[..., -1:, :])][: 1 + group.has_missing]
            start = stop
        return jnp.concatenate([part.reshape(*lead, -1) for part in parts], axis=-1)
