"""One tree of fixed depth, for the gradients and curvatures of a loss.

A row that goes right at level `l` adds `2**l` to the number of its leaf.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched
from jaxrisk._pytree import Number
from jaxrisk.learners.trees._bins import Bins, Splits
from jaxrisk.learners.trees._growth import goes_left, searched

_LONGEST_SUM = 1024


class Tree(NamedTuple):
    splits: Splits  # Those of level `l` lie from `2**l - 1` on.
    values: jax.Array  # Of the leaves.


def _sums_by_leaf(values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
    """In stretches of rows, since one long sum in float32 would drift."""
    stretches = -(-len(leaf) // _LONGEST_SUM)
    stretch = jnp.arange(len(leaf), dtype=leaf.dtype) // _LONGEST_SUM
    sums = jnp.zeros(stretches * leaves, values.dtype).at[stretch * leaves + leaf].add(values, mode="promise_in_bounds")
    return sums.reshape(stretches, leaves).sum(axis=0)


def grown(bins: Bins, terms: jax.Array, depth: int, alpha: Number, min_child_weight: Number) -> tuple[Tree, jax.Array]:
    """The tree for weighted gradients and curvatures `(2, n)`, and its value for each row.

    Only the leaves' values have a derivative.
    """
    limits = jnp.finfo(terms.dtype)
    noise = 4 * limits.eps * terms[1].sum()  # Sums that were found by subtracting are only this exact.
    least = lax.stop_gradient(jnp.maximum(min_child_weight - jnp.minimum(noise, 1e-3), noise + limits.tiny))
    splits, leaf = searched(bins, terms, jnp.asarray(alpha, terms.dtype), least, depth)
    gradient, curvature = (_sums_by_leaf(each, leaf, 2**depth) for each in terms)
    values = jnp.where(curvature >= least, -ratio(gradient, curvature + alpha, 0), 0)
    return Tree(splits, values), fetched(values, leaf)


def leaf_values(tree: Tree, columns: jax.Array) -> jax.Array:
    """For each row of the features, which are given transposed."""

    def descend(level: jax.Array, leaf: jax.Array) -> jax.Array:
        width = 1 << level
        return jnp.where(goes_left(columns, leaf + (width - 1), tree.splits), leaf, leaf + width)

    depth = np.int32(len(tree.values).bit_length() - 1)
    return fetched(tree.values, lax.fori_loop(np.int32(0), depth, descend, jnp.zeros(columns.shape[1], jnp.int32)))
