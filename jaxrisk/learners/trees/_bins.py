"""The splits that a tree may choose from, and the sums over the rows on the left of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.ordered import running_sum
from jaxrisk._pytree import pytree, static, take
from jaxrisk.data._columns import Columns

_TABLE_SIZE = 2**24, 2**29  # The most numbers in a table of rows by splits: on CPU, and on an accelerator.
_NODES = 8, 64  # Likewise, the most nodes for which products with it beat adding each row to its bins.
_BLOCK = 2**13


class Splits(NamedTuple):
    """A row goes left if its feature is below the threshold, or is missing and `missing_left`."""

    feature: jax.Array
    threshold: jax.Array
    missing_left: jax.Array

    def sends_left(self, values: jax.Array) -> jax.Array:
        return (values < self.threshold) | (jnp.isnan(values) & self.missing_left)


def _edges(column: jax.Array, count: int) -> jax.Array:
    """`count` of its values in falling order: all but the least if there are so few, else quantiles. Spares are inf."""
    ordered, steps = jnp.sort(jnp.where(jnp.isnan(column), jnp.inf, column)), jnp.arange(count, 0, -1)
    rank = jnp.cumsum(jnp.append(False, ordered[1:] != ordered[:-1]))
    present = jnp.sum(ordered < jnp.inf)
    below = (steps * (present / (count + 1))).astype(steps.dtype) - 1
    wanted = jnp.where(rank[present - 1] <= count, steps, rank[jnp.maximum(below, 0)] + 1)
    return jnp.append(ordered, jnp.inf)[jnp.searchsorted(rank, wanted)]


@pytree
class _Group:
    """Columns that have equally many edges. With `gaps`, every edge makes two splits, and the first edge is inf."""

    codes: jax.Array  # (n, columns): how many edges lie above the value. One more than their number if it is missing.
    edges: int = static()
    gaps: bool = static()

    @staticmethod
    def of(x: jax.Array, places: np.ndarray, count: int, gaps: bool) -> tuple["_Group", Splits]:
        edges = lax.map(lambda column: _edges(column, count), x.T[places])
        edges = jnp.pad(edges, ((0, 0), (int(gaps), 0)), constant_values=jnp.inf)
        count = edges.shape[1]

        def coded(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            above = count - jnp.searchsorted(pair[1][::-1], pair[0], side="right")
            return jnp.where(jnp.isnan(pair[0]), count + 1, above).astype(np.min_scalar_type(count + 1))

        parts = jnp.broadcast_arrays(places[:, None, None], edges[:, None], np.array([False, True])[: 1 + gaps, None])
        return _Group(lax.map(coded, (x.T[places], edges)).T, count, gaps), Splits(*map(jnp.ravel, parts))

    def left_sums(self, terms: jax.Array, node: jax.Array, nodes: int) -> jax.Array:
        width, bins = self.codes.shape[1], self.edges + 2

        def histogram(weight: jax.Array, codes: jax.Array, node: jax.Array, pairs: jax.Array) -> jax.Array:
            places = (node[:, None] * width + jnp.arange(width, dtype=node.dtype)) * bins + codes
            pairs = jnp.broadcast_to((weight * pairs)[:, None], places.shape)
            empty = jnp.zeros(nodes * width * bins, pairs.dtype)
            return empty.at[places].add(pairs, mode="promise_in_bounds", wrap_negative_indices=False)

        # As one complex number, both terms take one step.
        found = Weights.of(jnp.ones_like(terms[0])).summed(
            histogram, self.codes, node, lax.complex(*terms), size=_BLOCK
        )
        found = jnp.stack([found.real, found.imag]).reshape(2, nodes, width, bins)
        left = running_sum(found[..., 1:-1], reverse=True)
        return (jnp.concatenate([left, left + found[..., -1:]], axis=-1) if self.gaps else left).reshape(2, nodes, -1)


@pytree
class Bins:
    """All splits of all columns. Those of one column have falling thresholds, so of equals the highest comes first."""

    columns: jax.Array  # The features, transposed.
    splits: Splits
    groups: tuple[_Group, ...]
    table: jax.Array | None  # Whether each row is on the left of each split.

    @staticmethod
    def of(x: jax.Array, columns: Columns, bins: int, tabulate: bool) -> "Bins":
        x = lax.stop_gradient(x)
        kinds = [(1 if c.kind == "binary" else max(min(bins, len(x)) - 1, 1), c.gaps is not False) for c in columns]
        made = [_Group.of(x, np.flatnonzero([k == kind for k in kinds]), *kind) for kind in dict.fromkeys(kinds)]
        splits = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(splits for _, splits in made))
        fits = tabulate and len(x) * len(splits.feature) <= _TABLE_SIZE[not on_cpu()]
        table = splits.sends_left(x[:, splits.feature]).astype(x.dtype) if fits else None
        return Bins(x.T, splits, tuple(group for group, _ in made), table)

    def split(self, index: jax.Array, wanted: jax.Array) -> Splits:
        """Where it is not `wanted`, one that sends every row left."""
        feature, threshold, missing_left = take(self.splits, index)
        return Splits(jnp.where(wanted, feature, 0), jnp.where(wanted, threshold, jnp.inf), missing_left | ~wanted)

    def left_sums(self, terms: jax.Array, node: jax.Array, nodes: int, above: jax.Array | None) -> jax.Array:
        """Of shape `(2, nodes, splits)`, for `terms` of shape `(2, n)`. `above` are those of the nodes' parents.

        Node `k` has the children `k` and `k + nodes / 2`.
        """
        if self.table is None or nodes > _NODES[not on_cpu()]:
            return jnp.concatenate([group.left_sums(terms, node, nodes) for group in self.groups], axis=-1)
        if above is None:
            return dot(terms, self.table)[:, None]
        first = dot(jnp.where(node == jnp.arange(nodes // 2)[:, None], terms[:, None], 0), self.table)
        return jnp.concatenate([first, above - first], axis=1)
