"""Weighted Gram matrices of fixed rows, for many weight vectors at once."""

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, are_many, block_rows
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import pytree

_TABLE_SIZE = 2**22  # The most numbers that a table of outer products holds.
_TABLE_COLUMNS = 256  # Wider rows cost more to tabulate than the table saves.


def has_table(rows: int, columns: int) -> bool:
    return not are_many(rows) and columns <= _TABLE_COLUMNS and rows * columns * (columns + 1) // 2 <= _TABLE_SIZE


def _outer_products(rows: jax.Array) -> jax.Array:
    first, second = np.triu_indices(rows.shape[1])
    # Gathering whole columns is far quicker. XLA would fuse a mere transposition away, but not a product.
    columns = dot(xp.eye(rows.shape[1], dtype=rows.dtype), rows.T)
    return columns[first] * columns[second]


@pytree
class Gram:
    """`Gram.of(rows)(weight)` is `rows.T @ diag(weight) @ rows`.

    As weights times a table of the rows' outer products, a whole batch is one matrix product. A table that is too
    large to keep is made anew for each batch, a block of rows at a time.
    """

    rows: jax.Array
    table: jax.Array | None = None

    @staticmethod
    def of(rows: jax.Array) -> "Gram":
        return Gram(rows, _outer_products(rows).T if has_table(*rows.shape) else None)

    def __call__(self, weight: jax.Array | Weights) -> jax.Array:
        d = self.rows.shape[1]
        weights = Weights.of(weight)
        if d > _TABLE_COLUMNS or xp.in_numpy():  # NumPy has no batch to share a table.
            return single_gram(self.rows, weights)
        if self.table is not None:
            packed = dot(weights.whole, self.table)
        else:
            size = block_rows(d * d // 2 + 1)
            packed = weights.summed(lambda part, rows: dot(part, _outer_products(rows).T), self.rows, size=size)
        place = np.zeros((d, d), np.int32)
        place[np.triu_indices(d)] = np.arange(len(packed))
        return packed[np.maximum(place, place.T)]


def plain_gram(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(rows.T * weight, rows)


def single_gram(rows: jax.Array, weight: jax.Array | Weights) -> jax.Array:
    """`plain_gram`, without a weighted copy of many rows."""
    return Weights.of(weight).summed(
        lambda part, block: plain_gram(block, part), rows, size=block_rows(rows.shape[1] // 4 + 1)
    )
