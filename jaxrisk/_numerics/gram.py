"""Weighted Gram matrices of fixed rows, for many weight vectors at once."""

import jax
import numpy as np

from jaxrisk._numerics.blocks import summed
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import pytree

_TABLE_SIZE = 2**22  # The most numbers that a table of outer products holds.
_TABLE_COLUMNS = 256  # Wider rows cost more to tabulate than the table saves.


def _outer_products(columns: jax.Array) -> jax.Array:
    first, second = np.triu_indices(len(columns))
    return columns[first] * columns[second]


@pytree
class Gram:
    """`Gram.of(rows)(weight)` is `rows.T @ diag(weight) @ rows`.

    As weights times a table of the rows' outer products, a whole batch is one matrix product. A table that is too
    large to keep is made anew for each batch, a block of rows at a time.
    """

    columns: jax.Array
    table: jax.Array | None

    @staticmethod
    def of(rows: jax.Array) -> "Gram":
        n, d = rows.shape
        fits = d <= _TABLE_COLUMNS and n * d * (d + 1) // 2 <= _TABLE_SIZE
        return Gram(rows.T, _outer_products(rows.T).T if fits else None)

    def __call__(self, weight: jax.Array) -> jax.Array:
        d = len(self.columns)
        if d > _TABLE_COLUMNS:
            return summed(lambda columns, part: plain_gram(columns.T, part), self.columns, weight, width=d)
        if self.table is not None:
            packed = dot(weight, self.table)
        else:
            packed = summed(
                lambda columns, part: dot(part, _outer_products(columns).T), self.columns, weight, width=d * d // 2
            )
        place = np.zeros((d, d), np.int32)
        place[np.triu_indices(d)] = np.arange(len(packed))
        return packed[np.maximum(place, place.T)]


def plain_gram(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(rows.T * weight, rows)
