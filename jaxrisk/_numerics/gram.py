"""Weighted Gram matrices of fixed rows, for many weight vectors at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import pytree

_TABLE_SIZE = 2**22  # The most numbers that a table of outer products holds.
_TABLE_COLUMNS = 64  # Wider rows cost more to tabulate than the table saves.
_BLOCK = 2**10


def _outer_products(rows: jax.Array) -> jax.Array:
    first, second = np.triu_indices(rows.shape[1])
    return (rows.T[first] * rows.T[second]).T  # Gathering whole columns is far quicker.


@pytree
class Gram:
    """`Gram.of(rows)(weight)` is `rows.T @ diag(weight) @ rows`.

    As weights times a table of the rows' outer products, a whole batch is one matrix product.
    """

    rows: jax.Array
    table: jax.Array | None

    @staticmethod
    def of(rows: jax.Array) -> "Gram":
        n, d = rows.shape
        fits = d <= _TABLE_COLUMNS and n * d * (d + 1) // 2 <= _TABLE_SIZE
        return Gram(rows, _outer_products(rows) if fits else None)

    def __call__(self, weight: jax.Array) -> jax.Array:
        n, d = self.rows.shape
        if d > _TABLE_COLUMNS:
            return plain_gram(self.rows, weight)
        if self.table is not None:
            packed = dot(weight, self.table)
        else:

            @jax.checkpoint
            def add_block(total: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
                rows, part = (lax.dynamic_slice_in_dim(a, start, _BLOCK) for a in (self.rows, weight))
                return total + dot(part, _outer_products(rows)), None

            whole = n - n % _BLOCK
            rest = dot(weight[whole:], _outer_products(self.rows[whole:]))
            packed = lax.scan(add_block, rest, jnp.arange(0, whole, _BLOCK))[0]
        place = np.zeros((d, d), np.int32)
        place[np.triu_indices(d)] = np.arange(len(packed))
        return packed[np.maximum(place, place.T)]


def plain_gram(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(rows.T * weight, rows)
