"""The splits that a tree may choose from, and the sums over the rows on the left of each."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxrisk._numerics.branching import unfused
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.ordered import fetched
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._columns import Columns

_CHUNK = 8  # So many rows are fetched and added in one pass.
_CACHED = 2**21  # Numbers that the columns of one turn may fetch on CPU.
_NODES = 8  # The most whose rows are held apart at once.


class Splits(NamedTuple):
    """A row goes left if its feature is below the threshold, or is missing and `missing_left`."""

    feature: jax.Array
    threshold: jax.Array
    missing_left: jax.Array

    def sends_left(self, values: jax.Array) -> jax.Array:
        return (values < self.threshold) | (jnp.isnan(values) & self.missing_left)


def _edges(ordered: jax.Array, count: int) -> jax.Array:
    """`count` of a sorted column's values in falling order: all but the least if so few differ, else quantiles."""
    steps = jnp.arange(count, 0, -1)
    rank = jnp.cumsum(jnp.append(False, ordered[1:] != ordered[:-1]))
    present = jnp.sum(ordered < jnp.inf)
    below = (steps * (present / (count + 1))).astype(steps.dtype) - 1
    wanted = jnp.where(rank[present - 1] <= count, steps, rank[jnp.maximum(below, 0)] + 1)
    return jnp.append(ordered, jnp.inf)[jnp.searchsorted(rank, wanted)]


class _Group(NamedTuple):
    """Columns that have equally many edges, along the first axis.

    In rising order, a column's rows form chunks, and the chunks form blocks. The rows below an edge are some whole
    blocks, a few more chunks, and a few more rows. Row `n` pads, and so does the last chunk.
    """

    members: jax.Array  # (_CHUNK, chunks). Chunk `c` of block `b` has the place `c * blocks + b`.
    blocks: jax.Array  # (edges, blocks), 1 for those below.
    chunks: jax.Array  # (_CHUNK - 1, edges)
    rows: jax.Array  # Likewise.

    @staticmethod
    def of(column: jax.Array, count: int, missing: bool) -> tuple["_Group", jax.Array]:
        """Of one column, and its edges. With `missing` the first is inf, and every value present is below it."""
        n = len(column)
        column = jnp.where(jnp.isnan(column), jnp.inf, column)
        order = jnp.argsort(column).astype(jnp.int32)
        edges = jnp.pad(_edges(column[order], count), (int(missing), 0), constant_values=jnp.inf)
        chunk, row = jnp.divmod(jnp.searchsorted(column[order], edges).astype(jnp.int32), _CHUNK)
        block, inner = jnp.divmod(chunk, _CHUNK)
        blocks = -(-(n + _CHUNK) // _CHUNK**2)
        order = jnp.pad(order, (0, blocks * _CHUNK**2 - n), constant_values=n)
        steps = jnp.arange(_CHUNK - 1, dtype=jnp.int32)[:, None]
        group = _Group(
            order.reshape(blocks, _CHUNK, _CHUNK).T.reshape(_CHUNK, -1),
            (jnp.arange(blocks) < block[:, None]).astype(column.dtype),
            jnp.where(steps < inner, steps * blocks + block, _CHUNK * blocks - 1),
            jnp.where(steps < row, order[chunk * _CHUNK + steps], n),
        )
        return group, edges


@custom_vmap
def _sums_below(values: jax.Array, group: _Group) -> jax.Array:
    """`(columns, edges, k)`, for `values` of shape `(n + 1, k)` whose last row is 0.

    A batch joins the last axis, so that fetching a row serves all replicates. On CPU that takes a tenth of the time
    of a product with a table of rows by edges, or of adding each row to its bins.
    """

    def added(table: jax.Array, places: jax.Array) -> jax.Array:
        return unfused(lambda: reduce(jnp.add, (fetched(table, each) for each in places)), places)

    def of_column(column: _Group) -> jax.Array:
        chunks = added(values, column.members)
        whole = dot(column.blocks, reduce(jnp.add, chunks.reshape(_CHUNK, -1, values.shape[1])))
        return whole + added(chunks, column.chunks) + added(values, column.rows)

    count = len(group.blocks)
    most = max(_CACHED // values.size, 1) if on_cpu() else count
    return lax.map(
        of_column, group, batch_size=max(size for size in range(1, min(most, count) + 1) if count % size == 0)
    )


@_sums_below.def_vmap
def _sums_below_batched(size: int, batched: Tree, values: jax.Array, group: _Group) -> tuple[jax.Array, bool]:
    if not any(batched[1]):
        sums = _sums_below(jnp.moveaxis(values, 0, -1).reshape(values.shape[1], -1), group)
        return unfused(lambda: sums.reshape(-1, sums.shape[-1]).T, group.rows).reshape(
            -1, size, *sums.shape[:2]
        ).transpose(1, 2, 3, 0), True
    # After a step, each replicate has an order of its own.
    inputs = jax.tree.map(
        lambda own, a: a if own else jnp.broadcast_to(a, (size, *a.shape)), tuple(batched), (values, group)
    )
    if on_cpu():
        return lax.map(lambda pair: _sums_below(*pair), inputs), True
    return jax.vmap(_sums_below.fun)(*inputs), True


@pytree
class Bins:
    """All splits of all columns. Those of one column have falling thresholds, so of equals the highest comes first."""

    columns: jax.Array  # The features, transposed.
    splits: Splits
    groups: tuple[_Group, ...]
    missing: tuple[bool, ...] = static()  # For each group: whether every edge makes two splits, one for each side.

    @staticmethod
    def of(x: jax.Array, columns: Columns, bins: int) -> "Bins":
        x = lax.stop_gradient(x.T)
        groups = []
        splits = []
        kinds = [
            (1 if c.kind == "binary" else max(min(bins, x.shape[1]) - 1, 1), c.missing is not False) for c in columns
        ]
        for count, missing in dict.fromkeys(kinds):
            places = np.flatnonzero([kind == (count, missing) for kind in kinds]).astype(np.int32)
            group, edges = lax.map(partial(_Group.of, count=count, missing=missing), x[places])
            parts = jnp.broadcast_arrays(
                places[:, None, None], edges[:, None], np.array([False, True])[: 1 + missing, None]
            )
            groups.append(group)
            splits.append(Splits(*map(jnp.ravel, parts)))
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *splits)
        return Bins(x, joined, tuple(groups), tuple(missing for _, missing in dict.fromkeys(kinds)))

    def split(self, index: jax.Array, wanted: jax.Array) -> Splits:
        """Where it is not `wanted`, one that sends every row left."""
        feature, threshold, missing_left = (fetched(part, index) for part in self.splits)
        return Splits(jnp.where(wanted, feature, 0), jnp.where(wanted, threshold, jnp.inf), missing_left | ~wanted)

    def left_sums(self, terms: jax.Array, node: jax.Array, totals: jax.Array) -> jax.Array:
        """Of `terms` `(2, n)` in the first few nodes, whose `totals` are `(2, nodes)`: `(2, nodes, splits)`."""
        terms = jnp.pad(terms.T, ((0, 1), (0, 0)))
        node = jnp.pad(node, (0, 1))

        def of_nodes(nodes: jax.Array) -> jax.Array:
            values = jnp.where((node[:, None] == nodes)[:, None], terms[:, :, None], 0).reshape(len(node), -1)
            parts = []
            for group, missing in zip(self.groups, self.missing, strict=True):
                left = _sums_below(values, group)
                if missing:
                    left = jnp.concatenate([left, left + (totals[:, nodes].ravel() - left[:, :1])], axis=1)
                parts.append(left.reshape(-1, 2, len(nodes)))
            return jnp.moveaxis(jnp.concatenate(parts), 0, -1)

        nodes = jnp.arange(totals.shape[1], dtype=node.dtype)
        if len(nodes) <= _NODES:
            return of_nodes(nodes)
        return lax.map(of_nodes, nodes.reshape(-1, _NODES)).swapaxes(0, 1).reshape(2, len(nodes), -1)
